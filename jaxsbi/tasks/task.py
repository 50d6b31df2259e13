"""The record that describes a benchmark problem."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from jaxsbi.arrays import as_count, map_in_chunks, require_key
from jaxsbi.simulation import Simulations


@dataclasses.dataclass(frozen=True)
class Task:
    """An inference problem whose θ is a vector.

    Attributes:
        prior: The distribution that the posterior is under.
        simulator: ``simulator(key, theta) -> x`` for one draw.
        names: One name a parameter.
        reference: ``reference(key, x, n)`` gives n draws of the true posterior at one observation.
        log_likelihood: ``log_likelihood(theta, x)``, exact up to a constant in θ.
        box: ``(low, high)``, the region of interest of a task that studies edges.
        proposal: What to simulate from, where that is not the prior.
        summary: The network that suits x, where it is not a plain vector.
    """

    prior: Any
    simulator: Callable[[jax.Array, jax.Array], Any]
    names: tuple[str, ...]
    reference: Callable[[jax.Array, Any, int], jax.Array]
    log_likelihood: Callable[[jax.Array, jax.Array], jax.Array] | None = None
    box: tuple[Any, Any] | None = None
    proposal: Any = None
    summary: Any = None


def numbered(dim: int) -> tuple[str, ...]:
    """Names for parameters that have none of their own."""
    return tuple(f"theta{i + 1}" for i in range(dim))


@dataclasses.dataclass(frozen=True)
class Study:
    """A problem whose θ is large, and whose prior has no density.

    Attributes:
        pairs: ``pairs(key, n)`` gives `Simulations`. With ``test=True``, real data comes from its test set.
        reference: ``reference(key, x, n)`` gives n draws of the true posterior, where that is known.
    """

    pairs: Callable[..., Simulations]
    reference: Callable[[jax.Array, Any, int], jax.Array] | None = None


def simulated_study(
    draw_pair: Callable[[jax.Array], tuple[jax.Array, jax.Array]], reference: Callable
) -> Study:
    """From a function that draws one θ and its x."""
    draw_all = jax.jit(lambda keys: map_in_chunks(draw_pair, keys, 256))

    def pairs(key: jax.Array, n: int, test: bool = False) -> Simulations:
        require_key(key)
        return Simulations(*draw_all(jax.random.split(key, as_count(n, "n"))))

    return Study(pairs, reference)
