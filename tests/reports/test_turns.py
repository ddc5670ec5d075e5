import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import yaml
from scipy.stats.mstats import trimmed_mean_ci

from attnbench.bench import turns
from attnbench.reports.verdict import mean_ratio
from tests.bench.commands import KERNELS


@pytest.fixture
def in_turns(command, result, monkeypatch):
    """`compare` on a simulated machine whose speed wanders, whose processes differ, and on which some turns stall."""
    rng = np.random.default_rng(0)

    def compare(slowdown, *options, noise=0.02):
        class Runner(turns.Runner):
            def entries(self, case):
                self.speed = 1
                self.restart()
                return [result(kernel=name) for name in case.kernel]

            def restart(self):
                self.times = {"old": rng.lognormal(0, noise), "new": slowdown * rng.lognormal(0, noise)}

            def results(self, case, entries):
                self.speed *= rng.lognormal(0, 0.02)
                ms = self.times[entries[0]["kernel"]] * self.speed * (200 if rng.random() < 0.25 else 1)
                yield result(kernel=entries[0]["kernel"], ms=ms, disturbed=True), True

        monkeypatch.setattr(turns, "Runner", Runner)
        status, out, _ = command("compare", "old", "new", "--mask", "dense:n=8", "--format", "json", *options)
        return status, json.loads(out)[0]["verdict"]

    return compare


def test_a_tenth_is_caught_with_no_false_alarm(in_turns):
    assert [in_turns(1.1) for _ in range(20)].count((1, "slower")) >= 19
    assert [in_turns(1)[0] for _ in range(20)] == [0] * 20
    assert in_turns(0.8) == (0, "faster")


def test_an_undecided_case_fails_when_asked_to(in_turns):
    found = [in_turns(1, "--rounds", 3, *flag, noise=1) for flag in ([], ["--fail-undecided"])]
    assert found == [(0, "too noisy"), (1, "too noisy")]


@pytest.mark.parametrize("count", [5, 10, 20])
def test_the_interval_is_scipys(count):
    ratios = np.random.default_rng(count).lognormal(0, 0.1, count)
    outer = count // 5 / count
    assert mean_ratio(ratios)[1:] == pytest.approx(np.exp(trimmed_mean_ci(np.log(ratios), (outer, outer))))


def test_the_actions_example_writes_its_summary_for_a_wrong_kernel(command, tmp_path, monkeypatch):
    text = (Path(__file__).parents[2] / "examples/github-actions.yml").read_text()
    assert not re.search(r"\b(vars|secrets)\.\w", text)  # a fork's pull request gets neither
    words = shlex.split(yaml.safe_load(text)["jobs"]["compare"]["steps"][-1]["run"].split("|")[0])
    monkeypatch.chdir(tmp_path)
    for folder, function in (("base", "good"), ("head", "zeros")):
        Path(folder).mkdir()
        Path(folder, "mine.py").write_text(f"{KERNELS}\nattention = {function}\n")
    Path("head/bench.yaml").write_text("mask: causal:n=8\nkernel: mine.py\niters: 1\n")
    status, out, _ = command(*words[1:])
    assert (status, "| causal:n=8 | head/mine.py |" in out, "broken (wrong: " in out) == (1, True, True)


def test_kernels_need_a_mask_and_results_take_none(command):
    assert "add --mask" in command("compare", "a.py", "b.py")[2]
    assert "do not go with results" in command("compare", "a.jsonl", "b.jsonl", "--d", 64)[2]
