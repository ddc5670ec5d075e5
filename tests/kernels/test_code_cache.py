import os
import shutil

import pytest
from numba.core import config
from numba.core.codegen import JITCPUCodegen

from attnbench.kernels import cache_files, code_cache

KERNEL = """
from attnbench.kernels.jit import jit
'''
from attnbench.kernels.helper import STEP
'''
@jit
def add(x):
    return x + 1
"""


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A package whose kernel names one helper, with an empty cache."""
    folder = tmp_path / "attnbench" / "kernels"
    folder.mkdir(parents=True)
    for name, text in {"kernel": KERNEL, "helper": "STEP = 1", "other": ""}.items():
        write(folder / f"{name}.py", text)
    monkeypatch.setattr(config, "CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(code_cache, "_PACKAGE", folder.parent)
    return folder


def write(file, text):
    file.write_text(text)
    os.utime(file, (0, 0))


def is_loaded(folder):
    """Run the kernel as a new process would, and say whether its code came from the cache."""
    code_cache._source_digest.cache_clear()
    cache_files._prune.cache_clear()
    namespace = {"__name__": __name__}
    exec(compile((folder / "kernel.py").read_text(), folder / "kernel.py", "exec"), namespace)
    assert namespace["add"](1) == 2
    return bool(namespace["add"].stats.cache_hits)


def test_code_is_filed_by_the_sources_that_it_uses(package, tmp_path, monkeypatch):
    assert [is_loaded(package), is_loaded(package)] == [False, True]
    write(package / "other.py", "changed = True")
    assert is_loaded(package)
    write(package / "helper.py", "STEP = 2")
    assert [is_loaded(package), is_loaded(package)] == [False, True]
    monkeypatch.setattr(code_cache, "_PACKAGE", moved := shutil.copytree(package.parent, tmp_path / "moved"))
    assert is_loaded(moved / "kernels")


def test_a_source_edited_while_the_process_runs_is_not_filed(package):
    (package / "helper.py").write_text("STEP = 2")
    assert [is_loaded(package), is_loaded(package)] == [False, False]


def test_another_cpu_gets_its_own_code(package, monkeypatch):
    is_loaded(package)
    with monkeypatch.context() as other_cpu:
        other_cpu.setattr(JITCPUCodegen, "magic_tuple", lambda _: "another CPU")
        assert not is_loaded(package)
    assert is_loaded(package)


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-99], lambda x: x[:500] + bytes(64) + x[564:]])
def test_a_damaged_entry_is_replaced(package, tmp_path, damage):
    is_loaded(package)
    (entry,) = (tmp_path / "cache").rglob("*.nbc")
    entry.write_bytes(damage(entry.read_bytes()))
    assert [is_loaded(package), is_loaded(package)] == [False, True]


def test_the_entries_used_longest_ago_make_room(package, tmp_path, monkeypatch):
    def is_version_loaded(version):
        write(package / "helper.py", f"STEP = {version}")
        for file in folder.glob("*"):  # a day passes
            os.utime(file, (0, max(0, file.stat().st_mtime - 86400)))
        return is_loaded(package)

    folder = tmp_path / "cache" / "attnbench"
    assert [is_version_loaded(version) for version in (1, 2, 3, 1)] == [False, False, False, True]
    monkeypatch.setattr(cache_files, "_MOST_BYTES", sum(file.stat().st_size for file in folder.iterdir()) - 1)
    write(folder / "notes.txt", "not an entry")
    assert [is_version_loaded(version) for version in (4, 1, 3, 2)] == [False, True, True, False]
    assert (folder / "notes.txt").exists()


def test_a_cache_that_cannot_be_written_costs_only_time(package, tmp_path):
    (tmp_path / "cache").touch()
    assert [is_loaded(package), is_loaded(package)] == [False, False]
