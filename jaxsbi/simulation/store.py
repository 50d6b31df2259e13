"""Finished runs of an external simulator, in an SQLite database that takes each one as it arrives."""

import contextlib
import dataclasses
import itertools
import os
import sqlite3
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.serialization import msgpack_restore, msgpack_serialize

from jaxsbi.arrays import Tree

FORMAT = 1
_IDENTITY_INDEX = -1  # the row that holds the format, key, tag and proposal

type Run = dict[str, Any]
"""``theta`` and ``x``, which may be None. After a crash or a timeout, ``termination`` says which."""


@dataclasses.dataclass(frozen=True)
class Store:
    """An open store."""

    database: sqlite3.Connection

    def read_runs(self, start: int = 0, stop: int = 2**63 - 1) -> Iterator[tuple[int, Run]]:
        """Yield the runs whose index is in ``range(start, stop)``, in order."""
        query = "SELECT number, content FROM runs WHERE number >= ? AND number < ? ORDER BY number"
        for index, content in self.database.execute(query, (start, stop)):
            yield index, msgpack_restore(content)

    def find_runs(self, predicate: Callable[[Run], bool], max_count: int) -> dict[int, Run]:
        return dict(itertools.islice((item for item in self.read_runs() if predicate(item[1])), max_count))

    def write_run(self, index: int, run: Run) -> None:
        content = msgpack_serialize(run)
        msgpack_restore(content)  # what cannot be read, such as a dict with integer keys, must fail now
        self.database.execute("INSERT INTO runs VALUES (?, ?)", (index, content))

    def delete_runs(self) -> None:
        self.database.execute("DELETE FROM runs WHERE number >= 0")


@contextlib.contextmanager
def open_store(directory: str | os.PathLike | None, identity: dict[str, Any]) -> Iterator[Store | None]:
    """Lock the store in ``directory``, and require that it has this identity."""
    if directory is None:
        yield None
        return
    Path(directory).mkdir(parents=True, exist_ok=True)
    with contextlib.closing(
        sqlite3.connect(Path(directory) / "runs.sqlite", isolation_level=None, timeout=1)
    ) as database:
        store, identity = Store(database), identity | {"format": FORMAT}
        try:
            # With the lock held throughout, the log needs no shared memory, which network disks lack.
            database.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
                "CREATE TABLE IF NOT EXISTS runs (number INTEGER PRIMARY KEY, content BLOB NOT NULL)"
            )
            header = dict(store.read_runs(_IDENTITY_INDEX, 0))
            database.execute("SELECT count(*) FROM runs")  # a damaged table fails here
        except sqlite3.DatabaseError as error:
            raise ValueError(
                f"store={os.fspath(directory)!r} is in use by another process, or damaged: {error}."
            ) from None
        if header:
            _require_identity(header[_IDENTITY_INDEX], identity, directory)
        else:
            store.write_run(_IDENTITY_INDEX, identity)
        yield store


def _require_identity(stored: dict[str, Any], identity: dict[str, Any], directory: str | os.PathLike) -> None:
    differences = [
        f"{name} ({stored[name]!r}, not {identity[name]!r})"
        for name in ("format", "key", "tag")
        if not np.array_equal(stored[name], identity[name])
    ]
    if differences or not _match_samples(stored["proposal"], identity["proposal"]):
        raise ValueError(
            f"store={os.fspath(directory)!r} was made with another {(differences or ['proposal'])[0]}. "
            "Pass the same key, proposal and tag, or use a new directory."
        )


def _match_samples(stored: Tree, current: Tree) -> bool:
    def is_close(old: np.ndarray, new: np.ndarray) -> bool:
        old = old.astype(float)  # booleans cannot be subtracted
        # Another machine may round the samples differently.
        tolerance = 1e-4 * np.ptp(old, axis=0) + 1e-6 * np.abs(old)
        return old.shape == new.shape and bool(np.all(np.abs(old - new) <= tolerance))

    is_same_structure = jax.tree.structure(stored) == jax.tree.structure(current)  # type: ignore[operator]
    return is_same_structure and jax.tree.all(jax.tree.map(is_close, stored, current))
