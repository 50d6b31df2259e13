"""Test cases for `validate`: held-out pairs thinned to the prior, with the posterior's draws at each."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsbi.arrays import Tree, as_columns, as_float, host_generator
from jaxsbi.compiling import jit
from jaxsbi.inference import Posterior, inputs
from jaxsbi.inference.audit import examine_prior
from jaxsbi.layout import Layout
from jaxsbi.proposals.laws import Law
from jaxsbi.simulation import Simulations
from jaxsbi.training.preconditioner import apply_preconditioner, fit_columns, invert_preconditioner

MIN_CASES = 50
MOST_VIEWS = 64
_MOST_CLIPPED = 0.005  # of the weight
_CHUNK_VALUES = 2**22

type Sampler = Callable[[jax.Array, Tree, int], Tree]


@dataclasses.dataclass(frozen=True)
class Views:
    """What is tested of θ: all of it, or if it is large, some coordinates and some sums of neighbours."""

    names: tuple[str, ...]
    origin: np.ndarray
    scale: np.ndarray
    columns: np.ndarray
    starts: np.ndarray

    @classmethod
    def of(cls, theta: np.ndarray, names: tuple[str, ...]) -> Views:
        origin, scale = np.median(theta[:64], 0), fit_columns(theta[:64], allow_log=False).scale
        varying = np.flatnonzero(np.ptp(theta, axis=0) > 0)
        if theta.shape[1] <= MOST_VIEWS:
            return cls(tuple(names[i] for i in varying), origin, scale, varying, np.zeros(0, int))
        columns = varying[np.unique(np.linspace(0, len(varying) - 1, MOST_VIEWS // 4).astype(int))]
        edges = np.linspace(0, len(names), MOST_VIEWS // 4 + 1).astype(int)
        sums = (f"the sum from {names[a]} to {names[b - 1]}" for a, b in itertools.pairwise(edges))
        return cls((*(names[i] for i in columns), *sums), origin, scale, columns, edges[:-1])

    def __call__(self, theta: Any) -> np.ndarray:
        theta = (np.asarray(theta) - self.origin) / self.scale
        sums = [np.add.reduceat(theta, self.starts, -1)] if len(self.starts) else []
        return np.concatenate([theta[..., self.columns], *sums], -1)


@dataclasses.dataclass(frozen=True)
class Cases:
    """Host arrays with one row a case."""

    views: Views
    truth: np.ndarray
    x: Tree
    draws: np.ndarray
    log_densities: np.ndarray | None  # of the draws, and last of the truth


def thinned(
    key: jax.Array, data: Simulations, prior: Any, layout: Layout, names: tuple[str, ...]
) -> tuple[np.ndarray, Law | None]:
    """The rows that remain as independent draws of the prior, and that prior.

    This is rejection, since resampling with replacement would repeat cases and raise false alarms.
    """
    # Shuffled, since only the first are used, and the pairs may be sorted or joined from several proposals.
    rows = host_generator(key).permutation(np.flatnonzero(~np.asarray(data.failed)))
    if prior is None:
        return rows, None
    prior, proposal = inputs.resolve_laws(prior, data.proposal, layout, names)
    if prior is proposal:
        return rows, prior
    examine_prior(prior, proposal, layout, None)
    log_weights, chance = (
        np.asarray(a)[rows] for a in _weigh(key, prior, proposal, layout.flatten(data.theta), layout)
    )
    if not (log_weights > -np.inf).any():
        return rows[:0], prior
    weights = np.exp(log_weights - log_weights.max())
    falling = np.sort(weights)[::-1]
    clipped = np.cumsum(falling) - falling * np.arange(1, len(falling) + 1)
    return rows[chance * falling[clipped <= _MOST_CLIPPED * weights.sum()][-1] < weights], prior


@functools.partial(jit, static_argnames="layout")
def _weigh(
    key: jax.Array, prior: Law, proposal: Law, theta: jax.Array, layout: Layout
) -> tuple[jax.Array, jax.Array]:
    log_prior, log_proposal = (
        jax.vmap(law.log_density)(layout.unflatten(as_float(theta))) for law in (prior, proposal)
    )
    return jnp.where(log_proposal > -jnp.inf, log_prior - log_proposal, -jnp.inf), jax.random.uniform(
        key, log_prior.shape
    )


@functools.partial(jit, static_argnames=("n", "with_density"))
def _draw(
    posterior: Posterior, key: jax.Array, x: jax.Array, truth: jax.Array, n: int, with_density: bool
) -> tuple:
    conditional = posterior.conditional
    at = conditional.read_each(x)
    draws = conditional.sample_each(key, at, n)
    if not with_density:
        return draws, None
    return draws, conditional.log_unnormalised_each(
        jnp.concatenate([draws.swapaxes(0, 1), truth[None]]), at
    ).T


def gather(
    key: jax.Array, posterior: Posterior | Sampler, views: Views, theta: np.ndarray, x: Tree, n: int
) -> Cases:
    """Draw in chunks of one size, so that memory is bounded and any number of cases shares a program."""
    size, found = int(np.clip(_CHUNK_VALUES // (n * theta.shape[1]), 1, 64)), []
    for first in range(0, len(theta), size):
        rows, chunk_key = np.minimum(first + np.arange(size), len(theta) - 1), jax.random.fold_in(key, first)
        some = jax.tree.map(lambda leaf, rows=rows: leaf[rows], x)
        if isinstance(posterior, Posterior):
            truth = apply_preconditioner(posterior.theta_preconditioner, theta[rows])
            draws, densities = _draw(
                posterior, chunk_key, posterior.observe(some), truth, n, posterior.has_quick_density
            )
            draws = invert_preconditioner(posterior.theta_preconditioner, draws)
        else:
            draws, densities = as_columns(posterior(chunk_key, some, n), 2), None
            if draws.shape != (size, n, theta.shape[1]):
                raise ValueError(
                    f"For {size} observations, the sampler must give {(size, n, theta.shape[1])}; "
                    f"got {draws.shape}."
                )
        found.append((views(draws), densities))
    draws, densities = jax.tree.map(lambda *chunks: np.concatenate(chunks)[: len(theta)], *found)
    return Cases(views, views(theta), x, draws, densities)
