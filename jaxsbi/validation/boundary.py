"""How a posterior fares towards the edges of a box: test points, and a score at each.

Distances are measured from the box's centre in half-widths, so the faces lie at 1.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsbi.arrays import Tree, as_columns, as_count, as_float, is_traced, map_in_chunks, require_key
from jaxsbi.compiling import jit
from jaxsbi.diagnostics import c2st
from jaxsbi.inference import Posterior
from jaxsbi.programs import Program
from jaxsbi.simulation.run import Simulator, trace_simulator

RADII = (0.25, 0.5, 0.75, 1.0)
MOST_GRID_POINTS = 10**6
_NORMS = {"euclidean": 2, "max": jnp.inf}
_POINTS_AT_A_TIME = 8

__all__ = ["evaluate", "grid", "shells", "sweep"]


def _centre_and_half_width(low: Any, high: Any) -> tuple[jax.Array, jax.Array]:
    low, high = jnp.broadcast_arrays(jnp.atleast_1d(as_float(low)), as_float(high))
    if low.ndim != 1 or not (is_traced((low, high)) or np.all(np.isfinite(high - low) & (low < high))):
        raise ValueError(f"low and high must be finite vectors, with low < high; got {low} and {high}.")
    return (low + high) / 2, (high - low) / 2


def grid(low: Any, high: Any, n: int = 10) -> jax.Array:
    """n points along each axis, edges included, as ``(n, ..., n, d)``."""
    centre, half_width = _centre_and_half_width(low, high)
    if (n := as_count(n, "n")) ** len(centre) > MOST_GRID_POINTS:
        raise ValueError(f"A grid of {n}^{len(centre)} points is over {MOST_GRID_POINTS:,}. Use shells.")
    return centre + half_width * np.stack(
        np.meshgrid(*[np.linspace(-1, 1, n)] * len(centre), indexing="ij"), -1
    )


def shells(
    key: jax.Array, low: Any, high: Any, radii: Any = RADII, n: int = 40, *, norm: str = "max"
) -> jax.Array:
    """n points spread uniformly over each shell, as ``(len(radii), n, d)``.

    A ``"max"`` shell is the surface of a box, so radius 1 is the boundary itself. A ``"euclidean"`` one
    is a sphere, which in many dimensions stays far from the faces.
    """
    require_key(key)
    if norm not in _NORMS:
        raise ValueError(f"norm must be 'max' or 'euclidean'; got {norm!r}.")
    (centre, half_width), radii = _centre_and_half_width(low, high), as_float(radii).reshape(-1, 1, 1)
    shape = (len(radii), as_count(n, "n"), len(centre))
    directions = (
        jax.random.uniform(key, shape, minval=-1.0) if norm == "max" else jax.random.normal(key, shape)
    )
    lengths = jnp.linalg.norm(directions, _NORMS[norm], axis=-1, keepdims=True)
    return centre + half_width * radii * directions / lengths


def sweep(low: Any, high: Any, direction: Any, radii: Any = RADII, *, log: bool = False) -> jax.Array:
    """Points on a line through the centre, at these Euclidean radii, as ``(len(radii), d)``.

    ``direction`` is in θ's own units, or in ln θ with ``log``, as `degeneracies` gives it. A negative
    radius lies on the opposite side. A radius that the line never reaches gives NaN.
    """
    (centre, half_width), direction = _centre_and_half_width(low, high), as_float(direction)
    if direction.shape != centre.shape or not (is_traced(direction) or np.any(direction)):
        raise ValueError(f"direction must have {len(centre)} entries, not all zero; got {direction}.")
    radii, slope = as_float(radii).reshape(-1), direction * (centre if log else 1.0) / half_width
    slope = slope / jnp.abs(slope).max()
    if not log:
        return centre + half_width * radii[:, None] * slope / jnp.linalg.norm(slope)
    if not is_traced((centre, direction)) and np.any((centre <= 0) & (direction != 0)):
        raise ValueError(f"A sweep in logarithms needs a positive centre; got {centre}.")
    rates = jnp.where(direction == 0, 0.0, slope * half_width / centre)
    steps = as_float(np.sinh(np.linspace(-4, 4, 4001)))
    reached = jnp.sign(steps) * jnp.linalg.norm(
        jnp.expm1(steps[:, None] * rates) * centre / half_width, axis=1
    )
    return centre * jnp.exp(jnp.interp(radii, reached, steps, jnp.nan, jnp.nan)[:, None] * rates)


def evaluate(
    key: jax.Array,
    posterior: Posterior,
    simulator: Simulator,
    reference: Callable[[jax.Array, Tree, int], Tree],
    points: Any,
    n: int = 2000,
    *,
    metric: Callable[[jax.Array, jax.Array, jax.Array], Tree] = c2st,
) -> Tree:
    """Simulate one observation at each point, and score the posterior there against the reference.

    The same key gives the same observations, so that posteriors can be compared point by point. A score
    is NaN where the simulator, the reference or the posterior failed.

    Args:
        key: Random key.
        posterior: A fitted posterior.
        simulator: ``simulator(key, theta) -> x`` for one draw.
        reference: ``reference(key, x, n)``: n draws of the true posterior, by traceable code.
        points: Values of θ, as ``(*batch, d)`` or in θ's own structure. The scores have shape ``batch``.
        n: Draws on each side of a comparison.
        metric: ``metric(key, reference_draws, draws)`` for two ``(n, d)`` arrays. It may return a dict.
    """
    require_key(key)
    n, layout = as_count(n, "n"), posterior.theta_layout
    is_flat = not isinstance(points, dict) and np.shape(points)[-1:] == (layout.size,)
    points = as_float(points if is_flat else layout.flatten(points))
    simulate = trace_simulator(simulator, key, layout.unflatten(jnp.zeros(layout.size)))
    x, draws = (
        jax.eval_shape(simulate, key, layout.unflatten(jnp.zeros(layout.size))),
        jnp.zeros((n, layout.size)),
    )
    sample = Program.trace(lambda key, x: layout.flatten(reference(key, x, n)), key, x, like=reference)
    scores = _evaluate(key, posterior, simulate, sample, Program.trace(metric, key, draws, draws), points, n)
    if not is_traced(scores) and (failed := np.isnan(jax.tree.leaves(scores)[0]).sum()):
        warnings.warn(
            f"{failed} scores are NaN: the simulator, reference or posterior failed there.", stacklevel=2
        )
    return scores


@functools.partial(jit, static_argnames="n")
def _evaluate(
    key: jax.Array,
    posterior: Posterior,
    simulator: Program,
    reference: Program,
    metric: Program,
    points: jax.Array,
    n: int,
) -> Tree:
    def score(inputs: tuple[jax.Array, jax.Array]) -> Tree:
        keys, theta = inputs
        x = simulator(keys[0], posterior.theta_layout.unflatten(theta))
        return metric(keys[1], reference(keys[2], x), as_columns(posterior.sample(keys[3], x, n)))

    rows = points.reshape(-1, points.shape[-1])
    scores = map_in_chunks(score, (jax.random.split(key, (len(rows), 4)), rows), _POINTS_AT_A_TIME)
    return jax.tree.map(lambda leaf: leaf.reshape(points.shape[:-1] + leaf.shape[1:]), scores)
