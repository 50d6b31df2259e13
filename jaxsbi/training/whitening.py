"""Whitening up to a few hundred parameters.

θ is warped column by column. A regression on summaries of x then predicts it, and the estimator models
only the whitened residual z. A linear-Gaussian problem is thus solved before training starts.
"""

import jax
import jax.numpy as jnp
from flax import struct

from jaxsbi.arrays import dot, soft_clip
from jaxsbi.estimators.base import FAR, Box
from jaxsbi.estimators.lattice import Cells, Lattice
from jaxsbi.training.features import USUAL
from jaxsbi.training.linear import Affine, Moments, Sample, regress, summarise
from jaxsbi.training.warps import Warp


class Whitening(struct.PyTreeNode):
    """The warps of θ, summaries of x, the prediction from them, and the Cholesky factor of what it leaves."""

    warp: Warp
    summaries: Affine
    regression: Affine
    factor: jax.Array
    inverse_factor: jax.Array
    cells: Cells | None = None

    @classmethod
    def fit(
        cls,
        warp: Warp,
        theta: jax.Array,
        x: jax.Array,
        sample: Sample,
        wider: Moments | None,
        decorrelate: bool,
        variance: float,
    ) -> Whitening:
        """From warped θ and x. z will have about this variance on new rows."""
        summaries = summarise(x, theta, sample, wider)
        regression = regress(summaries(x), theta, sample)
        # New rows fit worse than these, by what the slopes and the covariance took from them.
        slopes = 1 + jnp.any(summaries.slopes != 0, 0).sum()
        optimism = 1 + (2 * slopes + theta.shape[1] * decorrelate) / sample.count
        residuals = (theta - regression(summaries(x))) * jnp.sqrt(optimism / variance)
        jitter = 1e-10 + sample.mean(residuals**2) * theta.shape[1] / sample.count**1.5
        if decorrelate:
            return cls(warp, summaries, regression, *sample.sphering(residuals, jitter))
        sd = jnp.sqrt(sample.mean(residuals**2) + jitter)
        return cls(warp, summaries, regression, jnp.diag(sd), jnp.diag(1 / sd))

    @classmethod
    def standard(cls, warp: Warp, features: int) -> Whitening:
        """With no regression."""
        dim = len(warp.mean)
        summaries = Affine(jnp.zeros(features), jnp.zeros((features, 0)), jnp.zeros(0))
        regression = Affine(jnp.zeros(0), jnp.zeros((0, dim)), jnp.zeros(dim))
        return cls(warp, summaries, regression, jnp.eye(dim), jnp.eye(dim))

    @property
    def ordinary(self) -> jax.Array:
        """A θ in the middle of the data."""
        return self.warp.inverse(jnp.zeros(()))

    def predict(self, x: jax.Array, guess: None) -> tuple[jax.Array, list[jax.Array]]:
        """The prediction of warped θ from warped x, and further features for the estimator."""
        summaries = self.summaries(x)
        prediction = self.regression(summaries)
        return prediction, [soft_clip(summaries, USUAL), prediction]

    def whiten(self, theta: jax.Array, prediction: jax.Array) -> tuple[jax.Array, jax.Array]:
        """z and the log-determinant of ∂z/∂θ, over the coordinates that have a density."""
        z = dot(self.inverse_factor, self.warp(theta) - prediction)
        log_slopes = self.warp.log_slope(theta) - jnp.log(jnp.diag(self.factor))
        return z, jnp.sum(log_slopes, where=None if self.cells is None else ~self.cells.hold(theta))

    def targets(self, key: jax.Array, theta: jax.Array, predictions: jax.Array) -> jax.Array:
        """The z of rows to train on."""
        return jax.vmap(self.whiten)(theta, predictions)[0]

    def unwhiten(self, z: jax.Array, prediction: jax.Array) -> jax.Array:
        return self.warp.inverse(prediction + dot(z, self.factor.T))

    def box(self, low: jax.Array, high: jax.Array, prediction: jax.Array) -> Box:
        """A box of θ, as it looks to the estimator."""
        diagonal, bounded = jnp.diag(self.factor), jnp.isfinite(low) | jnp.isfinite(high)
        ends = [jnp.where(jnp.isfinite(end), self.warp(end), end) for end in (low, high)]
        low, high = (jnp.clip((end - prediction) / diagonal, -FAR, FAR) for end in ends)
        shear = jnp.tril(self.factor / diagonal[:, None], -1)
        if self.cells is None:
            return Box(low, high, shear, bounded=bounded)
        return Lattice(low, high, shear, self.cells, self.warp, prediction, self.factor, bounded=bounded)
