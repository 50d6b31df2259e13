"""How many simulations the tails cost. These hold for all four shapes, when no limit cuts them.

Widths are fractions of the core's width, as in ``TailedUniform(fraction=...)``.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxsbi.arrays import as_float
from jaxsbi.proposals.tailed import DEFAULT_FRACTION

_ROOT_TWO_PI = math.sqrt(2 * math.pi)


def _minus_log_core_mass(fraction: Any) -> jax.Array:
    return jnp.log1p(_ROOT_TWO_PI * as_float(fraction))


def tail_share(dim: Any, fraction: Any = DEFAULT_FRACTION) -> jax.Array:
    """The share of draws that fall outside the box in ``dim`` dimensions."""
    return -jnp.expm1(-as_float(dim) * _minus_log_core_mass(fraction))


def edge_share(dim: Any, margin: Any, fraction: Any = DEFAULT_FRACTION) -> jax.Array:
    """The share of draws inside the box but within ``margin`` (a fraction of the width) of a face."""
    interior = jnp.maximum(1 - 2 * as_float(margin), 0) ** as_float(dim)
    return (1 - tail_share(dim, fraction)) * (1 - interior)


def crossover_dimension(fraction: Any = DEFAULT_FRACTION) -> jax.Array:
    """The dimension at which half the draws fall outside the box."""
    return math.log(2) / _minus_log_core_mass(fraction)


def widest_fraction(dim: Any, share: Any = 0.5) -> jax.Array:
    """The widest tails that leave at most ``share`` of the draws outside the box."""
    return jnp.expm1(-jnp.log1p(-as_float(share)) / as_float(dim)) / _ROOT_TWO_PI
