# .github/workflows/speed.yml, for a repository that holds a kernel and a sweep config, bench.yaml, that names it.
# Set the repository variable ATTNBENCH_GIT to the address that you cloned attnbench from.
name: speed
on: pull_request
permissions:
  contents: read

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
      - run: pip install "git+$ATTNBENCH_GIT"
        env:
          ATTNBENCH_GIT: ${{ vars.ATTNBENCH_GIT }}
      # Build a compiled kernel here, in both base and head.
      - name: Time base and head in turns, so that a busy spell slows both
        run: |
          cp head/bench.yaml base/bench.yaml
          for round in 1 2 3 4 5; do
            attnbench sweep base/bench.yaml -o "old/$round.jsonl" || true # head may be the fix
            attnbench sweep head/bench.yaml -o "new/$round.jsonl"
          done
      - name: Compare
        run: attnbench compare old new --format markdown | tee -a "$GITHUB_STEP_SUMMARY"
