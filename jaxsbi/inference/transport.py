"""Coordinates in which a posterior in a box looks like a standard normal, for NUTS to move in.

The usual logit bends a thin, straight ridge into a curve that no mass matrix can follow. Here each
coordinate is placed about its Gaussian mean given the earlier ones, and only then eased away from its
bounds, so a ridge stays straight. The map changes the speed of sampling, never its target.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.nn import log_sigmoid

from jaxsbi.arrays import as_float, dot, map_in_chunks
from jaxsbi.proposals.hypercube import open_uniform

MOST_CORRELATED = 16  # coordinates; importance sampling cannot fit the covariance of more
_TRIAL_SCALES = 4.0 ** np.arange(-30, 31)
_TEMPERATURES = 0.5 ** np.arange(0, 36, 1.5)
_PARTICLES = 512
_ROUNDS = 20
_FAR = 1e6  # in sd; stands for an infinite bound


def _ease_into(u: jax.Array, low: jax.Array, high: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Map a logistic variable to one cut to an interval, with the log-slope. Far inside, nothing moves."""
    values = jnp.stack([u, low, high])
    (up, low_up, high_up), (down, low_down, high_down) = log_sigmoid(jnp.stack([values, -values]))
    below, above = jnp.logaddexp(jnp.stack([low_up, low_down]) + down, jnp.stack([high_up, high_down]) + up)
    return below - above, high_up + low_down + jnp.log(-jnp.expm1(low - high)) + up + down - below - above


class Transport(struct.PyTreeNode):
    """A bijection from all of ℝᵈ onto the box."""

    low: jax.Array
    high: jax.Array
    mean: jax.Array
    scale: jax.Array
    order: jax.Array
    factor: jax.Array | None  # Cholesky's, of the correlations in that order

    def __call__(self, u: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The point, and the log-determinant up to a constant."""
        low, high = (jnp.clip((end - self.mean) / self.scale, -_FAR, _FAR) for end in (self.low, self.high))

        def place_next(standard: jax.Array, inputs: tuple) -> tuple[jax.Array, jax.Array]:
            i, column, u, low, high = inputs
            step, log_slope = _ease_into(u, (low - standard[i]) / column[i], (high - standard[i]) / column[i])
            return standard + step * column, log_slope

        if self.factor is None:
            standard, log_slopes = _ease_into(u, low, high)
        else:
            columns = self.factor[jnp.argsort(self.order)].T
            inputs = self.order, columns, u, low[self.order], high[self.order]
            standard, log_slopes = jax.lax.scan(place_next, jnp.zeros_like(u), inputs)
        return jnp.clip(self.mean + self.scale * standard, self.low, self.high), log_slopes.sum()


def fit_transport(
    key: jax.Array, log_density: Callable, start: jax.Array, low: jax.Array, high: jax.Array, chunk_size: int
) -> Transport:
    """Fit the map to a density, by rounds of tempered importance sampling."""

    def evaluate(points: Callable, count: int) -> jax.Array:
        values = map_in_chunks(lambda i: log_density(points(i)), jnp.arange(count), chunk_size)
        return jnp.where(jnp.isfinite(values), values, -jnp.inf)

    scale, dim = jnp.minimum(_local_scales(evaluate, start), (high - low) / 4), len(start)
    if dim > MOST_CORRELATED:
        return Transport(low, high, start, scale, jnp.arange(dim), None)

    def refit(old: Transport, key: jax.Array) -> tuple[Transport, None]:
        u = 0.8 * jax.scipy.special.logit(open_uniform(key, (_PARTICLES, dim)))
        points, log_slopes = jax.vmap(old)(u)
        log_proposal = jax.scipy.stats.logistic.logpdf(u / 0.8).sum(1) - log_slopes
        weights = _tempered(evaluate(lambda i: points[i], _PARTICLES) - log_proposal)
        new = _matching_moments(old, points, weights)
        usable = jnp.isfinite(new.factor).all() & (new.scale > 0).all()  # type: ignore[arg-type]
        return jax.tree.map(lambda a, b: jnp.where(usable, a, b), new, old), None

    scale = jnp.where(jnp.isfinite(high - low), (high - low) / 4, 4 * scale)
    first = Transport(low, high, start, scale, jnp.arange(dim), jnp.eye(dim))
    return jax.lax.scan(refit, first, jax.random.split(key, _ROUNDS))[0]


def _local_scales(evaluate: Callable, start: jax.Array) -> jax.Array:
    """For each coordinate, about the step over which the log-density bends by a nat, whatever its units."""
    shape, trials = (len(start), len(_TRIAL_SCALES), 3), as_float(_TRIAL_SCALES)

    def point(index: jax.Array) -> jax.Array:
        coordinate, trial, side = jnp.unravel_index(index, shape)
        return start.at[coordinate].add(trials[trial] * (side - 1))

    below, centre, above = evaluate(point, np.prod(shape)).reshape(-1, 3).T
    gentle = (jnp.abs(below + above - 2 * centre) < 1 + 1e-5 * jnp.abs(centre)).reshape(shape[:2])
    return trials[jnp.where(gentle.all(1), len(trials) // 2, jnp.argmin(gentle, axis=1))] / 2


def _tempered(log_weights: jax.Array) -> jax.Array:
    """The weights, raised to the highest power that leaves a fifth of them effective."""
    options = jax.nn.softmax(as_float(_TEMPERATURES)[:, None] * log_weights, axis=1)
    enough = (options**2).sum(1) < 5 / len(log_weights)
    return options[jnp.argmax(enough.at[-1].set(True))]


def _matching_moments(old: Transport, points: jax.Array, weights: jax.Array) -> Transport:
    standard = (points - old.mean) / old.scale
    shift = dot(weights, standard)
    covariance = dot(weights * (standard - shift).T, standard - shift)
    sd = jnp.sqrt(jnp.diag(covariance))
    mean, scale = old.mean + old.scale * shift, old.scale * sd
    # A late coordinate's narrow conditional makes its bound a hard wall, so the nearest bounds go first.
    order = jnp.argsort(jnp.minimum(mean - old.low, old.high - mean) / scale)
    correlations = (covariance / jnp.outer(sd, sd))[order][:, order] + 1e-6 * jnp.eye(len(sd))
    return old.replace(mean=mean, scale=scale, order=order, factor=jnp.linalg.cholesky(correlations))
