"""The limits that Linux control groups, of version 1 or 2, put on this process. psutil sees only the host's."""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath

import psutil

_PROCESS = Path("/proc/self")
_NO_LIMIT = 1 << 62  # version 1 writes a number near 2**63


def cpu_quotas() -> Iterator[float]:
    """In cores, for each group that has one."""
    for folder in _folders("cpu"):
        words = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if words and words[0].isdigit():
            yield int(words[0]) / int(words[1])


def throttled_seconds() -> float:
    """How long the CPU quotas have kept these groups off the cores so far."""
    counters = [_counters(folder / "cpu.stat") for folder in _folders("cpu")]
    return sum((one.get("throttled_usec", 0) / 1e6 + one.get("throttled_time", 0) / 1e9 for one in counters), 0.0)


def memory_room() -> Iterator[int]:
    """The bytes left in each group that has a limit. Cached files count as room, since they would be dropped."""
    for folder, limit in _memory_limits():
        counters = _counters(folder / "memory.stat")
        names = ("total_rss", "total_shmem") if "total_rss" in counters else ("anon", "shmem")
        yield limit - (sum(counters.get(name, 0) for name in names) or psutil.Process().memory_info().rss)


@cache
def _memory_limits() -> list[tuple[Path, int]]:
    files = [folder / name for folder in _folders("memory") for name in ("memory.max", "memory.limit_in_bytes")]
    limits = [(file.parent, int(word)) for file in files for word in _words(file) if word.isdigit()]
    return [(folder, limit) for folder, limit in limits if limit < _NO_LIMIT]


@cache
def _folders(controller: str) -> list[Path]:
    """This process's group and all above it, since a batch system limits the job, and runs it in a group below."""
    groups: dict[str, PurePosixPath] = {}  # version 2 has one hierarchy, which names no controller
    for line in _text(_PROCESS / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        groups |= dict.fromkeys(controllers.split(","), PurePosixPath(path))
    folders = []
    mounts = re.findall(r"(?m)^\S+ \S+ \S+ (\S+) (\S+) .* - cgroup(2?) \S+ (\S+)$", _text(_PROCESS / "mountinfo"))
    for root, mount_point, is_version_2, options in mounts:
        if is_version_2 or controller in options.split(","):
            group = groups.get("" if is_version_2 else controller, PurePosixPath())
            # A container's mount starts at its own group, whose path may be the host's.
            below = group.relative_to(root) if group.is_relative_to(root) else PurePosixPath()
            folders += [Path(mount_point, level) for level in (below, *below.parents)]
    return list(dict.fromkeys(folders))


def _counters(file: Path) -> dict[str, int]:
    return {name: int(count) for name, count in re.findall(r"(?m)^(\w+) (\d+)$", _text(file))}


def _words(file: Path) -> list[str]:
    return _text(file).split()


def _text(file: Path) -> str:
    try:
        return file.read_text(errors="surrogateescape")
    except OSError:
        return ""
