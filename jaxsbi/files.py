"""Files of arrays with a JSON header, which are whole or absent, and run no code when read."""

import hashlib
import json
import math
import os
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

_HEADER = "jaxsbi.json"
_DIGEST = 64  # hexadecimal digits of SHA-256, kept as the archive's comment
_BLOCK = 2**20
_DTYPE_KINDS = "biufcmM"
# A repetitive list deflates a thousandfold, so a small file may hold a header of this size.
_MAX_HEADER_BYTES, _MAX_CONTAINERS = 2**26, 2**21
_MAX_HEADER_RATIO = 16  # further header bytes for each byte of the file
_MAX_DEPTH = 4096  # beyond what `save` reaches within Python's default recursion limit
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


def _digest(file: IO[bytes]) -> bytes:
    """Of all but the last bytes, which hold it. It leaves the file just before them."""
    left, digest = file.seek(0, os.SEEK_END) - _DIGEST, hashlib.sha256()
    file.seek(0)
    for start in range(0, left, _BLOCK):
        digest.update(file.read(min(_BLOCK, left - start)))
    return digest.hexdigest().encode()


def _count_containers(text: bytes) -> int:
    """Count the arrays and objects of a JSON text without parsing it. Raise if they nest too deeply."""
    structure = text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    count = depth = is_in_string = 0
    for start in range(0, len(structure), _BLOCK):
        codes = np.frombuffer(structure[start : start + _BLOCK], np.uint8)
        quoted = (np.cumsum(codes == ord('"')) + is_in_string) % 2
        opens, closes = (np.isin(codes, list(brackets)) & (quoted == 0) for brackets in (b"[{", b"]}"))
        depths = depth + np.cumsum(opens.astype(int) - closes)
        if depths.max() > _MAX_DEPTH:
            raise ValueError(f"The header is nested more than {_MAX_DEPTH} levels deep.")
        count, depth, is_in_string = count + int(opens.sum()), int(depths[-1]), int(quoted[-1])
    return count


def _require_numeric(dtype: np.dtype) -> None:
    if dtype.kind not in _DTYPE_KINDS:
        raise ValueError(f"Arrays must be numeric; got dtype {dtype}.")


def _sync_directory(directory: Path) -> None:
    """A rename survives a power failure only after this."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write(path: str | os.PathLike, header: Any, arrays: Sequence[np.ndarray]) -> None:
    """Replace the file in one step, once the new one is safely on disk."""
    path = Path(path).resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The folder {path.parent} does not exist.")
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is a folder or a device, not a file.")
    for array in arrays:
        _require_numeric(array.dtype)
    text = json.dumps(header, separators=(",", ":")).encode()
    # `read` limits how far a header may inflate, so a larger one is stored uncompressed.
    is_small = _count_containers(text) <= _MAX_CONTAINERS and len(text) <= _MAX_HEADER_BYTES
    compression = zipfile.ZIP_DEFLATED if is_small else zipfile.ZIP_STORED
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("x+b") as file:
            if path.exists():
                shutil.copymode(path, partial)
            with zipfile.ZipFile(file, "w") as archive:
                archive.comment = bytes(_DIGEST)
                archive.writestr(zipfile.ZipInfo(_HEADER), text, compression)
                for index, array in enumerate(arrays):
                    with archive.open(f"{index}.npy", "w", force_zip64=array.nbytes > 2**30) as member:
                        np.lib.format.write_array(member, array, allow_pickle=False)
            file.write(_digest(file))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
        if os.name == "posix":  # Windows cannot open a directory
            _sync_directory(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def _read_header(archive: zipfile.ZipFile, file_size: int) -> Any:
    info, max_size = archive.getinfo(_HEADER), _MAX_HEADER_BYTES + _MAX_HEADER_RATIO * file_size
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"The header has the unsupported compression method {info.compress_type}.")
    if info.file_size > max_size:
        raise ValueError(f"The header inflates to {info.file_size:,} bytes; the limit is {max_size:,}.")
    with archive.open(info) as member:
        text = member.read(info.file_size)  # without a size, zipfile inflates more than is declared
    if (count := _count_containers(text)) > (max_count := _MAX_CONTAINERS + file_size):
        raise ValueError(f"The header has {count:,} JSON containers; the limit is {max_count:,}.")
    return json.loads(text.decode())


def _read_array(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> np.ndarray:
    if info.compress_type != zipfile.ZIP_STORED or info.file_size != info.compress_size:
        raise ValueError(f"The array {info.filename} is compressed.")
    with archive.open(info) as member:
        if (version := np.lib.format.read_magic(member)) != (1, 0):
            raise ValueError(f"The array {info.filename} has the unsupported NPY version {version}.")
        shape, _, dtype = np.lib.format.read_array_header_1_0(member)
        _require_numeric(dtype)
        if math.prod(shape) * dtype.itemsize != (size := info.file_size - member.tell()):
            raise ValueError(f"The array {info.filename} declares {dtype}{list(shape)} in {size:,} bytes.")
        member.seek(0)
        return np.lib.format.read_array(member, allow_pickle=False)


def _read_archive(archive: zipfile.ZipFile, file_size: int) -> tuple[Any, list[np.ndarray]]:
    members = archive.infolist()
    if (size := sum(info.compress_size for info in members)) > file_size:
        raise ValueError(f"The members declare {size:,} bytes, but the file has {file_size:,}.")
    header = _read_header(archive, file_size)
    return header, [_read_array(archive, archive.getinfo(f"{i}.npy")) for i in range(len(members) - 1)]


def read(path: str | os.PathLike) -> tuple[Any, list[np.ndarray]]:
    """Anyone can recompute the digest, so every declared size is checked before it is allocated."""
    with Path(path).open("rb") as file:
        if _HEADER.encode() not in file.read(64):
            raise ValueError(f"{path} is not a jaxsbi file, or its start is damaged.")
        if _digest(file) != file.read():
            raise ValueError(f"{path} is damaged: it was cut short or altered after it was saved.")
        file_size = file.tell()
        try:
            with zipfile.ZipFile(file) as archive:
                return _read_archive(archive, file_size)
        except (ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(f"{path} is not a valid jaxsbi file. {error}") from error
