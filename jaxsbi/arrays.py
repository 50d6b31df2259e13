"""Turning users' values into arrays, and mapping over many rows in bounded memory."""

import math
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

type Tree = Any
"""An array, or a dict (nested or not) of arrays."""

type Shape = tuple[int, ...]


def is_traced(tree: Tree) -> bool:
    """Whether any value is hidden behind ``jit``, ``vmap`` or ``grad``."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def at_once() -> Any:
    """A context in which work on known values runs now, even under ``jit``, and not in every step of it."""
    return jax.core.eval_context()


def as_arrays(value: Any, name: str) -> Tree:
    """Convert to an array or a dict of arrays. Host data stays on the host, at its own precision.

    Masked entries, ``None`` and pandas' missing values become NaN.
    """
    if isinstance(value, Mapping):
        return {field: as_arrays(entry, f"{name}[{field!r}]") for field, entry in value.items()}
    if isinstance(value, jax.Array):
        if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            raise TypeError(f"{name} is a random key. The key is the first argument.")
        array: Any = value
    elif isinstance(value, np.memmap):
        array = value
    elif isinstance(value, list | tuple) and is_traced(value):
        array = jnp.asarray(value)
    else:
        try:
            array = _convert_on_host(value)
        except (TypeError, ValueError) as error:
            dtypes = (
                value.dtypes.items() if hasattr(value, "columns") and hasattr(value.dtypes, "items") else ()
            )
            text = [column for column, dtype in dtypes if dtype.kind in "OUSMm"]
            cause = f" The columns {text} are not numeric." if text else ""
            raise TypeError(
                f"{name} must be a rectangular array of numbers, or a dict of them.{cause}"
            ) from error
    if array.dtype.kind in "OUSMm":
        raise TypeError(f"{name} must hold numbers, but its dtype is {array.dtype}.")
    return array


def _convert_on_host(value: Any) -> np.ndarray:
    if isinstance(value, list | tuple) and any(map(np.ma.isMaskedArray, value)):
        value = [_convert_on_host(entry) for entry in value]
    array = np.asarray(value)
    if array.dtype == object and value is not None:  # a table with mixed or nullable columns
        pandas = sys.modules.get("pandas")  # without it, there is no pd.NA
        array = (np.where(pandas.isna(array), np.nan, array) if pandas else array).astype(float)
    if np.ma.isMaskedArray(value) and np.ma.is_masked(value):
        return np.where(np.ma.getmaskarray(value), np.nan, array)
    return array


def as_float(value: Any) -> jax.Array:
    """Convert to JAX's default floating type."""
    return jnp.asarray(value, dtype=float)


def as_count(value: Any, name: str) -> int:
    """Convert to a positive integer. ``1e4`` counts as one."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    try:
        count = operator.index(value)
    except TypeError as error:
        raise TypeError(f"{name} must be a whole number, static under jit; got {value!r}.") from error
    if count < 1:
        raise ValueError(f"{name} must be at least 1; got {count}.")
    return count


def require_key(key: Any) -> None:
    """Catch swapped arguments and bare seeds before they fail deep inside a trace."""
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    typed = shape == () and isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    if not typed and not (shape == (2,) and dtype == np.uint32):
        raise TypeError("The first argument must be one random key, such as jax.random.key(0).")


def as_key(key: Any) -> jax.Array:
    """A typed key, from one of either style."""
    return key if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else jax.random.wrap_key_data(key)


def host_generator(key: Any) -> np.random.Generator:
    """For shuffling what stays on the host."""
    return np.random.default_rng(np.asarray(jax.random.key_data(as_key(key))))


def concatenate(arrays: Sequence[Any], axis: int = 0) -> Any:
    """Join arrays, on the host if any is there, so that float64 stays float64."""
    on_host = any(isinstance(array, np.ndarray) for array in arrays) and not is_traced(arrays)
    return np.concatenate(arrays, axis) if on_host else jnp.concatenate(arrays, axis)


def as_columns(tree: Tree, batch_ndim: int = 1) -> jax.Array:
    """Flatten all but the leading axes of each leaf, and put the leaves side by side."""
    return jnp.concatenate(
        [
            as_float(leaf).reshape(*leaf.shape[:batch_ndim], math.prod(leaf.shape[batch_ndim:]))
            for leaf in jax.tree.leaves(tree)
        ],
        axis=-1,
    )


def find_first_copies(rows: jax.Array) -> jax.Array:
    """For each row of floats, the index of the first row with the same 32-bit hash."""
    bits = jax.lax.bitcast_convert_type(rows, jnp.uint32).reshape(len(rows), -1)
    multipliers = np.random.RandomState(0).randint(2**31, size=bits.shape[1]).astype(np.uint32) * 2 + 1
    hashes = jnp.sum((bits ^ (bits >> 15)) * multipliers, 1, jnp.uint32)
    order = jnp.argsort(hashes)
    return order[jnp.searchsorted(hashes[order], hashes)]


def over_copies(function: Callable) -> Callable:
    """``vmap``, but not over one copy: on a CPU, a leading axis of one slows XLA's sums thirtyfold."""

    def mapped(*stacked: Tree) -> Tree:
        if len(jax.tree.leaves(stacked)[0]) > 1:
            return jax.vmap(function)(*stacked)
        return jax.tree.map(lambda leaf: leaf[None], function(*jax.tree.map(lambda leaf: leaf[0], stacked)))

    return mapped


def map_in_chunks(function: Callable[[Tree], Tree], rows: Tree, chunk_size: int) -> Tree:
    """``vmap`` over the first axis, at most ``chunk_size`` rows at a time."""
    return in_chunks(jax.vmap(function), rows, chunk_size)


def in_chunks(mapped: Callable[[Tree], Tree], rows: Tree, chunk_size: int) -> Tree:
    """Apply a function of many rows to at most ``chunk_size`` at a time.

    The last chunk is padded: ``lax.map`` alone would compile the function again for the remainder.
    """
    count = len(jax.tree.leaves(rows)[0])
    if count <= chunk_size:
        return mapped(rows)
    chunks = math.ceil(count / max(chunk_size, 1))
    index = np.minimum(np.arange(chunks * math.ceil(count / chunks)), count - 1).reshape(chunks, -1)
    results = jax.lax.map(lambda chosen: mapped(jax.tree.map(lambda leaf: leaf[chosen], rows)), index)
    return jax.tree.map(lambda leaf: leaf.reshape(index.size, *leaf.shape[2:])[:count], results)


def dot(left: jax.Array, right: jax.Array) -> jax.Array:
    """A matrix product at full precision. By default, accelerators round its operands to 8 to 11 bits."""
    return jnp.matmul(left, right, precision="highest")


def clip(values: Any, low: Any, high: Any) -> jax.Array:
    """``jnp.clip``, but its gradient is whole at the ends, and spends no divisions on ties."""
    return jnp.where(values < low, low, jnp.where(values > high, high, values))


def soft_clip(values: jax.Array, limit: float) -> jax.Array:
    """Leave values within ``±limit`` as they are, and let the rest grow only logarithmically."""
    excess = jnp.maximum(jnp.abs(values) - limit, 0.0)
    return jnp.clip(values, -limit, limit) + jnp.sign(values) * jnp.log1p(excess)
