"""Tasks whose data is a set or a series, with exact posteriors."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from jaxsbi.arrays import as_count, as_float
from jaxsbi.networks.summaries import SeriesSummary, SetSummary
from jaxsbi.tasks.task import Task, numbered

_CELLS = 600  # along each side of the grid that an AR(2) posterior is drawn from


def normal_trials(most: int = 100) -> Task:
    """Between one and ``most`` trials of N(θ, I), with θ ~ N(0, I) in two dimensions.

    x is ``{"trials": (most, 2), "mask": (most,)}``. The logarithm of the count is uniform.
    """
    most = as_count(most, "most")

    def simulator(key: jax.Array, theta: jax.Array) -> dict[str, jax.Array]:
        count_key, noise_key = jax.random.split(key)
        count = jnp.floor((most + 1) ** jax.random.uniform(count_key))
        return {"trials": theta + jax.random.normal(noise_key, (most, 2)), "mask": jnp.arange(most) < count}

    def reference(key: jax.Array, x: Any, n: int) -> jax.Array:
        real = jnp.asarray(x["mask"], bool)
        precision, total = 1 + real.sum(), jnp.where(real[:, None], as_float(x["trials"]), 0.0).sum(0)
        return total / precision + jax.random.normal(key, (n, 2)) / jnp.sqrt(precision)

    return Task(
        dist.Normal(np.zeros(2, np.float32), 1.0), simulator, numbered(2), reference, summary=SetSummary()
    )


def autoregression(steps: int = 200) -> Task:
    """An AR(2) process with unit noise, started from zero.

    θ is its two partial autocorrelations, uniform on [-0.9, 0.9], so every process is stable.
    """
    steps, limit = as_count(steps, "steps"), 0.9

    def coefficients(theta: jax.Array) -> jax.Array:
        return jnp.stack([theta[0] * (1 - theta[1]), theta[1]])

    def simulator(key: jax.Array, theta: jax.Array) -> jax.Array:
        def step(last: jax.Array, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
            value = jnp.sum(coefficients(theta) * last) + noise
            return jnp.stack([value, last[0]]), value

        return jax.lax.scan(step, jnp.zeros(2), jax.random.normal(key, (steps,)))[1]

    def log_likelihood(theta: jax.Array, x: jax.Array) -> jax.Array:
        lagged = jnp.stack([jnp.pad(x, (lag, 0))[:steps] for lag in range(3)])
        weights = jnp.append(1.0, -coefficients(theta))
        return -jnp.sum(jnp.outer(weights, weights) * (lagged[:, None] * lagged).sum(-1)) / 2

    def reference(key: jax.Array, x: Any, n: int) -> jax.Array:
        (cell_key, place_key), axis = jax.random.split(key), (np.arange(_CELLS) + 0.5) / _CELLS * 2 - 1
        cells = as_float(limit * np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2))
        chances = jax.nn.softmax(jax.vmap(log_likelihood, (0, None))(cells, as_float(x)))
        within = limit / _CELLS * jax.random.uniform(place_key, (n, 2), minval=-1.0)
        return jax.random.choice(cell_key, cells, (n,), p=chances) + within

    prior = dist.Uniform(np.full(2, -limit, np.float32), limit)
    return Task(prior, simulator, ("lag1", "lag2"), reference, log_likelihood, summary=SeriesSummary())
