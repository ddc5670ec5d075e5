import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import attnbench
from attnbench import source_files
from attnbench.kernels import digest
from attnbench.kernels.registry import find_kernel

FILES = {
    "mine.py": "import attnbench, numpy, digest_helper\nSOURCE = 'core.cu'\ndef attention(q, k, v, mask): ...\n"
    "class Mine(attnbench.Kernel):\n    def prepare(self, problem, tensors): ...\n",
    "digest_helper.py": "def later():\n    from digest_package import inner\n",
    "digest_package/__init__.py": "",
    "digest_package/inner.py": "",
    "core.cu": '#include "shapes.cuh"\n',
    "shapes.cuh": "",
    "unrelated.py": "",
}


@pytest.mark.parametrize("name", ["attention", "Mine"])
@pytest.mark.parametrize("edited", FILES)
def test_a_plugins_digest_follows_the_code_that_it_uses(tmp_path, name, edited):
    (tmp_path / "digest_package").mkdir()
    for path, text in FILES.items():
        (tmp_path / path).write_text(text)
    before = find_kernel(f"{tmp_path}/mine.py:{name}", "cpu").source_digest()
    (tmp_path / edited).write_text(FILES[edited] + "#pragma once\n")
    assert (find_kernel(f"{tmp_path}/mine.py:{name}", "cpu").source_digest() == before) == (edited == "unrelated.py")


def test_a_librarys_digest_is_of_its_bytes_and_does_not_load_it(tmp_path):
    digests = []
    for content in (b"one", b"two", b"one"):
        (tmp_path / "libmine.so").write_bytes(content)
        digests.append(find_kernel(f"{tmp_path}/libmine.so", "cpu").source_digest())
    assert digests[0] == digests[2] != digests[1]


def test_a_built_in_digest_follows_its_own_family_and_not_its_place(tmp_path):
    shutil.copytree(
        Path(attnbench.__file__).parent, tmp_path / "attnbench", ignore=shutil.ignore_patterns("__pycache__")
    )

    def digest_after_editing(path):
        with (tmp_path / "attnbench/kernels" / path).open("a") as file:
            file.write("# edited\n")
        code = "from attnbench.kernels.blas.flash import NUMPY_FLASH as k; print(k.source_digest())"
        return subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).strip()

    ours = find_kernel("numpy-flash", "cpu").source_digest()
    assert digest_after_editing("cpu/__init__.py") == ours != digest_after_editing("blas/tiles.py")


def test_digests_follow_library_versions(monkeypatch, tmp_path):
    (tmp_path / "mine.py").write_text("import numpy")

    def digests():
        return {find_kernel("numpy-dense", "cpu").source_digest(), source_files.files_digest([tmp_path / "mine.py"])}

    before = digests()
    for module in (digest, source_files):
        monkeypatch.setattr(module, "library_version", lambda name: "99")
    assert not before & digests()
