"""Memory and core limits, from made-up cgroup trees and from a real `ulimit`."""

import re
import subprocess
import sys

import pytest

from attnbench import cgroups, cores
from attnbench.memory import available_memory

MB = 10**6
SLURM_2 = {
    "proc/cgroup": "0::/slurm/job_7/step_0\n",
    "proc/mountinfo": "30 24 0:26 / {}/v2 rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n",
    "v2/slurm/cpu.max": "400000 100000\n",
    "v2/slurm/memory.max": f"{900 * MB}\n",
    "v2/slurm/job_7/cpu.max": "150000 100000\n",
    "v2/slurm/job_7/cpu.stat": "usage_usec 9\nthrottled_usec 2000000\n",
    "v2/slurm/job_7/memory.max": f"{50 * MB}\n",
    "v2/slurm/job_7/memory.stat": f"anon {20 * MB}\nfile {25 * MB}\nshmem {5 * MB}\n",
    "v2/slurm/memory.stat": f"anon {30 * MB}\n",
    "v2/slurm/job_7/step_0/cpu.max": "max 100000\n",
    "v2/slurm/job_7/step_0/memory.max": "max\n",
    "v2/slurm/job_8/memory.max": "1\n",
}
DOCKER_1 = {
    "proc/cgroup": "5:cpuset:/docker/ab\n4:cpu,cpuacct:/docker/ab/inner\n3:memory:/docker/ab\n0::/\n",
    "proc/mountinfo": "31 24 0:27 /docker/ab {0}/cpu ro - cgroup cgroup rw,cpu,cpuacct\n"
    "32 24 0:28 /docker/ab {0}/memory ro - cgroup cgroup rw,memory\n",
    "cpu/cpu.cfs_quota_us": "50000\n",
    "cpu/cpu.cfs_period_us": "100000\n",
    "cpu/cpu.stat": "nr_throttled 4\nthrottled_time 2000000000\n",
    "cpu/inner/cpu.cfs_quota_us": "-1\n",
    "cpu/inner/cpu.cfs_period_us": "100000\n",
    "memory/memory.limit_in_bytes": f"{50 * MB}\n",
    "memory/memory.stat": f"rss 1\nshmem 1\ntotal_cache {9 * MB}\ntotal_rss {20 * MB}\ntotal_shmem {5 * MB}\n",
}


@pytest.fixture
def pretend(tmp_path, monkeypatch):
    def forget():
        for function in (cgroups._folders, cgroups._memory_limits, cores.usable_cores):
            function.cache_clear()

    def pretend(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text.format(tmp_path))
        monkeypatch.setattr(cgroups, "_PROCESS", tmp_path / "proc")
        forget()

    yield pretend
    forget()


@pytest.mark.skipif(sys.platform != "linux", reason="cgroups are Linux's")
@pytest.mark.parametrize("files", [SLURM_2, DOCKER_1], ids=["nested, version 2", "a container, version 1"])
def test_the_tightest_group_sets_the_limits(pretend, files):
    pretend(files)
    assert (available_memory(), cores.usable_cores(), cgroups.throttled_seconds()) == (25 * MB, 1, 2.0)


def test_a_system_with_no_cgroups(pretend):
    pretend({})
    assert (list(cgroups.memory_room()), list(cgroups.cpu_quotas()), cgroups.throttled_seconds()) == ([], [], 0)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these")
@pytest.mark.parametrize(("kind", "use"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_what_ulimit_leaves_is_what_is_available(kind, use):
    script = f"""
import attnbench.masks.load, psutil, resource
resource.setrlimit(resource.{kind}, (psutil.Process().memory_info().{use} + 200 * {MB},) * 2)
try:
    attnbench.load_mask("causal:n=20000000")
except attnbench.InputError as error:
    print(error)
"""
    assert re.search(
        r"and (19\d|20\d) MB is available", subprocess.check_output([sys.executable, "-c", script], text=True)
    )
