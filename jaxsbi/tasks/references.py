"""Reference posteriors for tasks that have a likelihood but no closed form."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxsbi.arrays import as_count, as_float, is_traced, map_in_chunks, require_key
from jaxsbi.compiling import jit
from jaxsbi.inference import nuts
from jaxsbi.proposals import parts

_MIN_DRAWS = 4000
_ACCEPTANCES = (0.9, 0.98, 0.997)


def nuts_reference(prior: Any, log_likelihood: Callable, candidates: int = 1024) -> Callable:
    """``reference(key, x, n)`` by NUTS, which starts at the best of ``candidates`` draws of the prior.

    Chains that have not converged run again with smaller steps, up to twice. After that it raises, or
    gives NaN under a trace.
    """

    @functools.partial(jit, static_argnames="n")
    def draw(key: jax.Array, x: jax.Array, n: int) -> tuple[jax.Array, jax.Array]:
        def log_density(theta: jax.Array) -> jax.Array:
            return parts.log_density(prior, theta) + log_likelihood(theta, x)

        start_key, chain_key, order_key = jax.random.split(key, 3)
        starts = prior.sample(start_key, (candidates,))
        start = starts[jnp.nanargmax(map_in_chunks(log_density, starts, 1024))]
        count = max(2 * n, _MIN_DRAWS)  # so that neighbours in a chain rarely both survive

        def attempt(state: tuple) -> tuple:
            key, acceptance = jax.random.fold_in(chain_key, state[0]), jnp.array(_ACCEPTANCES)[state[0]]
            draws, info = nuts(
                key, log_density, start, support=prior, num_draws=count, target_acceptance=acceptance
            )
            return state[0] + 1, info.converged, draws

        _, converged, draws = jax.lax.while_loop(
            lambda state: (state[0] < len(_ACCEPTANCES)) & ~state[1],
            attempt,
            (0, jnp.array(False), jnp.zeros((count, *start.shape))),
        )
        return jnp.where(converged, jax.random.permutation(order_key, draws)[:n], jnp.nan), converged

    def reference(key: jax.Array, x: Any, n: int) -> jax.Array:
        require_key(key)
        draws, converged = draw(key, as_float(x), as_count(n, "n"))
        if not is_traced(converged) and not converged:
            raise RuntimeError("NUTS did not converge at this observation, so there is no reference for it.")
        return draws

    return reference
