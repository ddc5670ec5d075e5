"""Downloads, from a server of our own on the loopback address."""

import io
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from attnbench import load_mask
from attnbench.errors import InputError


def packed():
    content, file = b"%%MatrixMarket matrix coordinate pattern symmetric\n2 2 1\n2 1\n", io.BytesIO()
    member = tarfile.TarInfo("tiny/tiny.mtx")
    member.size = len(content)
    with tarfile.open(fileobj=file, mode="w:gz") as archive:
        archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


ARCHIVE = packed()
GOOD = 200, len(ARCHIVE), ARCHIVE


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        if self.server.reply is None:
            return
        status, length, body = self.server.reply
        self.send_response(status)
        if length:
            self.send_header("Content-Length", str(length))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths, server.reply = [], GOOD
        monkeypatch.setenv("ATTNBENCH_SUITESPARSE_URL", f"http://127.0.0.1:{server.server_port}/MM/")
        monkeypatch.setenv("ATTNBENCH_CACHE", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_a_matrix_is_downloaded_once(server, capsys):
    for _ in range(2):
        mask = load_mask("suitesparse:Own/tiny")
        assert (mask.label, mask.to_dense().tolist()) == ("suitesparse:Own/tiny", [[False, True], [True, False]])
    assert server.paths == ["/MM/Own/tiny.tar.gz"]
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((404, None, b"<html>"), "no such matrix"),
        ((503, None, b""), "503"),
        ((200, len(ARCHIVE), ARCHIVE[:50]), "cut off"),
        ((200, None, ARCHIVE[:-4]), "cut off"),
        ((200, None, b"<!doctype html><title>Sign in</title>"), "a web page"),
        (None, "cannot be reached"),
    ],
)
def test_a_failed_download_is_named_and_not_kept(server, tmp_path, reply, cause):
    server.reply = reply
    with pytest.raises(InputError, match=f"^suitesparse:Own/tiny: .*{cause}"):
        load_mask("suitesparse:Own/tiny")
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    server.reply = GOOD
    assert load_mask("suitesparse:Own/tiny").nnz == 2


def test_an_archive_in_the_cache_stays_whatever_goes_wrong(server, tmp_path):
    with pytest.raises(InputError, match="has no values"):
        load_mask("suitesparse:Own/tiny", keep_values=True)
    (path,) = tmp_path.rglob("*.tar.gz")
    path.write_bytes(ARCHIVE[:50])
    with pytest.raises(InputError, match=r"cut off.*once that file is deleted"):
        load_mask("suitesparse:Own/tiny")
    assert path.read_bytes() == ARCHIVE[:50]


@pytest.mark.parametrize("name", ["tiny", "../tiny", "Own/../../tiny", "Own/tiny?x=1", ""])
def test_a_bad_name_is_refused_before_any_request(server, name):
    with pytest.raises(InputError, match="group and name"):
        load_mask(f"suitesparse:{name}")
    assert not server.paths
