"""Supports on which some values have a probability, and not a density."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxsbi.arrays import dot
from jaxsbi.estimators.base import FAR, Box

_MOST_EXACT = 2.0**12  # beyond it, the difference of two warped neighbours is mostly rounding


class Cells(struct.PyTreeNode):
    """Which values stand for an interval of a continuous model.

    A whole number stands for all within a half of it. ``low`` and ``high``, where finite, stand for
    everything from half a unit inside them to infinity, so the probabilities sum to one exactly.
    """

    whole: jax.Array
    low: jax.Array
    high: jax.Array

    @property
    def exist(self) -> jax.Array:
        return jnp.any(self.whole | jnp.isfinite(self.low) | jnp.isfinite(self.high))

    def snap(self, values: jax.Array) -> jax.Array:
        inner = jnp.where(self.whole, jnp.round(values), values)
        return jnp.where(
            values < self.low + 0.5, self.low, jnp.where(values > self.high - 0.5, self.high, inner)
        )

    def hold(self, values: jax.Array) -> jax.Array:
        """Which of the values, already snapped up to rounding, stand for an interval."""
        return self.whole | (values < self.low + 0.25) | (values > self.high - 0.25)


class Lattice(Box):
    """`Cells` as they look once whitened: the values are ``warp.inverse(prediction + factor @ z)``."""

    cells: Cells
    warp: Any
    prediction: jax.Array
    factor: jax.Array

    def row(self, i: jax.Array | int) -> Lattice:
        return super().row(i).replace(prediction=self.prediction[i])  # type: ignore[return-value]

    def _values(self, z: jax.Array) -> jax.Array:
        return self.warp.inverse(self.prediction + dot(z, self.factor.T))

    def cell(self, z: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Which coordinates stand for an interval, and how far it reaches below and above each."""
        values, fixed = jax.lax.stop_gradient((self._values(z), self))
        held, values = fixed.cells.hold(values), fixed.cells.snap(values)
        below, above = (
            jnp.where(
                jnp.abs(values) < _MOST_EXACT,
                side * (fixed.warp(values + side / 2) - fixed.warp(values)),
                jnp.exp(fixed.warp.log_slope(values)) / 2,
            )
            / jnp.diag(fixed.factor)
            for side in (-1, 1)
        )
        below = jnp.where(values <= fixed.cells.low, FAR, below)
        above = jnp.where(values >= fixed.cells.high, FAR, above)
        return held, jnp.where(held, below, 1.0), jnp.where(held, above, 1.0)

    def snap(self, value: jax.Array, offset: jax.Array, pick: Callable) -> jax.Array:
        """``offset`` is what the coordinates before this one add to it."""
        cells, warp, prediction, sd = jax.tree.map(
            pick, (self.cells, self.warp, self.prediction.T, jnp.diag(self.factor))
        )

        def moved() -> jax.Array:
            snapped = cells.snap(warp.inverse(prediction + sd * (value + offset)))
            return jnp.where(cells.hold(snapped), (warp(snapped) - prediction) / sd - offset, value)

        return jax.lax.cond(cells.exist, moved, lambda: value)
