"""Pareto-smoothed importance weights (Vehtari et al. 2024).

The largest weights are replaced by the quantiles of a generalised Pareto law that is fitted to them, by
the method of Zhang and Stephens 2009. Its shape k says how heavy their tail is.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np


def pareto_smooth(log_weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The smoothed log-weights, on their old scale, and k."""
    size = math.ceil(min(len(log_weights) / 5, 3 * math.sqrt(len(log_weights))))
    largest, places = jax.lax.top_k(log_weights, size + 1)
    weights = jnp.exp(largest - largest[0])[::-1]
    shape, scale = _fit_pareto(weights[1:] - weights[0])
    levels = (np.arange(size) + 0.5) / size
    quantiles = weights[0] + scale * jnp.expm1(-shape * np.log1p(-levels)) / shape
    smoothed = jnp.minimum(jnp.log(quantiles), 0.0)[::-1] + largest[0]
    # No law fits a tail of ties. Equal weights are ideal, and zeros are hopeless.
    fitted = jnp.isfinite(smoothed).all() & (largest[-1] > -jnp.inf)
    shape = jnp.where(fitted, shape, jnp.where(weights[0] > 0.5, 0.0, jnp.inf))
    return log_weights.at[places[:-1]].set(jnp.where(fitted, smoothed, largest[:-1])), shape


def _fit_pareto(excess: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The shape and scale, from values in rising order."""
    count = len(excess)
    trials = 30 + int(math.sqrt(count))
    spread = 1 - np.sqrt(trials / (np.arange(trials) + 0.5))
    ratios = 1 / excess[-1] + spread / (3 * excess[int(count / 4 + 0.5) - 1])
    shapes = jnp.log1p(-ratios[:, None] * excess).mean(1)
    ratio = jnp.sum(ratios * jax.nn.softmax(count * (jnp.log(-ratios / shapes) - shapes - 1)))
    shape = jnp.log1p(-ratio * excess).mean()
    return (count * shape + 5) / (count + 10), -shape / ratio  # a weak prior pulls k towards a half
