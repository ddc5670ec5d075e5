# .github/workflows/speed.yml, for a repository that holds a kernel, mine.py, and a sweep config, bench.yaml.
name: speed
on: pull_request
permissions:
  contents: read

env:
  # Where to install attnbench from. Write it here: pull requests from forks get no repository variables or secrets.
  ATTNBENCH: git+https://github.com/OWNER/attnbench@COMMIT

jobs:
  compare:
    runs-on: ubuntu-latest
    defaults:
      run:
        shell: bash # with pipefail, so that `tee` does not hide the verdict
    steps:
      - uses: actions/checkout@v4
        with:
          ref: ${{ github.event.pull_request.base.sha }}
          path: base
      - uses: actions/checkout@v4
        with:
          path: head
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install "$ATTNBENCH"
      # Build a compiled kernel here, in both base and head.
      - name: Check base and head, and time them in turns
        # A wrong or crashed kernel is a row of the table too, so the summary is written then as well.
        run: >
          attnbench compare base/mine.py head/mine.py --config head/bench.yaml --fail-undecided --format markdown
          | tee -a "$GITHUB_STEP_SUMMARY"
