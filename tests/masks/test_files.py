"""Mask files as users have them: tidy, untidy and broken."""

import bz2
import gzip
import io
import lzma
import re
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st

from attnbench import load_mask
from attnbench.errors import EmptyMaskError, InputError, TooLargeError
from attnbench.masks.files import lines
from attnbench.masks.files.write import write_mask
from attnbench.stages import record_stages
from tests.peak_memory import allocates_under

KEEP = np.array([[1, 0, 0], [1, 1, 0], [0, 0, 1]], bool)
MTX = b"%%MatrixMarket matrix coordinate real general\n3 3 4\n1 1 1.0\n2 1 1.0\n2 2 1.0\n3 3 1.0\n"
SMTX = b"3, 3, 4\n0 1 3 4 \n0 0 1 2 \n"
ARRAY = b"%%MatrixMarket matrix array real "
SUFFIXES = [".mtx", ".mtx.gz", ".mtx.bz2", ".smtx", ".npy", ".npz"]


def archive(members):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as tar:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return gzip.compress(packed.getvalue(), mtime=0)


def zipped(members):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as file:
        for name, content in members.items():
            file.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def saved(save, *arguments, **keywords):
    file = io.BytesIO()
    save(file, *arguments, **keywords)
    return file.getvalue()


@pytest.fixture
def load(tmp_path):
    def load(name, content, **options):
        (tmp_path / name).write_bytes(content)
        return load_mask(tmp_path / name, **options)

    return load


READABLE = {
    "plain.mtx": MTX,
    "UPPER.MTX": MTX.upper(),
    "no-suffix": MTX,
    "bom-crlf.mtx": b"\xef\xbb\xbf" + MTX.replace(b"\n", b"\r\n"),
    "cr.mtx": MTX.replace(b"\n", b"\r"),
    "tabs.mtx": MTX.replace(b" ", b"\t"),
    "indented.mtx": b"  " + MTX.replace(b"\n", b" \n\n  "),
    "titled.mtx": b"My mask\n% caf\xe9\n\n" + MTX,
    "titled-with-a-date.mtx": b"2024 results\n" + MTX,
    "one-percent.mtx": MTX[1:],
    "comments.mtx": MTX.replace(b"\n", b"\n% a, b\n").replace(b"3 3 4", b"3 3 4 % sizes"),
    "no-newline.mtx": MTX[:-1],
    "ends-in-space.mtx": MTX[:-1] + b" ",
    "ends-in-cr.mtx": MTX[:-1] + b"\r",
    "unsymmetric.mtx": MTX.replace(b"general", b"unsymmetric"),
    "real-indices.mtx": MTX.replace(b"2 1 1.0", b"2.0 1.000e+00 1.0").replace(b"3 3 1", b"3 0.3D1 1"),
    "values-in-a-pattern.mtx": MTX.replace(b"real", b"pattern"),
    "a.txt": MTX,
    "signs.mtx": MTX.replace(b"1.0", b"+1.5D+02"),
    "huge-integers.mtx": MTX.replace(b"real", b"integer").replace(b"1.0", b"18446744073709551615"),
    "fraction-in-integer.mtx": MTX.replace(b"real", b"integer").replace(b"1.0", b"0.5"),
    "cancelling.mtx": MTX.replace(b"3 3 4", b"3 3 5") + b"1 1 -1.0\n",
    "array.mtx": ARRAY + b"general\n3 3\n1\n.5\n0\n0\n-1\n0\n0\n0.0\nnan\n",
    "a.mtx.gz": gzip.compress(MTX, mtime=0),
    "a.mtx.bz2": bz2.compress(MTX),
    "a.mtx.xz": lzma.compress(MTX),
    "unpacked-by-a-browser.mtx.gz": MTX,
    "a.tar.gz": archive({"a/a_b.mtx": ARRAY, "a/._a.mtx": b"\0", "a/a.mtx": MTX, "a/a_x.mtx": ARRAY}),
    "loose.tar.gz": archive({"README": b"", "other.mtx": MTX}),
    "a.tar": gzip.decompress(archive({"./a/a.mtx": MTX})),
    "a.zip": zipped({"readme.html": b"<html>", "__MACOSX/._a.mtx": b"\0", "a.mtx": MTX, "notes.txt": b""}),
    "a.edges": b"% directed\n0 0\n0 1\n1 1\n2 2\n",
    "a.csv": b'from,to,weight,note\n0,0,1.5,a\n0,1,2,"b, c"\n1,1,-1,\n2,2,1e3,d\n',
    "long-smtx.tar.gz": archive({"a.smtx": SMTX + b" " * 2**20}),
    "a.smtx": SMTX,
    "a.smtx.gz": gzip.compress(SMTX, mtime=0),
    "untidy.SMTX": b"\xef\xbb\xbf\r\n3,3,4\r\n0\t1 3 4\r\n\r\n0 1\r\n0 2",
    "a.npy": saved(np.save, KEEP),
    "fortran-ones.npy": saved(np.save, np.asfortranarray(KEEP, ">i2")),
    **{
        f"{kind}.npz": saved(sp.save_npz, sp.coo_array(1.0 * KEEP).asformat(kind))
        for kind in ("csr", "csc", "coo", "dia")
    },
}


@pytest.mark.parametrize("name", READABLE)
def test_an_untidy_file_reads_like_a_clean_one(load, name):
    assert np.array_equal(load(name, READABLE[name], drop_zeros=True).to_dense(), KEEP)


REFUSED = [
    ("a.mtx", b"", "the file is empty"),
    ("a.mtx", MTX.partition(b"\n")[2], "Matrix Market banner"),
    ("a.mtx", MTX.replace(b"matrix c", b"vector c"), "a vector"),
    ("a.mtx", MTX.replace(b" general", b""), "nothing in place of one of general"),
    ("a.mtx", MTX.replace(b"real", b"bool"), "'bool' in place of"),
    ("a.mtx", MTX[:46], "ends before its size line"),
    ("a.mtx", MTX.replace(b"3 3 4", b"3 3"), "line 2 should be the size line"),
    ("a.mtx", MTX.replace(b"general\n3 3", b"symmetric\n3 4"), "is square"),
    ("a.mtx", MTX[:-8], "cut off: it has 3 of the 4 entries"),
    ("a.mtx", MTX[:-5], "line 6, '3 3': the file is cut off"),
    ("a.mtx", MTX[:-5] + b"\0" * 9, "NUL bytes"),
    ("a.mtx", MTX + b"1 3 1\n", "line 7 is one entry too many"),
    ("a.mtx", b"%\n\n" + MTX.replace(b"2 1 1", b"\n2 0 1"), "line 7, '2 0 1.0': the indices seem to be zero-based"),
    ("a.mtx", MTX.replace(b"2 1 1", b"2 4 1"), "outside the 3 x 3 matrix"),
    ("a.mtx", MTX.replace(b"2 1 1", b"2 " + b"9" * 25 + b" 1"), "outside the 3 x 3 matrix"),
    ("a.mtx", MTX.replace(b"2 1 1", b"2.5 1 1"), "line 4, '2.5 1 1.0': '2.5' is not a whole number"),
    ("a.mtx", MTX.replace(b"2 1 1.0", b"2 1.5"), "a number is missing"),
    ("a.mtx", MTX.replace(b"2 1 1.0", b"2 1-1 1"), "'1-1' is not a whole number"),
    ("a.mtx", MTX.replace(b"real", b"pattern").replace(b"2 1 ", b"2 1x "), "'1x' is not a whole number"),
    ("a.mtx", MTX.replace(b"2 1 1", b"2 1.23457e+06 1"), "may have lost its last digits"),
    ("a.mtx", MTX.replace(b"2 1 1", b"2 1e999999999 1"), "too large"),
    ("a.mtx", MTX.replace(b"1.0", b"0x1p3"), "'0x1p3' is not a number"),
    ("a.mtx", MTX[:-1] + b"e", "cut off in the middle of an entry"),
    ("a.mtx", MTX.replace(b"1.0", b"0,5"), "comma"),
    ("a.mtx", MTX.decode().encode("utf-16"), "UTF-16"),
    ("a.mtx", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ("a.mtx", ARRAY + b"general\n0 0\n", "not 0 x 0"),
    ("a.mtx", ARRAY + b"symmetric\n3 3\n1\n2\n3\n", "cut off"),
    ("a.mtx", ARRAY + b"general\n2 2\n1 2\n3 4\n", "one entry on each line"),
    ("a.mtx", ARRAY + b"skew-symmetric\n2 2\n4\n-1\n4\n", "no diagonal"),
    ("a.mtx.gz", b"<!DOCTYPE html><html>Not found", "a web page"),
    ("a.mtx.gz", gzip.compress(MTX, mtime=0)[:-4], "cut off"),
    ("a.mtx.bz2", bz2.compress(MTX).replace(b"1AY", b"xxx"), "damaged"),
    ("a.tar.gz", archive({"a/a.mtx": MTX})[:-8] + b"\0" * 8, "damaged"),
    ("a.tar.gz", archive({"a/a.rb": b"title"}), "Rutherford-Boeing"),
    ("a.tar.gz", archive({"b.mtx": MTX, "c.mtx": MTX}), "2 masks, such as b.mtx and c.mtx"),
    ("a.tar.gz", archive({"a/a.mtx": MTX[:-8]}), "a/a.mtx: the file is cut off"),
    ("a.zip", zipped({"README.txt": b"1 2"}), "no matrix and no edge list"),
    ("a.zip", READABLE["a.zip"][:-30], "damaged or cut off"),
    ("a.zip", zipped({"x/raw/edge.csv": b"0,1", "x/raw/num-node-list.csv": b"2\n2\n"}), "many graphs"),
    ("a.mat", b"MATLAB 5.0 MAT-file", "a MATLAB file"),
    ("a.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not a mask file"),
    ("a.smtx", b"3, 3\n", "`rows, cols, nnz`"),
    ("a.smtx", SMTX[:-4], "cut off"),
    ("a.smtx", SMTX.replace(b"0 1 3 4", b"0 3 1 4"), "go back, from 3 to 1"),
    ("a.smtx", SMTX.replace(b"0 1 3 4", b"1 2 4 5"), "from 0 to 4"),
    ("a.smtx", SMTX.replace(b"1 2", b"1 3"), "column 3 lies outside"),
    ("a.smtx", SMTX.replace(b"1 2", b"1 4294967296"), "column 4294967296 lies outside"),
    ("a.smtx", SMTX.replace(b"1 2", b"1 1.5"), "not '1.5'"),
    ("a.npy", saved(np.save, KEEP)[:-1], "cut off"),
    ("a.npy", saved(np.save, np.array([[{}]])), "not a plain NumPy array"),
    ("a.npy", saved(np.save, np.where(KEEP, 0, -np.inf)), "additive mask"),
    ("a.npz", saved(np.savez, mask=KEEP), "scipy.sparse.save_npz"),
    ("a.npz", READABLE["csr.npz"][:-30], "cut off"),
    ("a.npz", saved(np.savez, format="csc", shape=(2, 2), data=[1], indices=[99], indptr=[0, 1, 1]), "damaged"),
]


@pytest.mark.parametrize(("name", "content", "cause"), REFUSED, ids=[cause for *_, cause in REFUSED])
def test_a_refusal_names_the_file_and_the_cause(load, name, content, cause):
    with pytest.raises(InputError, match=f"/{name}: .*{re.escape(cause)}"):
        load(name, content)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.mtx", MTX.replace(b"3 3 4", b"3 3 90000000000")),
        ("a.mtx", ARRAY + b"general\n900000 900000\n"),
        ("a.smtx", b"3, 3, 90000000000\n"),
    ],
)
def test_a_header_too_large_is_refused_with_its_size(load, name, content):
    with pytest.raises(TooLargeError, match=r"needs [\d.]+ TB"):
        load(name, content)


def test_empty_rows_count_towards_the_memory_that_a_mask_needs(load, monkeypatch):
    monkeypatch.setattr("attnbench.memory.available_memory", lambda: 64 * 10**9)
    tall = saved(sp.save_npz, sp.coo_array(([1], ([0], [0])), (10**9, 1)))
    for name, content in {"a.mtx": MTX.replace(b"3 3 4", b"1000000000 3 4"), "a.npz": tall, "a.txt": b"1 2"}.items():
        with pytest.raises(TooLargeError, match="needs 200 GB"):
            load(name, content, shape=10**9)


@pytest.mark.parametrize("field", ["pattern", "real"])
def test_an_index_with_an_exponent_is_read_exactly(load, field):
    mask = load("a.mtx", f"%%MatrixMarket matrix coordinate {field} general\n3 100000 1\n3 1e+05 1.0\n".encode())
    assert (mask.starts.tolist(), mask.offsets.tolist()) == ([99999], [0, 0, 0, 1])


def long_name():
    header = tarfile.TarInfo("././@LongLink")
    header.type, header.size = tarfile.GNUTYPE_LONGNAME, 2**27
    return header.tobuf(tarfile.GNU_FORMAT)


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("a.mtx.gz", b""),
        ("a.mtx.gz", MTX[:46] + b"%"),
        ("a.mtx.gz", MTX[:-1]),
        ("a.smtx.gz", b""),
        ("a.smtx.gz", SMTX[:8]),
        ("a.smtx.gz", SMTX),
        ("a.txt.gz", b""),
        ("a.txt.gz", b"1 2\n3 "),
        ("a.tar.gz", long_name()),
    ],
    ids=range(9),
)
def test_an_endless_line_is_refused_in_little_memory(load, name, start):
    content = gzip.compress(start) + gzip.compress(b"1" * 2**20) * 128
    with allocates_under(20e6), pytest.raises(InputError, match=r"a line of over|goes on far beyond|a header of"):
        load(name, content)


def test_empty_masks_have_their_own_error(load):
    for name, content in {"a.smtx": b"2, 2, 0\n0 0 0 \n", "a.mtx": MTX[:46] + b"3 3 0\n"}.items():
        with pytest.raises(EmptyMaskError, match=f"{name}: the mask has no entries"):
            load(name, content)
    with pytest.raises(EmptyMaskError, match="4 stored zeros"):
        load("a.mtx", MTX.replace(b"1.0", b"0"), drop_zeros=True)


def test_a_graph_in_a_download(load):
    counted = {"edge.csv.gz": b"0,1\n3,1\n", "num-node-list.csv.gz": b"5\n", "node-feat.csv.gz": b"0.5,1\n"}
    ogb = load("ogb.zip", zipped({f"x/raw/{name}": gzip.compress(text) for name, text in counted.items()}))
    assert (ogb.shape, np.argwhere(ogb.to_dense()).tolist()) == ((5, 5), [[1, 0], [1, 3]])
    snap = {"git/README.txt": b"Read me", "git/git_edges.csv": b"id_1,id_2\n0,1\n", "git/git_target.csv": b"1,0\n"}
    for name, pack in (("snap.zip", zipped), ("snap.tar.gz", archive)):
        assert load(name, pack(snap)).to_dense().tolist() == [[False, False], [True, False]]


def test_a_folder_is_refused(tmp_path):
    with pytest.raises(InputError, match="a folder"):
        load_mask(tmp_path)


def test_stored_zeros_count_unless_dropped(load):
    content = b"%%MatrixMarket matrix coordinate real symmetric\n2 2 4\n1 1 0\n2 1 0\n2 2 0\n2 2 5\n"
    kept, dropped = load("a.mtx", content), load("a.mtx", content, drop_zeros=True)
    assert (kept.nnz, kept.stored_zeros) == (4, 3)
    assert dropped.to_dense().tolist() == [[False, False], [False, True]]


def test_the_label_is_the_path_and_the_stages_are_timed_apart(load, tmp_path):
    with record_stages() as seconds:
        assert load("a.mtx", MTX).label == str(tmp_path / "a.mtx")
    assert set(seconds) == {"read", "build"}


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    n=st.integers(2, 9),
    symmetry=st.sampled_from(["general", "symmetric", "skew-symmetric", "hermitian"]),
    store=st.sampled_from([np.asarray, sp.coo_array]),
    chunk=st.sampled_from([1, 20, 1000]),
)
def test_what_scipy_writes(tmp_path_factory, n, symmetry, store, chunk):
    values = np.random.default_rng(n).integers(-1, 2, (n, n + 2 * (symmetry == "general"))) * 1.0
    values[1, 0] = 7
    mirrored = {
        "symmetric": lambda x: x + x.T,
        "skew-symmetric": lambda x: x - x.T,
        "hermitian": lambda x: 1j * (x - x.T),
    }
    values = mirrored.get(symmetry, np.asarray)(values)
    path = tmp_path_factory.getbasetemp() / "written.mtx"
    scipy.io.mmwrite(path, store(values), symmetry=symmetry)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lines, "_CHUNK", chunk)
        assert np.array_equal(load_mask(path).to_dense(), values != 0)
        if symmetry != "hermitian":
            assert np.array_equal(load_mask(path, keep_values=True).values, values[values != 0])


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("text", ["random:m=300,n=500,density=0.5", "window:n=9,radius=1", "dense:n=1"])
def test_what_is_written_reads_back(tmp_path, suffix, text):
    mask, path = load_mask(text), tmp_path / f"a{suffix}"
    write_mask(mask, path)
    assert load_mask(path).digest == mask.digest
    if ".mtx" in suffix:
        assert np.array_equal(scipy.io.mmread(path, spmatrix=False).toarray(), mask.to_dense())


def test_no_damaged_file_kills_the_process(tmp_path):
    """In a process of its own, since the failure to catch is a crash inside SciPy."""
    rng = np.random.default_rng(0)
    for number, (name, content) in enumerate(list(READABLE.items()) * 40):
        damaged = bytearray(content)
        for _ in range(rng.integers(1, 4)):
            at = rng.integers(len(damaged) + 1)
            damaged[at : at + rng.choice([0, 1, 2, 999])] = bytes(
                rng.choice(list(b"\0\r\n e-.019%\xff"), rng.integers(3)).tolist()
            )
        (tmp_path / f"{number}-{name}").write_bytes(damaged)
    script = """
import attnbench, pathlib, sys
for path in pathlib.Path(sys.argv[1]).iterdir():
    try:
        mask = attnbench.load_mask(path)
        assert 0 <= mask.starts.min() and mask.stops.max() <= mask.shape[1], path
        print("read")
    except attnbench.InputError:
        print("refused")
"""
    assert set(subprocess.check_output([sys.executable, "-c", script, tmp_path]).split()) == {b"read", b"refused"}


def test_the_shipped_masks_are_what_their_commands_write():
    folder = Path(__file__).parents[2] / "masks"
    commands = re.findall(r"attnbench mask write '(\S+)' -o masks/(\S+)", (folder / "README.md").read_text())
    assert {name for _, name in commands} == {file.name for file in folder.glob("*mtx")}
    for text, name in commands:
        shipped, made = load_mask(folder / name), load_mask(text)
        if "seed" in text:  # NumPy does not promise the same draws in every version
            assert (shipped.shape, shipped.nnz) == (made.shape, pytest.approx(made.nnz, rel=0.1))
        else:
            assert shipped.digest == made.digest
