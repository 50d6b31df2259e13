"""Whether an observation looks like simulated data: that of the prior, or that of its own posterior."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxsbi.arrays import as_float, dot, map_in_chunks, require_key, soft_clip
from jaxsbi.compiling import jit
from jaxsbi.diagnostics.draws import as_observations
from jaxsbi.diagnostics.uniformity import rank_span, ranks_in
from jaxsbi.training.linear import Sample, principal_axes
from jaxsbi.training.warps import median_and_spread, quantiles

MIN_ROWS = 40
_MOST_ROWS = 4096
_MOST_AXES = 64
_NEIGHBOURS = 3


class Typicality(struct.PyTreeNode):
    """How an observation compares with simulations. Batch axes lead.

    Attributes:
        p_value: The share of the simulations that are stranger. It is not resolved below 2/n.
        ranks: For each value of the flattened x, the share of the simulations below it.
    """

    p_value: jax.Array
    ranks: jax.Array


def typicality(key: jax.Array, simulated: Any, observed: Any) -> Typicality:
    """A conformal test (Vovk et al. 2005) of each observation against rows of simulated x.

    Half of the rows set a whitened space, in which strangeness is the distance to the nearest of them.
    The other half gives its null distribution. With `predict`'s rows, this is a posterior predictive check.
    """
    require_key(key)
    simulated, observed = as_observations(simulated, observed, "simulated", drop_failed=True)
    if len(simulated) < MIN_ROWS:
        raise ValueError(f"simulated needs {MIN_ROWS} or more valid rows; got {len(simulated)}.")
    return _typicality(key, simulated, observed)


@jit
def _typicality(key: jax.Array, simulated: jax.Array, observed: jax.Array) -> Typicality:
    order_key, *keys = jax.random.split(key, 3)
    rows = as_float(simulated)[jax.random.permutation(order_key, len(simulated))[:_MOST_ROWS]]
    (count, dim), half = rows.shape, len(rows) // 2
    median, spread = median_and_spread(quantiles(rows[:half], jnp.asarray(half)))
    flat = as_float(observed).reshape(-1, dim)
    offsets = jnp.concatenate([rows, flat]) - median
    # In a column that never varied, any change beyond rounding is a large one.
    changes = 100.0 * (jnp.abs(offsets) > 1e-4 * jnp.abs(median))
    standard = soft_clip(jnp.where(spread > 0, jnp.clip(offsets / spread, -1e30, 1e30), changes), 4.0)
    standard -= standard[:half].mean(0)
    axes = principal_axes(standard[:half], Sample(jnp.ones(half)), min(dim, _MOST_AXES, half // 4))
    along = dot(standard, axes)
    across = jnp.linalg.norm(standard - dot(along, axes.T), axis=1, keepdims=True)
    points = jnp.concatenate([along, across], 1)
    points /= points[:half].std(0) + 1e-3

    def strangeness(point: jax.Array) -> jax.Array:
        return -jax.lax.top_k(-jnp.sum((points[:half] - point) ** 2, 1), _NEIGHBOURS)[0].mean()

    scores = map_in_chunks(strangeness, points[half:], 64)
    p_values = ranks_in(keys[0], rank_span(-scores[: count - half, None], -scores[count - half :]))
    ranks = ranks_in(
        keys[1], map_in_chunks(lambda one: rank_span(rows, one), flat, max(2**22 // rows.size, 1))
    )
    return Typicality(p_values.reshape(observed.shape[:-1]), ranks.reshape(observed.shape))
