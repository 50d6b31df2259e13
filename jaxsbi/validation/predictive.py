"""Simulating new data from a posterior."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxsbi.arrays import Tree, as_count, map_in_chunks, require_key
from jaxsbi.compiling import jit
from jaxsbi.inference import Posterior
from jaxsbi.programs import Program
from jaxsbi.simulation.run import Simulator, trace_simulator


def predict(
    key: jax.Array, posterior: Posterior, simulator: Simulator, x: Any, n: int, *, one_draw: bool = False
) -> Tree:
    """n simulations at the posterior of each observation, of shape ``(*batch, n, *x)``.

    The observation shaped the posterior, so it looks more typical of them than it should, and a check errs
    towards passing. With ``one_draw``, all n share one θ, which makes its p-value exact (Gosselin 2011).
    """
    require_key(key)
    (draw_key, noise_key), layout, n = jax.random.split(key), posterior.theta_layout, as_count(n, "n")
    program = trace_simulator(simulator, noise_key, layout.unflatten(jnp.zeros(layout.size)))
    theta = layout.flatten(posterior.sample(draw_key, x, 1 if one_draw else n))
    return _simulate_at(noise_key, program, layout, theta, n)


@functools.partial(jit, static_argnames=("layout", "n"))
def _simulate_at(key: jax.Array, simulator: Program, layout: Any, theta: jax.Array, n: int) -> Tree:
    shape = (*theta.shape[:-2], n)
    rows = jnp.broadcast_to(theta, (*shape, layout.size)).reshape(-1, layout.size)
    x = map_in_chunks(
        simulator, (jax.random.split(key, len(rows)), layout.unflatten(rows)), simulator.rows_per_chunk()
    )
    return jax.tree.map(lambda leaf: leaf.reshape(shape + leaf.shape[1:]), x)
