"""A simulator with discrete output and failures, and its exact likelihood."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy import stats

PRIOR = dist.Uniform(-1.0, 1.0)


GRID = np.linspace(-1, 1, 2001)


def simulate_trial(key, theta):
    """A count and a clipped reading, both even in θ. A run fails more often as θ grows."""
    keys = jax.random.split(key, 3)
    reading = jnp.maximum(jnp.abs(theta) - 0.3 + 0.3 * jax.random.normal(keys[0]), 0.0)
    return {
        "count": jax.random.poisson(keys[1], 0.5 + 4 * theta**2),
        "reading": jnp.where(jax.random.uniform(keys[2]) < 0.3 + theta / 5, jnp.nan, reading),
    }


def compute_log_likelihood(x, theta):
    noise = stats.norm(np.abs(theta) - 0.3, 0.3)
    reading = np.where(x["reading"] == 0, noise.logcdf(0), noise.logpdf(x["reading"]))
    return stats.poisson(0.5 + 4 * theta**2).logpmf(x["count"]) + reading + np.log(0.7 - theta / 5)


def sum_probabilities(likelihood, theta):
    readings = np.append(0, np.arange(0.001, 3, 0.002))
    counts, readings = np.meshgrid(np.arange(30), readings)
    values = np.exp(likelihood.log_prob({"count": counts, "reading": readings}, theta))
    return (values * np.where(readings == 0, 1, 0.002)).sum()
