"""Whitening a θ that is a picture, or too long for a full covariance."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxsbi.arrays import Shape, dot, is_traced
from jaxsbi.estimators.base import FAR, Box
from jaxsbi.estimators.grids import Grid
from jaxsbi.training.linear import Affine, Sample, principal_axes, regress
from jaxsbi.training.warps import MIN_KNEE

_MARGIN = 0.1  # in sd
_DITHER = 1e-3  # in sd of the residual; it gives a density to data that lies on a surface
_SETTLED = 0.01  # of a mode's sd
_MOST_AXES = 256
_MOST_SLOPES = 2**25


class Units(struct.PyTreeNode):
    """Standardises flat θ, each channel of a picture as a whole.

    An extreme value that many rows share, such as black, is a bound. It moves a margin beyond the
    others, and everything past the bound maps back onto it, so that a smooth model can hit it exactly.
    """

    mean: jax.Array
    sd: jax.Array
    low: jax.Array  # infinite where there is no such bound
    high: jax.Array
    constant: jax.Array  # NaN where the coordinate varies

    @classmethod
    def fit(cls, theta: jax.Array, grid: Shape | None) -> Units:
        cells = _by_channel(theta, grid)
        lows, highs = cells.min(1), cells.max(1)
        low, high = lows.min(0), highs.max(0)
        middle, half = low / 2 + high / 2, jnp.where(high > low, high / 2 - low / 2, 1.0)
        unit = (cells - middle) / half  # squares must not overflow
        sd = jnp.where(high > low, half * unit.std((0, 1)), 1.0)

        def bound(each: jax.Array, end: jax.Array, otherwise: float) -> jax.Array:
            return jnp.where(
                ((each == end).sum(0) >= max(len(theta) / 100, 3)) & (high > low), end, otherwise
            )

        by_channel = (
            middle + half * unit.mean((0, 1)),
            sd,
            bound(lows, low, -jnp.inf),
            bound(highs, high, jnp.inf),
        )
        mean, sd, low, high = (jnp.tile(values, cells.shape[1]) for values in by_channel)
        return cls(mean, sd, low, high, jnp.where((theta == theta[0]).all(0), theta[0], jnp.nan))

    def standardise(self, theta: jax.Array) -> jax.Array:
        beyond = (theta >= self.high).astype(theta.dtype) - (theta <= self.low)
        return (theta - self.mean) / self.sd + _MARGIN * beyond

    def unclipped(self, standard: jax.Array) -> jax.Array:
        return self.mean + self.sd * standard

    def restore(self, standard: jax.Array) -> jax.Array:
        theta = jnp.clip(self.unclipped(standard), self.low, self.high)
        return jnp.where(jnp.isnan(self.constant), theta, self.constant)


def require_resolved(rows: Any, name: str) -> None:
    """Refuse host data whose variation the cast to JAX's precision would lose. It would pass for constant."""
    if isinstance(rows, np.ndarray) and not np.can_cast(rows.dtype, dtype := jnp.result_type(float)):
        some, limits = rows[:256][np.isfinite(rows[:256]).all(1)].astype(float), np.finfo(dtype)
        size, spread = np.abs(some).max(0, initial=0), np.ptp(some, axis=0) if len(some) else 0
        is_rounded = (spread > 1e-12 * size) & (spread < 100 * limits.eps * size)
        if np.any(is_rounded) or 0 < size.max() < 1e3 * limits.tiny or size.max() > limits.max:
            raise ValueError(
                f"{dtype} cannot resolve how {name} varies. Shift and rescale it, or enable x64."
            )


def require_bounded_range(rows: Any, name: str) -> None:
    """Refuse concrete rows whose magnitudes span more decades than a `Warp` resolves."""
    if not is_traced(rows):
        magnitudes = np.abs(np.asarray(rows)[:4096]).astype(float)
        is_unresolved = (magnitudes > 0) & (
            magnitudes < np.percentile(magnitudes, 84, axis=0) * MIN_KNEE / 10
        )
        if (is_unresolved.mean(0) > 0.01).any():
            raise ValueError(f"{name} spans over 35 decades, which is too many. Infer its logarithm.")


def _by_channel(rows: jax.Array, grid: Shape | None) -> jax.Array:
    """``(rows, cells, channels)``. A vector is one cell."""
    return rows.reshape(len(rows), -1, grid[-1] if grid else rows.shape[1])


class WideWhitening(struct.PyTreeNode):
    """`Whitening`'s interface, in memory that grows only as fast as θ's size.

    A picture keeps its layout. A vector is also scaled along its leading principal axes.
    """

    units: Units
    regression: Affine
    sd: jax.Array  # of what the prediction leaves
    axes: jax.Array
    axis_sd: jax.Array
    other_sd: jax.Array  # at right angles to all the axes
    support: Box
    settled: jax.Array | None = None  # the modes of a picture that a guess gets right

    @classmethod
    def fit(
        cls,
        key: jax.Array,
        theta: jax.Array,
        x: jax.Array,
        guess: jax.Array | None,
        sample: Sample,
        held_out: Sample,
        grid: Shape | None,
    ) -> WideWhitening:
        """From θ, warped x and any guess at θ."""
        units, dim = Units.fit(theta, grid), theta.shape[1]
        standard = units.standardise(theta)
        residuals = standard - (0.0 if guess is None else (guess - units.mean) / units.sd)
        x = x[:, : max(_MOST_SLOPES // dim, 1)]
        regression = regress(x, residuals, sample, one_ridge=grid is not None)
        # A prediction that is only chance would add its noise to the quietest modes.
        helps = (
            held_out.mean((residuals - regression(x)) ** 2).sum() < 0.99 * held_out.mean(residuals**2).sum()
        )
        regression = regression.replace(slopes=helps * regression.slopes, offset=helps * regression.offset)
        residuals = residuals - regression(x)
        variance = _by_channel(sample.mean(residuals**2)[None], grid)[0]
        sd = jnp.tile(jnp.sqrt(variance.mean(0) + 1e-8), len(variance))
        residuals = _dithered(key, residuals / sd)
        if grid:
            weights = jnp.sqrt(sample.weights * len(theta) / sample.count)[:, None]
            fields, whole = ((weights * rows).reshape(-1, *grid) for rows in (residuals, standard / sd))
            support, settled = Grid.of(fields, whole), None
            if guess is not None:
                settled = _settled_modes(support, whole)
                filled = _filled(key, residuals, support, settled)
                support = support.replace(log_sd=support.log_sd_of(filled.reshape(whole.shape)))
            return cls(
                units, regression, sd, jnp.zeros((dim, 0)), jnp.ones(0), jnp.ones(()), support, settled
            )
        # Rows that chose the axes would overstate the variance along them.
        first, second = (Sample(sample.weights * (jnp.arange(len(theta)) % 2 == half)) for half in (0, 1))
        axes = principal_axes(residuals, first, max(min(_MOST_AXES, dim - 1, len(theta) // 8), 0))
        along = dot(residuals, axes)
        across = second.mean((residuals - dot(along, axes.T)) ** 2).sum() / (dim - axes.shape[1])
        far = jnp.full(dim, FAR)
        return cls(
            units,
            regression,
            sd,
            axes,
            jnp.sqrt(second.mean(along**2)),
            jnp.sqrt(across),
            Box(-far, far, None),
        )

    def targets(self, key: jax.Array, theta: jax.Array, predictions: jax.Array) -> jax.Array:
        """The z of rows to train on."""
        residuals = _dithered(key, (self.units.standardise(theta) - predictions) / self.sd)
        if isinstance(self.support, Grid) and self.settled is not None:
            residuals = _filled(key, residuals, self.support, self.settled)
        return self._stretched(residuals, -1)

    @property
    def ordinary(self) -> jax.Array:
        return self.units.mean

    def _stretched(self, values: jax.Array, power: int) -> jax.Array:
        gains = self.axis_sd**power - self.other_sd**power
        return values * self.other_sd**power + dot(dot(values, self.axes) * gains, self.axes.T)

    def predict(self, x: jax.Array, guess: jax.Array | None) -> tuple[jax.Array, list[jax.Array]]:
        prediction = self.regression(x[: len(self.regression.centre)])
        return prediction + (0.0 if guess is None else (guess - self.units.mean) / self.units.sd), []

    def whiten(self, theta: jax.Array, prediction: jax.Array) -> tuple[jax.Array, jax.Array]:
        z = self._stretched((self.units.standardise(theta) - prediction) / self.sd, -1)
        log_sds = jnp.log(self.units.sd) + jnp.log(self.sd * self.other_sd)
        return z, -log_sds.sum() - jnp.log(self.axis_sd / self.other_sd).sum()

    def unwhiten(self, z: jax.Array, prediction: jax.Array) -> jax.Array:
        if isinstance(self.support, Grid) and self.settled is not None:
            z = self.support.part(z, ~self.settled)
        return self.units.restore(prediction + self.sd * self._stretched(z, 1))

    def box(self, low: jax.Array, high: jax.Array, prediction: jax.Array) -> Box:
        """Always unbounded: the caller enforces any bounds."""
        return self.support


def _dithered(key: jax.Array, residuals: jax.Array) -> jax.Array:
    return residuals + _DITHER * jax.random.normal(jax.random.split(key)[0], residuals.shape)


def _settled_modes(grid: Grid, whole: jax.Array) -> jax.Array:
    settled = grid.log_sd < grid.log_sd_of(whole) + math.log(_SETTLED)
    return settled.at[0, 0].set(settled[0, 0] | (grid.log_sd[0, 0] < math.log(2 * _DITHER)))


def _filled(key: jax.Array, residuals: jax.Array, grid: Grid, settled: jax.Array) -> jax.Array:
    """Put noise of the residual's local size into the modes that a guess leaves empty. Draws lose it again.

    A scale that varies from place to place leaks into those modes, so empty ones would forbid it.
    """
    return residuals + grid.part(
        residuals * jax.random.rademacher(jax.random.split(key)[1], residuals.shape), settled
    )
