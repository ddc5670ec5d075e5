import errno
import os

import pytest

from attnbench.errors import InputError
from attnbench.output_files import check_output, replacing


def test_only_an_earlier_output_or_an_empty_file_may_be_replaced(tmp_path):
    for name, text in {"ours": "made here", "empty": "", "theirs": "not made here"}.items():
        (tmp_path / name).write_text(text)
    for name in ("ours", "empty", "new/folder/file"):
        check_output(tmp_path / name, rb"\Amade here")
    for name, words in [("theirs", "it is kept"), (".", "cannot be written"), ("ours/file", "cannot be written")]:
        with pytest.raises(InputError, match=words):
            check_output(tmp_path / name, rb"\Amade here")


def test_a_full_disk_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    (path := tmp_path / "old").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(InputError, match="old cannot be written: No space"), replacing(path) as file:
        file.write(b"new")
    assert [other.read_text() for other in tmp_path.iterdir()] == ["old"]


def test_links_pipes_and_permissions_stay(tmp_path):
    (target := tmp_path / "target").touch(0o600)
    (tmp_path / "link").symlink_to(target)
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    for name in ("link", "pipe"):
        with replacing(tmp_path / name) as file:
            file.write(b"new")
    assert (target.read_bytes(), target.stat().st_mode & 0o777, os.read(reader, 9)) == (b"new", 0o600, b"new")
    os.close(reader)
