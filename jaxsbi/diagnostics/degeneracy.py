"""Which pairs of parameters trade off against each other, and along what power law."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.scipy.special import digamma

from jaxsbi.arrays import as_arrays, as_float, dot
from jaxsbi.compiling import jit
from jaxsbi.diagnostics.draws import as_draws, standardise
from jaxsbi.layout import Layout

MOST_PARAMETERS = 64
_MOST_DRAWS = 2000  # the neighbour search takes their square
_NEIGHBOURS = 3


class Degeneracies(struct.PyTreeNode):
    """One row for each pair (θᵢ, θⱼ), strongest first. Power laws are NaN unless both are positive.

    Attributes:
        pairs: The indices (i, j).
        information: Their mutual information, in nats.
        phi1: The unit vector n for which φ₁ = n₁·ln θᵢ + n₂·ln θⱼ is best constrained.
        phi2: (−n₂, n₁), which gives the degenerate combination φ₂.
        exponent: The power for which θᵢ·θⱼ^exponent is nearly constant.
        r_squared: One minus the mean squared distance from that curve, in standardised logarithms.
    """

    pairs: jax.Array
    information: jax.Array
    phi1: jax.Array
    phi2: jax.Array
    exponent: jax.Array
    r_squared: jax.Array
    names: tuple[str, ...] = struct.field(pytree_node=False)

    def __str__(self) -> str:
        lines = []
        for (i, j), information, exponent, r_squared in zip(
            *jax.device_get((self.pairs, self.information, self.exponent, self.r_squared)), strict=True
        ):
            first, second = self.names[i], self.names[j]
            law = f", {first}·{second}^{exponent:.3g} ≈ constant (R² {r_squared:.2f})"
            lines.append(f"{first}, {second}: {information:.2f} nats{'' if np.isnan(exponent) else law}")
        return "\n".join(lines)


def degeneracies(draws: Any, names: Sequence[str] | None = None) -> Degeneracies:
    """Rank the pairs of parameters in ``(n, d)`` draws by mutual information, and fit each a power law."""
    tree, draws = as_arrays(draws, "draws"), as_draws(draws, "draws")
    if draws.ndim != 2 or not 2 <= draws.shape[1] <= MOST_PARAMETERS:
        raise ValueError(f"draws must be (n, d), with 2 to {MOST_PARAMETERS} parameters; got {draws.shape}.")
    return _degeneracies(draws, Layout.of("theta", tree).named(names))


@functools.partial(jit, static_argnames="names")
def _degeneracies(draws: jax.Array, names: tuple[str, ...]) -> Degeneracies:
    draws, pairs = as_float(draws), jnp.stack(np.triu_indices(len(names), 1), 1)
    some = standardise(draws[:: -(-len(draws) // _MOST_DRAWS)])
    information = jax.lax.map(lambda pair: _mutual_information(*some.T[pair]), pairs)
    order = jnp.argsort(-information)
    # Dividing first keeps the digits of a narrow posterior.
    logs = jnp.log(jnp.where(draws.min(0) > 0, draws, jnp.nan) / draws.max(0))
    logs = logs - logs.mean(0)
    covariance = dot(logs.T, logs) / len(logs)
    phi1, r_squared = jax.vmap(lambda pair: _narrowest_axis(covariance[pair][:, pair]))(pairs[order])
    phi2 = jnp.stack([-phi1[:, 1], phi1[:, 0]], 1)
    return Degeneracies(
        pairs[order], information[order], phi1, phi2, phi1[:, 1] / phi1[:, 0], r_squared, names
    )


def _mutual_information(u: jax.Array, v: jax.Array) -> jax.Array:
    """The first estimator of Kraskov, Stögbauer and Grassberger 2004."""
    along_u, along_v = jnp.abs(u[:, None] - u), jnp.abs(v[:, None] - v)
    distance = jnp.maximum(along_u, along_v)
    # A chain's repeated draws would pass for structure, so each counts once.
    kept = jnp.argmax(distance == 0, axis=1) == jnp.arange(len(u))
    radius = jnp.zeros((len(u), 1))
    for _ in range(_NEIGHBOURS):
        radius = jnp.where(kept & (distance > radius), distance, jnp.inf).min(1, keepdims=True)
    marginal = sum(digamma(as_float((kept & (along < radius)).sum(1))) for along in (along_u, along_v))
    estimate = digamma(float(_NEIGHBOURS)) + digamma(as_float(kept.sum())) - jnp.mean(marginal, where=kept)
    return jnp.maximum(estimate, 0.0)


def _narrowest_axis(covariance: jax.Array) -> tuple[jax.Array, jax.Array]:
    angle = jnp.arctan2(-2 * covariance[0, 1], covariance[1, 1] - covariance[0, 0]) / 2
    axis = jnp.stack([jnp.cos(angle), jnp.sin(angle)])
    return axis, 1 - dot(axis, dot(covariance, axis)) / dot(axis**2, jnp.diag(covariance))
