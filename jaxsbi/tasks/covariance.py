"""The correlated Gaussian of Kühmichel et al.: 2,080 parameters, of which eight are free."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsbi.arrays import as_float
from jaxsbi.tasks.task import Study, simulated_study

_BLOCKS = _BLOCK_SIZE = 8
_DRAWS = 32
_SD_RANGE = (0.1, 2.0)

_ROW, _COLUMN = np.triu_indices(_BLOCKS * _BLOCK_SIZE)
VARIANCES = np.flatnonzero((_ROW == _COLUMN) & (_ROW % _BLOCK_SIZE == 0))
"""Where each block's variance first appears in θ."""


def _triangle(variances: jax.Array) -> jax.Array:
    return jnp.where(_ROW // _BLOCK_SIZE == _COLUMN // _BLOCK_SIZE, variances[..., _ROW // _BLOCK_SIZE], 0.0)


def correlated_gaussian() -> Study:
    """θ is the upper triangle of a 64×64 covariance with eight constant blocks.

    x is the mean square of each coordinate over 32 draws. The paper gives no prior; ours has each
    block's sd uniform on [0.1, 2].
    """

    def draw_pair(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        sd_key, noise_key = jax.random.split(key)
        variances = jax.random.uniform(sd_key, (_BLOCKS,), float, *_SD_RANGE) ** 2
        squares = variances * jnp.mean(jax.random.normal(noise_key, (_DRAWS, _BLOCKS)) ** 2, 0)
        return _triangle(variances), jnp.repeat(squares, _BLOCK_SIZE)

    def reference(key: jax.Array, x: Any, n: int) -> jax.Array:
        """Each variance is a truncated inverse gamma, drawn by inverting its CDF on a grid of logarithms."""
        edges = as_float(2 * np.log(np.geomspace(*_SD_RANGE, 2049)))
        middles, squares = (edges[1:] + edges[:-1]) / 2, as_float(x)[::_BLOCK_SIZE, None]
        masses = jax.nn.softmax((1 - _DRAWS) / 2 * middles - _DRAWS / 2 * squares * jnp.exp(-middles))
        cdf = jnp.pad(jnp.cumsum(masses, 1), ((0, 0), (1, 0)))
        logs = jax.vmap(jnp.interp, (0, 0, None))(jax.random.uniform(key, (_BLOCKS, n)), cdf, edges)
        return _triangle(jnp.exp(logs).T)

    return simulated_study(draw_pair, reference)
