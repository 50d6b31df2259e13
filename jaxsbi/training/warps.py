"""Monotone maps that make each column look more like a standard normal.

A warp is asinh(rate·(v − anchor)/spread), standardised. It is linear near its anchor and logarithmic
far from it, so one family covers plain scaling, heavy tails, and skew to either side. Warps are
chosen from quantiles, which outliers and units cannot move.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike
from scipy.special import ndtri

from jaxsbi.arrays import as_float

_LEVELS = np.concatenate([[0.0, 0.002], np.linspace(0.01, 0.99, 99), [0.998, 1.0]])
_PERCENTILES = slice(2, -2)
_SCORES = ndtri(_LEVELS[_PERCENTILES]) / ndtri(_LEVELS[_PERCENTILES]).std()
_LINEAR = 1e-4  # a rate at which asinh is straight to within rounding
_RATES = 8
# In correlation with normal scores, for a bent warp to displace the straight one.
_MIN_GAIN, _RELUCTANT_GAIN = 0.01, 0.1
_MAX_SQUARED, _MAX_STRETCHED = 1e18, 1e37  # the first's square, and twice the second, are finite
MIN_KNEE = 1e-30
"""The least distance from the anchor, in spreads, at which a warp can turn logarithmic."""


def quantiles(rows: jax.Array, count: jax.Array) -> jax.Array:
    """The extremes and the quantiles of each column's first ``count`` rows, as ``(levels, columns)``."""
    ordered = jnp.sort(jnp.where(jnp.arange(len(rows))[:, None] < count, rows, jnp.inf), axis=0, stable=False)
    return ordered[jnp.round(as_float(_LEVELS) * (count - 1)).astype(int)]


def median_and_spread(levels: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The median and a robust sd from `quantiles`. The spread is zero only for a constant column."""
    central, wide, whole = (levels[-1 - i] / 2 - levels[i] / 2 for i in (17, 2, 0))
    return levels[len(levels) // 2], jnp.where(central > 0, central, jnp.where(wide > 0, wide, whole))


def _asinh(values: jax.Array) -> jax.Array:
    """For values up to `_MAX_STRETCHED`. XLA's own takes three times as long."""
    sign = jnp.where(values < 0, -1.0, 1.0)
    capped = jnp.minimum(sign * values, _MAX_SQUARED)
    return sign * jnp.log1p(sign * values * (1 + capped / (1 + jnp.sqrt(1 + capped**2))))


class Warp(struct.PyTreeNode):
    """One warp for each column."""

    anchor: jax.Array
    spread: jax.Array
    rate: jax.Array
    mean: jax.Array
    sd: jax.Array

    def _stretch(self, values: jax.Array) -> jax.Array:
        return jnp.clip((values - self.anchor) / self.spread * self.rate, -_MAX_STRETCHED, _MAX_STRETCHED)

    def __call__(self, values: jax.Array) -> jax.Array:
        return (_asinh(self._stretch(values)) - self.mean) / self.sd

    def inverse(self, warped: jax.Array) -> jax.Array:
        return self.anchor + jnp.sinh(warped * self.sd + self.mean) / self.rate * self.spread

    def log_slope(self, values: jax.Array) -> jax.Array:
        return (
            jnp.log(self.rate / self.sd) - jnp.log(self.spread) - jnp.log(jnp.hypot(1, self._stretch(values)))
        )


def choose_warp(
    levels: jax.Array, low: ArrayLike, high: ArrayLike, bend: bool, reluctant: ArrayLike = False
) -> Warp:
    """The warp whose image of `quantiles` is nearest to normal. Finite bounds serve as anchors."""
    median, spread = median_and_spread(levels)
    spread = jnp.where(spread > 0, spread, 1.0)
    ends = jnp.where(jnp.isfinite(low), low, levels[1]), jnp.where(jnp.isfinite(high), high, levels[-2])
    anchors = jnp.repeat(jnp.stack([median, *ends]), _RATES, axis=0)
    offsets = (levels[_PERCENTILES, None] - anchors) / spread
    # The sharpest bend worth trying is at the quantile that lies nearest to the anchor.
    nearest = jnp.clip(jnp.min(jnp.where(offsets == 0, 1.0, jnp.abs(offsets)), axis=0), MIN_KNEE, 1.0)
    rates = 0.5 * (4 / nearest) ** np.tile(np.linspace(0, 1, _RATES), 3)[:, None]
    straight = np.arange(len(anchors))[:, None] == 0
    rates = jnp.where(straight, _LINEAR, rates)
    warped = _asinh(jnp.clip(offsets * rates, -_MAX_STRETCHED, _MAX_STRETCHED))
    mean = warped.mean(0)
    sd = jnp.sqrt(((warped - mean) ** 2).mean(0))
    normality = (as_float(_SCORES)[:, None, None] * (warped - mean)).mean(0) / sd
    handicap = jnp.where(reluctant, _RELUCTANT_GAIN, _MIN_GAIN) if bend else 2.0
    best = jnp.argmax(jnp.where(sd > 0, normality, 0.0) + straight * handicap, axis=0)
    anchor, rate, mean, sd = (values[best, jnp.arange(len(best))] for values in (anchors, rates, mean, sd))
    return Warp(anchor, spread, rate, mean, jnp.where(sd > 0, sd, rate))
