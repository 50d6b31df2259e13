"""What linear algebra can learn before any network trains: summaries of x, and a prediction of θ.

The summaries are principal fitted components (Cook 2007): the directions in which x follows low-order
polynomials of θ most closely, relative to its noise. They uncover signals that are faint beside a much
stronger one, which gradient descent would overfit before it found.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxsbi.arrays import as_float, dot

_RIDGES = np.logspace(-6, 3, 19)
_MOST_CROSSED = 6  # columns whose products are all formed


class Affine(struct.PyTreeNode):
    """``offset + (values − centre) @ slopes``."""

    centre: jax.Array
    slopes: jax.Array
    offset: jax.Array

    def __call__(self, values: jax.Array) -> jax.Array:
        return self.offset + dot(values - self.centre, self.slopes)


def _with_products(values: jax.Array) -> jax.Array:
    """The columns, and the products in pairs of the first few."""
    first, second = np.triu_indices(min(values.shape[-1], _MOST_CROSSED))
    return jnp.concatenate([values, values[..., first] * values[..., second]], axis=-1)


class Sample(struct.PyTreeNode):
    """Weights for the rows that a fit may use."""

    weights: jax.Array

    @property
    def count(self) -> jax.Array:
        return jnp.maximum(self.weights.sum(), 1.0)

    def mean(self, rows: jax.Array) -> jax.Array:
        return dot(self.weights, rows) / self.count

    def covariance(self, left: jax.Array, right: jax.Array) -> jax.Array:
        """Of centred columns."""
        return dot(self.weights * left.T, right) / self.count

    def sphering(self, rows: jax.Array, jitter: jax.Array | float) -> tuple[jax.Array, jax.Array]:
        """The Cholesky factor of centred columns' covariance, and its inverse."""
        covariance, identity = self.covariance(rows, rows), jnp.eye(rows.shape[1])
        factor = jnp.linalg.cholesky(covariance + identity * (jitter + 1e-5 * jnp.diag(covariance)))
        return factor, jax.scipy.linalg.solve_triangular(factor, identity, lower=True)


class Moments(struct.PyTreeNode):
    """Sums for regressing x on polynomials of θ, which can run over more rows than memory holds."""

    gram: jax.Array
    cross: jax.Array

    @classmethod
    def of(cls, x: jax.Array, theta: jax.Array, sample: Sample) -> Moments:
        design = _design(theta)
        return cls(dot(sample.weights * design.T, design), dot(sample.weights * design.T, x))

    @property
    def count(self) -> jax.Array:
        return self.gram[0, 0]

    def predict(self, theta: jax.Array) -> jax.Array:
        gram = self.gram + 1e-5 * jnp.diag(jnp.diag(self.gram) + 1)
        return dot(_design(theta), jnp.linalg.solve(gram, self.cross))


def _design(theta: jax.Array) -> jax.Array:
    return jnp.pad(_with_products(theta), ((0, 0), (1, 0)), constant_values=1.0)


def _respond(
    x: jax.Array, theta: jax.Array, sample: Sample, wider: Moments | None = None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """x's mean, its slopes on whitened polynomials of θ, and what those leave."""
    basis, centre = _with_products(theta), sample.mean(x)
    basis, x = basis - sample.mean(basis), x - centre
    basis = dot(basis, sample.sphering(basis, 1e-4)[1].T)
    response = sample.covariance(basis, x if wider is None else wider.predict(theta) - centre)
    return centre, response, x - dot(basis, response)


class Scatter(struct.PyTreeNode):
    """The log-size of the part of x that no θ explains, standardised.

    It reveals a noise level, as a regression's sum of squared residuals does. A network would have to
    learn a square of every column.
    """

    centre: jax.Array
    sd: jax.Array
    axes: jax.Array
    scaling: Affine

    @classmethod
    def fit(cls, x: jax.Array, theta: jax.Array, sample: Sample) -> Scatter:
        centre, response, noise = _respond(x, theta, sample)
        sd = jnp.sqrt(sample.mean(noise**2) + 1e-9)
        _, strength, axes = jnp.linalg.svd(response / sd, full_matrices=False)
        clear = strength > 3 * jnp.sqrt(jnp.array(response.shape) / sample.count).sum()
        clear &= jnp.arange(len(clear)) < x.shape[1] // 2
        raw = cls(centre, sd, axes * clear[:, None], Affine(jnp.zeros(1), jnp.ones((1, 1)), jnp.zeros(())))
        mean = sample.mean(values := raw(x))
        slope = jax.lax.rsqrt(sample.mean((values - mean) ** 2) + 1e-4)
        return raw.replace(scaling=Affine(mean, slope[None], jnp.zeros(())))

    def __call__(self, x: jax.Array) -> jax.Array:
        standard = (x - self.centre) / self.sd
        left = standard - dot(dot(standard, self.axes.T), self.axes)
        return self.scaling(jnp.log(jnp.mean(left**2, -1, keepdims=True) + 1e-8))


def summarise(x: jax.Array, theta: jax.Array, sample: Sample, wider: Moments | None) -> Affine:
    """Summaries with unit variance, strongest first. Those that chance could explain are zero."""
    centre, response, noise = _respond(x, theta, sample, wider)
    whitening = _noise_whitening(noise, sample)
    _, strength, axes = jnp.linalg.svd(dot(response, whitening), full_matrices=False)
    # Chance alone reaches the first level. Below the second, a summary is stronger on the training rows
    # than on new ones, by enough to shift a posterior.
    ratios = jnp.array(response.shape) / (sample.count if wider is None else wider.count)
    floor = jnp.maximum(jnp.sqrt(ratios).sum(), 20 * ratios[1])
    gates = jnp.clip(2 * (strength / floor - 1), 0.0, 1.0)
    return Affine(centre, dot(whitening, axes.T) * gates / jnp.sqrt(1 + strength**2), jnp.zeros(()))


def _noise_whitening(noise: jax.Array, sample: Sample) -> jax.Array:
    """A matrix that whitens the noise, heeding only correlations that stand out from chance."""
    covariance = sample.covariance(noise, noise)
    sd, ratio = jnp.sqrt(jnp.diag(covariance) + 1e-9), noise.shape[1] / sample.count
    variances, axes = jnp.linalg.eigh(covariance / jnp.outer(sd, sd))
    # Independent noise spreads its eigenvalues over the Marchenko-Pastur range. Those are pooled, and with
    # few rows a column, so are all the smaller ones.
    low, high = jnp.where(ratio < 0.05, 0.8 * (1 - jnp.sqrt(ratio)) ** 2, -1.0), (1 + jnp.sqrt(ratio)) ** 2
    pooled = (low < variances) & (variances < high)
    variances = jnp.where(pooled, jnp.mean(variances, where=pooled), variances)
    return axes / jnp.sqrt(jnp.maximum(variances, 1e-5)) / sd[:, None]


def regress(features: jax.Array, targets: jax.Array, sample: Sample, one_ridge: bool = False) -> Affine:
    """Ridge regression, with each target's ridge, or one for all, set by generalised cross-validation."""
    centre, offset = sample.mean(features), sample.mean(targets)
    features, targets = features - centre, targets - offset
    variances, axes = jnp.linalg.eigh(sample.covariance(features, features))
    variances = jnp.maximum(variances, 0.0)
    projections = dot(axes.T, sample.covariance(features, targets))
    gains = 1 / (variances + as_float(_RIDGES)[:, None])
    explained = dot(gains * (2 - gains * variances), projections**2)
    freedom = (gains * variances).sum(1, keepdims=True) / sample.count
    risk = jnp.maximum(sample.mean(targets**2) - explained, 1e-7) / (1 - freedom) ** 2
    risk = risk.mean(1, keepdims=True) if one_ridge else risk
    # A fit that is close to interpolating would leave residuals smaller than those of new data.
    best = jnp.argmin(jnp.where(freedom < 0.1, risk, 1e9 * freedom), axis=0)
    return Affine(centre, dot(axes, gains[best].T * projections), offset)


def principal_axes(rows: jax.Array, sample: Sample, count: int) -> jax.Array:
    """Centred rows' directions of most variance, by subspace iteration (Halko et al. 2011)."""
    start = jax.random.normal(jax.random.key(0), (rows.shape[1], min(count + 16, rows.shape[1])))
    basis = jax.lax.fori_loop(
        0,
        4,
        lambda _, basis: jnp.linalg.qr(dot(rows.T, sample.weights[:, None] * dot(rows, basis)))[0],
        start,
    )
    projected = dot(rows, basis)
    return dot(basis, jnp.linalg.eigh(sample.covariance(projected, projected))[1][:, ::-1][:, :count])
