import io
import os
import stat
import struct
import subprocess
import sys
import time
import tracemalloc
import zipfile

import numpy as np
import pytest
from helpers import ROOT
from hypothesis import given
from hypothesis import strategies as st

from jaxsbi import files, load, save


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("saved") / "file"


def write_archive(path, header=b"{}", member=None, compression=zipfile.ZIP_STORED, declared_size=None):
    """Write a file with a correct digest. ``declared_size`` replaces the last member's uncompressed size."""
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.comment = bytes(64)
        archive.writestr("jaxsbi.json", header, zipfile.ZIP_DEFLATED if member else compression)
        if member:
            archive.writestr("0.npy", member, compression)
    if declared_size is not None:
        struct.pack_into("<I", content.getbuffer(), content.getvalue().rindex(b"PK\1\2") + 24, declared_size)
    content.write(files._digest(content))
    path.write_bytes(content.getvalue())


def make_npy(shape, data, descr="<f8"):
    np.lib.format.write_array_header_1_0(
        content := io.BytesIO(), {"descr": descr, "fortran_order": False, "shape": shape}
    )
    return content.getvalue() + data


DEFLATED = {"compression": zipfile.ZIP_DEFLATED}
INVALID_FILES = {
    "deflated array": ("is compressed", lambda: {"member": make_npy((2**22,), bytes(2**25)), **DEFLATED}),
    "huge shape": (r"declares float64\[67108864\]", lambda: {"member": make_npy((2**26,), bytes(8))}),
    "huge shape and size": (
        "is compressed",
        lambda: {"member": make_npy((2**26,), bytes(8)), "declared_size": 128 + 2**29},
    ),
    "empty dtype": ("numeric", lambda: {"member": make_npy((2**40,), b"", "|V0")}),
    "pickle": ("numeric", lambda: {"member": make_npy((1,), bytes(8), "|O")}),
    "huge header": ("inflates to", lambda: {"header": b" " * 2**27, **DEFLATED}),
    "understated header": ("CRC", lambda: {"header": b" " * 2**25, "declared_size": 10, **DEFLATED}),
    "bzip2 header": ("compression method", lambda: {"compression": zipfile.ZIP_BZIP2}),
    "deep header": ("nested", lambda: {"header": b'["]\\\\",' * 10**5, **DEFLATED}),
    "many containers": ("containers", lambda: {"header": b"[%b[]]" % (b"[]," * 2_200_000), **DEFLATED}),
    "invalid JSON": ("Expecting", lambda: {"header": b"{"}),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_an_invalid_file_is_refused_before_its_declared_size_is_allocated(path, name):
    message, make_options = INVALID_FILES[name]
    write_archive(path, **make_options())
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"not a valid jaxsbi file.*{message}"):
            load(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (2**26 if name == "many containers" else 2**25)


def test_a_long_repetitive_list_and_brackets_in_strings_are_read(path):
    header = {"list": [0] * 10**6, "text": ['\\"[{' * 10**4, "\\", "[" * 2**21]}
    files.write(path, header, [])
    assert path.stat().st_size < 10**4
    assert files.read(path) == (header, [])


@pytest.mark.parametrize("limit", ["_MAX_HEADER_BYTES", "_MAX_CONTAINERS"])
def test_a_header_beyond_a_limit_is_stored_uncompressed(path, limit, monkeypatch):
    monkeypatch.setattr(files, limit, 100)
    files.write(path, header := [[]] * 10**4, [])
    assert files.read(path) == (header, [])


def test_write_refuses_what_read_would(path, monkeypatch):
    monkeypatch.setattr(files, "_MAX_DEPTH", 2)
    with pytest.raises(ValueError, match="nested more than 2"):
        files.write(path, [[[]]], [])
    with pytest.raises(ValueError, match="numeric"):
        files.write(path, None, [np.array(["text"])])


def test_arrays_keep_their_dtypes_and_shapes(path):
    arrays = [np.array(True), np.zeros((0, 3)), np.arange(6).reshape(2, 3).T, np.array([1j], ">c8")]
    files.write(path, None, arrays)
    for actual, expected in zip(files.read(path)[1], arrays, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


@given(st.data())
def test_any_truncation_or_changed_byte_is_detected(path, data):
    save(path, {"a": np.arange(20.0)})
    content = bytearray(path.read_bytes())
    index = data.draw(st.integers(0, len(content) - 1))
    content[index] ^= data.draw(st.integers(1, 255))
    for damaged in (content, content[:index]):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            load(path)


def test_the_file_is_synced_before_the_rename_and_the_directory_after(tmp_path, monkeypatch):
    path, calls = tmp_path / "file", []
    monkeypatch.setattr(
        os, "fsync", lambda fd: calls.append((stat.S_ISDIR(os.fstat(fd).st_mode), path.exists()))
    )
    files.write(path, None, [])
    assert calls == [(False, False), (True, True)]


def test_a_process_killed_while_saving_leaves_the_old_file_intact(tmp_path):
    save(path := tmp_path / "file", "old")
    code = "import sys, numpy, jaxsbi; jaxsbi.save(sys.argv[1], numpy.broadcast_to(1.0, 2**27))"
    with subprocess.Popen([sys.executable, "-c", code, path], cwd=ROOT) as process:
        while process.poll() is None and not any(each.stat().st_size > 1e6 for each in tmp_path.iterdir()):
            time.sleep(0.002)
        process.kill()
    assert process.returncode < 0
    assert load(path) == "old"
