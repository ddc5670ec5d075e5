import pytest

from tests.bench.commands import KERNELS


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERNEL_LOG", str(tmp_path / "log"))
    monkeypatch.setenv("COLUMNS", "80")
    (tmp_path / "k.py").write_text(KERNELS)
    return tmp_path
