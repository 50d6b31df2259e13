"""Posteriors under three priors, from 5,000 simulations of one tailed proposal in three dimensions."""

import argparse
import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import jaxsbi
from benchmarks.records import cells, hardware, remembered, table

NOISE = 0.1
DRAWS = 5000
PRIORS = {
    "Normal(0.5, 0.2)": dist.Normal(np.full(3, 0.5), 0.2),
    "Uniform(0, 1)": dist.Uniform(np.zeros(3), 1.0),
    "Beta(2, 5)": dist.Beta(np.full(3, 2.0), 5.0),
}
OBSERVATIONS = {
    "centre": (0.5, 0.5, 0.5),
    "low face": (0.0, 0.5, 0.5),
    "high face": (0.5, 0.5, 1.0),
    "edge": (0.0, 1.0, 0.5),
    "low corner": (0.0, 0.0, 0.0),
    "high corner": (1.0, 1.0, 1.0),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seeds", type=int, default=3)


def simulator(key: jax.Array, theta: jax.Array) -> jax.Array:
    return theta + NOISE * jax.random.normal(key, theta.shape)


def exact_draws(key: jax.Array, prior: Any, x: jax.Array, n: int) -> jax.Array:
    """The posterior is a product over coordinates, so each is drawn by inverting its CDF on a fine grid."""
    edges = jnp.linspace(-1, 2, 6001)
    grid = (edges[1:, None] + edges[:-1, None]) / 2
    inside = prior.support(grid)
    log_density = prior.log_prob(jnp.where(inside, grid, 0.5)) - ((grid - x) / NOISE) ** 2 / 2
    cdf = jnp.pad(jnp.cumsum(jax.nn.softmax(log_density, axis=0, where=inside), axis=0), ((1, 0), (0, 0)))
    levels = jax.random.uniform(key, (n, len(x)), minval=1e-6, maxval=1 - 1e-5)
    return jax.vmap(jnp.interp, (1, 1, None), 1)(levels, cdf, edges)


@jax.jit
def _score(keys: jax.Array, posterior: jaxsbi.Posterior, x: jax.Array, exact: jax.Array) -> jax.Array:
    """Under jit, an observation that is refused gives NaN and spares the others."""
    return jaxsbi.diagnostics.c2st(keys[0], exact, posterior.sample(keys[1], x, DRAWS))


def measure(prior: Any, seed: int) -> dict[str, Any]:
    keys, x = jax.random.split(jax.random.key(seed), 5), np.array(list(OBSERVATIONS.values()))
    data = jaxsbi.simulate(keys[0], jaxsbi.TailedUniform(np.zeros(3), 1.0), simulator, 5000)
    posterior, _ = jaxsbi.fit(keys[1], data, prior=prior, progress=False)
    exact = jax.vmap(lambda x: exact_draws(keys[2], prior, x, DRAWS))(x)
    return {"c2st": _score(keys[3:], posterior, x, exact), "hardware": hardware()}


def run(options: argparse.Namespace, folder: Path) -> str:
    rows = []
    for name, prior in PRIORS.items():
        runs = [
            remembered(
                folder / f"{type(prior).__name__}-{seed}.json", functools.partial(measure, prior, seed)
            )
            for seed in range(options.seeds)
        ]
        rows.append([name, *cells([run["c2st"] for run in runs])])
    note = (
        f"x = θ + {NOISE}·noise, simulated from TailedUniform(0, 1). C2ST against the exact posterior, with "
        f"x at these places of the unit cube; nan where sampling refused. Seeds: {options.seeds}. "
        f"Hardware: {runs[0]['hardware']}."
    )
    return f"{note}\n\n{table(['prior', *OBSERVATIONS], rows)}"
