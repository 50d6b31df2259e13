"""A float64 change of variables on the host, so that the cast to JAX's precision loses no information.

Ordinary data needs none. It is for a large offset, units or a dynamic range beyond float32's, and columns
that are nearly linear functions of others, whose small differences hold the signal.
"""

import dataclasses
import functools
import hashlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsbi.arrays import as_float, is_traced
from jaxsbi.training.warps import MIN_KNEE

MAX_RATIO = 100.0
"""Of an offset to the variation beside it, or of a column's noise to what other columns leave of it."""
MAX_RESOLVED_RATIO = 4000.0
"""The same, at which float32 keeps three digits of the smaller part."""
_EXPONENT_MARGIN = 1e8  # between a column's spread and the smallest or largest normal float

type Elimination = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Source columns, target columns, and the multiples of the sources to subtract from the targets."""


@dataclasses.dataclass(frozen=True, eq=False)
class Preconditioner:
    """A bijection of flat rows. It is static under ``jit``, so that its arrays stay in float64.

    A column v becomes ``(v - offset) / scale``, or where ``is_log``, ``sign(v)·log(1 + |v| / scale)``.
    The eliminations then apply in order, and preserve volume.
    """

    offset: np.ndarray
    scale: np.ndarray
    is_log: np.ndarray
    eliminations: tuple[Elimination, ...] = ()

    @functools.cached_property
    def _digest(self) -> bytes:
        arrays = (self.offset, self.scale, self.is_log, *(a for each in self.eliminations for a in each))
        return hashlib.sha256(b"".join(np.asarray(array, float).tobytes() for array in arrays)).digest()

    def __hash__(self) -> int:
        return hash(self._digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Preconditioner) and self._digest == other._digest

    @property
    def is_identity(self) -> bool:
        return not (self.offset.any() or (self.scale != 1).any() or self.is_log.any() or self.eliminations)

    def transform(self, values: Any) -> Any:
        """Map rows in the user's units: on the host in float64, or if they are traced, in JAX."""
        xp, values = _select_namespace(values)
        with np.errstate(all="ignore"):
            result = (values - self.offset) / np.where(self.is_log, 1.0, self.scale)
            if self.is_log.any():
                log_ratios = xp.log(xp.abs(xp.where(self.is_log, values, 1.0))) - np.log(self.scale)
                result = xp.where(self.is_log, xp.sign(values) * xp.logaddexp(log_ratios, 0.0), result)
            for elimination in self.eliminations:
                result = _add_sources(result, elimination, -1)
        return result

    def invert(self, values: Any) -> Any:
        """The inverse of `transform`."""
        xp, values = _select_namespace(values)
        for elimination in reversed(self.eliminations):
            values = _add_sources(values, elimination, 1)
        result = self.offset + values * self.scale
        if self.is_log.any():
            magnitudes = xp.exp(xp.where(self.is_log, xp.abs(values) + np.log(self.scale), 0.0)) - self.scale
            result = xp.where(self.is_log, xp.sign(values) * magnitudes, result)
        return result

    def invert_box(self, low: Any, high: Any) -> tuple[Any, Any]:
        """A box that holds the inverse image of this one. The target of an elimination has no bounds."""
        is_target = np.isin(np.arange(len(self.offset)), [i for each in self.eliminations for i in each[1]])
        elementwise = dataclasses.replace(self, eliminations=())
        low, high = elementwise.invert(low), elementwise.invert(high)
        return jnp.where(is_target, -jnp.inf, low), jnp.where(is_target, jnp.inf, high)

    def compute_log_slopes(self, transformed: Any) -> jax.Array:
        """Each column's term in the log-determinant of `transform`, from that method's result."""
        return -jnp.where(self.is_log, jnp.abs(transformed), 0.0) - np.log(self.scale)


def _select_namespace(values: Any) -> tuple[Any, Any]:
    return (jnp, as_float(values)) if is_traced(values) else (np, np.asarray(values, float))


def _add_sources(values: Any, elimination: Elimination, sign: int) -> Any:
    sources, targets, coefficients = elimination
    if is_traced(values):
        change = jnp.matmul(values[..., sources], sign * coefficients, precision="highest")
        return values.at[..., targets].add(change)
    values = values.copy()
    values[..., targets] += values[..., sources] @ (sign * coefficients)
    return values


def apply_preconditioner(preconditioner: Preconditioner | None, values: Any) -> Any:
    """Transform flat rows, and cast them to JAX's floating type. Host data stays on the host."""
    values = values if preconditioner is None else preconditioner.transform(values)
    if not isinstance(values, np.ndarray):
        return as_float(values)
    with np.errstate(over="ignore"):
        return values.astype(jnp.result_type(float), copy=False)


def invert_preconditioner(preconditioner: Preconditioner | None, values: Any) -> Any:
    return values if preconditioner is None else preconditioner.invert(values)


def fit_columns(rows: np.ndarray, max_ratio: float = MAX_RATIO, allow_log: bool = True) -> Preconditioner:
    """Choose each column's offset and scale from finite rows.

    A median is subtracted if it exceeds ``max_ratio`` times the column's spread, and the cast would round it.
    """
    dtype, size = jnp.result_type(float), rows.shape[1]
    if not len(rows):
        return Preconditioner(np.zeros(size), np.ones(size), np.zeros(size, bool))
    is_rounded, limits, rows = not np.can_cast(rows.dtype, dtype), np.finfo(dtype), rows.astype(float)
    low, median, high = np.percentile(rows, [1, 50, 99], axis=0, method="nearest")
    offset = np.where(is_rounded & (high > low) & (np.abs(median) / max_ratio > high - low), median, 0.0)
    spread = np.where(high > low, high - low, np.abs(rows).max(0))
    is_extreme = (spread < float(limits.tiny) * _EXPONENT_MARGIN) | (
        spread > float(limits.max) / _EXPONENT_MARGIN
    )
    scale = np.where(is_rounded & is_extreme & (spread > 0), np.ldexp(1.0, np.frexp(spread)[1]), 1.0)
    is_log = np.zeros(size, bool)
    if allow_log:
        threshold = np.maximum(spread * MIN_KNEE, float(limits.tiny) * scale)
        is_log = np.mean((rows != 0) & (np.abs(rows) < threshold), 0) > 0.01
        scale = np.where(is_log, np.abs(rows).min(0, initial=np.inf, where=rows != 0), scale)
    return Preconditioner(np.where(is_log, 0.0, offset), scale, is_log)
