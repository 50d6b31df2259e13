"""The state of a training run, saved by Orbax."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from jaxsbi.arrays import Tree
from jaxsbi.training.fingerprints import Fingerprint, find_changes

if TYPE_CHECKING:
    from etils import epath


def as_checkpoint_directory(checkpoint: str | os.PathLike) -> epath.Path:
    """Return an absolute path, or a URL unchanged. `pathlib` would turn a URL into a local path."""
    from etils import epath

    try:
        directory = epath.Path(checkpoint)
    except (KeyError, TypeError) as error:
        raise ValueError(
            f"checkpoint must be a directory, or a URL such as gs://bucket/run; got {checkpoint!r}."
        ) from error
    return directory if directory.is_absolute() else directory.resolve()


def _is_key(leaf: jax.Array) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _copy_to_host(leaf: jax.Array) -> np.ndarray | None:
    """Orbax refuses empty arrays, and on several hosts it refuses JAX arrays that are local to one."""
    return np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf) if leaf.size else None


def _copy_to_device(initial: jax.Array, saved: np.ndarray | None) -> jax.Array:
    if saved is None:
        return initial
    array = jax.device_put(saved)
    return jax.random.wrap_key_data(array, impl=jax.random.key_impl(initial)) if _is_key(initial) else array


@contextlib.contextmanager
def open_checkpoint(
    directory: epath.Path, interval: float, fingerprint: Fingerprint, carry: Tree
) -> Iterator[tuple[int, Tree, Callable[[int, Tree, bool], None]]]:
    """Yield the count of finished validations, the state after them, and ``save(count, state, is_last)``."""
    import orbax.checkpoint as ocp

    last_saved = time.monotonic()
    options = ocp.CheckpointManagerOptions(
        max_to_keep=1, cleanup_tmp_directories=True, enable_async_checkpointing=False
    )
    with ocp.CheckpointManager(directory, options=options) as manager:

        def save(count: int, carry: Tree, is_last: bool) -> None:
            nonlocal last_saved
            is_due = np.asarray(time.monotonic() - last_saved >= interval)
            # Hosts save together, so one clock decides.
            if is_last or multihost_utils.broadcast_one_to_all(is_due):
                state = ocp.args.StandardSave(jax.tree.map(_copy_to_host, carry))
                identity = ocp.args.JsonSave({"groups": fingerprint})
                manager.save(count, args=ocp.args.Composite(state=state, fingerprint=identity))
                last_saved = time.monotonic()

        if count := manager.latest_step() or 0:
            if not (directory / str(count) / "fingerprint").exists():
                raise ValueError(
                    f"checkpoint={str(directory.parent)!r} was not written by this release of jaxsbi. "
                    "Pass another directory."
                )
            saved = manager.restore(count, args=ocp.args.Composite(fingerprint=ocp.args.JsonRestore()))
            if changes := find_changes(saved["fingerprint"]["groups"], fingerprint):
                raise ValueError(
                    f"checkpoint={str(directory.parent)!r} belongs to another fit. Changed: "
                    f"{'; '.join(changes)}. Repeat the original call to resume, or pass another directory."
                )
            state = ocp.args.StandardRestore(jax.tree.map(_copy_to_host, carry))
            saved = manager.restore(count, args=ocp.args.Composite(state=state))
            carry = jax.tree.map(_copy_to_device, carry, saved["state"])
        yield count, carry, save
