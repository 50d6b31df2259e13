"""Tasks with x = θ + Gaussian noise, whose posteriors are known in closed form."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from jaxsbi.arrays import as_count, as_float
from jaxsbi.proposals import TailedUniform, defensive
from jaxsbi.proposals.hypercube import open_uniform
from jaxsbi.tasks.task import Task, numbered


def _additive_noise(prior: Any, noise_variance: float, reference: Any, **extras: Any) -> Task:
    if not noise_variance > 0:
        raise ValueError(f"noise_variance must be positive; got {noise_variance}.")
    return Task(
        prior=prior,
        simulator=lambda key, theta: theta + math.sqrt(noise_variance) * jax.random.normal(key, theta.shape),
        names=numbered(prior.shape()[0]),
        reference=reference,
        log_likelihood=lambda theta, x: -jnp.sum((x - theta) ** 2) / (2 * noise_variance),
        **extras,
    )


def _conjugate_reference(prior_variance: float, noise_variance: float) -> Any:
    shrink = prior_variance / (prior_variance + noise_variance)

    def reference(key: jax.Array, x: Any, n: int) -> jax.Array:
        x = as_float(x)
        return shrink * x + math.sqrt(shrink * noise_variance) * jax.random.normal(key, (n, *x.shape))

    return reference


def truncated_normal(key: jax.Array, mean: jax.Array, sd: Any, limit: float) -> jax.Array:
    """One normal draw about each mean, cut to ``[-limit, limit]``."""
    draws = dist.TruncatedNormal(mean, sd, low=-limit, high=limit).icdf(open_uniform(key, mean.shape))
    return jnp.clip(draws, -limit, limit)


def _unit_box(dim: int) -> tuple[np.ndarray, np.ndarray]:
    high = np.ones(as_count(dim, "dim"), np.float32)
    return -high, high


def gaussian_linear() -> Task:
    """sbibm's version: ten parameters, with prior and noise variances of 0.1."""
    prior = dist.Normal(np.zeros(10, np.float32), math.sqrt(0.1))
    return _additive_noise(prior, 0.1, _conjugate_reference(0.1, 0.1))


def gaussian_linear_normal(dim: int = 2, noise_variance: float = 0.1) -> Task:
    """Gaussian Linear of "Don't Cut Corners": a standard normal prior, studied on [-1, 1]^dim."""
    low, high = _unit_box(dim)
    prior = dist.Normal(np.zeros_like(low), 1.0)
    reference = _conjugate_reference(1.0, noise_variance)
    proposal = defensive(TailedUniform(low, high, fraction=0.4), prior)
    return _additive_noise(prior, noise_variance, reference, box=(low, high), proposal=proposal)


def gaussian_linear_uniform(dim: int = 2, noise_variance: float = 0.1) -> Task:
    """Gaussian Linear Uniform of "Don't Cut Corners": a uniform prior on [-1, 1]^dim."""
    low, high = _unit_box(dim)

    def reference(key: jax.Array, x: Any, n: int) -> jax.Array:
        return truncated_normal(key, jnp.broadcast_to(as_float(x), (n, dim)), math.sqrt(noise_variance), 1.0)

    return _additive_noise(
        dist.Uniform(low, high), noise_variance, reference, box=(low, high), proposal=TailedUniform(low, high)
    )
