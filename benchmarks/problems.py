"""Each compared problem by its name: the task, five observations, and true draws at them."""

import jax
import numpy as np
import numpyro.distributions as dist

import jaxsbi
from benchmarks.exact_problems import PROBLEMS
from jaxsbi.tasks.task import Task


def task(name: str) -> Task:
    return PROBLEMS[name]() if name in PROBLEMS else getattr(jaxsbi.tasks, name)()


def free_columns(name: str) -> int:
    """The last of a simplex follows from the others. Peers and the judge do without it."""
    found = task(name)
    return len(found.names) - isinstance(found.prior, dist.Dirichlet)


def observations(name: str) -> np.ndarray:
    found = task(name)
    return np.asarray(jaxsbi.simulate(jax.random.key(2027), found.prior, found.simulator, 5).x)


def references(name: str) -> np.ndarray:
    keys = jax.random.split(jax.random.key(1), 5)
    draws = [task(name).reference(key, x, 10_000) for key, x in zip(keys, observations(name), strict=True)]
    return np.stack(draws)[..., : free_columns(name)]
