"""Points in the open unit cube, ready for a quantile function."""

import jax
import jax.numpy as jnp

from jaxsbi.arrays import Shape


def _inside(u: jax.Array) -> jax.Array:
    # Quantiles of exactly 0 and 1 are infinite, and float32 does round to them.
    margin = jnp.finfo(u.dtype).epsneg
    return jnp.clip(u, margin, 1 - margin)


def open_uniform(key: jax.Array, shape: Shape) -> jax.Array:
    """Independent uniform draws, strictly between 0 and 1."""
    return _inside(jax.random.uniform(key, shape))


def unit_hypercube(key: jax.Array, n: int, dim: int) -> jax.Array:
    """``(n, dim)`` points, with one in each of the n equal strata of every coordinate."""
    order_key, jitter_key = jax.random.split(key)
    strata = jnp.broadcast_to(jnp.arange(n)[:, None], (n, dim))
    strata = jax.random.permutation(order_key, strata, independent=True)
    return _inside((strata + jax.random.uniform(jitter_key, (n, dim))) / n)
