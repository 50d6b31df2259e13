"""Saving and loading. The docs describe the format, which every later release must read."""

import os
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from jaxsbi import files
from jaxsbi.arrays import is_traced
from jaxsbi.storage.migrations import MIGRATIONS
from jaxsbi.storage.reading import Reader
from jaxsbi.storage.writing import Writer

FORMAT = 2

__all__ = ["FORMAT", "load", "save"]


def save(path: str | os.PathLike, fitted: Any) -> None:
    """Save a posterior, a likelihood, a code, simulations, or a dict or list of them, as one file.

    Whatever happens on the way, the path holds either the old file or the whole new one.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"The path comes first: save(path, fitted). Got {type(path).__name__}.")
    if is_traced(fitted):
        raise TypeError("save cannot be traced. Return the result from jit, and save it then.")
    writer = Writer()
    content = writer.describe(fitted)
    made_with = {library: version(library) for library in ("jax", "flax", "numpyro")}
    files.write(path, {"format": FORMAT, "made_with": made_with, "content": content}, writer.arrays)


def load(path: str | os.PathLike, own: Sequence[Any] = ()) -> Any:
    """Open what `save` wrote. No code in or named by the file is run.

    Args:
        path: The file.
        own: What it needs that is not part of jaxsbi, NumPyro or Flax: your classes and functions, and
            any prior or proposal that is code, such as a NumPyro model's joint.
    """
    header, arrays = files.read(path)
    if header["format"] not in range(1, FORMAT + 1):
        raise ValueError(
            f"{path} has format {header['format']}, but this release reads 1 to {FORMAT}. Upgrade jaxsbi."
        )
    content = header["content"]
    for old_format in range(header["format"], FORMAT):
        content, arrays = MIGRATIONS[old_format](content, arrays)
    return Reader(arrays, tuple(own) if isinstance(own, list | tuple) else (own,)).build(content)
