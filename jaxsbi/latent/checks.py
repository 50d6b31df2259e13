"""Choosing a code, and finding where a latent posterior loses accuracy."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxsbi.arrays import (
    as_arrays,
    as_columns,
    as_count,
    as_float,
    dot,
    is_traced,
    map_in_chunks,
    require_key,
)
from jaxsbi.compiling import jit
from jaxsbi.diagnostics.joint import contrast, joint_c2st
from jaxsbi.estimators import AutoregressiveMixture, Ensemble
from jaxsbi.estimators.grids import grid_shape, picture_shape
from jaxsbi.latent.code import Code
from jaxsbi.latent.linear import leading_axes
from jaxsbi.layout import Layout
from jaxsbi.networks.summaries import ConvSummary, MLPSummary
from jaxsbi.simulation import Simulations
from jaxsbi.training.model import Learner, Model
from jaxsbi.training.wide import Units

_MOST_POINTS = 4000
_MOST_PLAIN = 64  # values of an array that is read without a summary network
_MOST_PREDICTED = 16  # principal components of x


def intrinsic_dimension(theta: Any, neighbours: int = 20) -> float:
    """The estimate of Levina and Bickel 2004, pooled as MacKay and Ghahramani advise, from 4,000 rows.

    It falls well short of dimensions above ten, so take it as a floor for a code's size.
    """
    layout, neighbours = Layout.of("theta", as_arrays(theta, "theta")), as_count(neighbours, "neighbours")
    rows = np.asarray(layout.flatten(theta))
    rows = np.unique(rows[:: -(-len(rows) // _MOST_POINTS)], axis=0)
    if not 1 < neighbours < len(rows) or not np.isfinite(rows).all():
        raise ValueError(
            f"theta needs more than {max(neighbours, 2)} distinct, finite rows, and 2 or more neighbours."
        )
    return float(_levina_bickel(rows, neighbours, picture_shape(layout)))


@functools.partial(jit, static_argnames=("neighbours", "grid"))
def _levina_bickel(rows: jax.Array, neighbours: int, grid: Any) -> jax.Array:
    units = Units.fit(as_float(rows), grid)
    rows = (rows - units.mean) / units.sd
    squares = jnp.sum(rows**2, 1)

    def log_ratio(row: jax.Array) -> jax.Array:
        nearest = jax.lax.top_k(2 * dot(rows, row) - squares, neighbours + 1)[1]
        # The product that ranks the rows is too coarse for the distances between close ones.
        logs = jnp.sort(jnp.log(jnp.sum((rows[nearest] - row) ** 2, 1)))[1:] / 2
        return jnp.mean(logs[-1] - logs[:-1])

    return 1 / map_in_chunks(log_ratio, rows, max(2**18 // rows.shape[1], 1)).mean()


class Reconstruction(struct.PyTreeNode):
    """What a deterministic decoder does to θ.

    Attributes:
        error: The squared error, as a share of θ's variance.
        c2st: The `joint_c2st` of θ against its reconstruction. No posterior on this code does better
            without a residual model.
    """

    error: jax.Array
    c2st: jax.Array


def reconstruction_test(key: jax.Array, code: Code, data: Simulations) -> Reconstruction:
    """Preview a code's damage before fitting a posterior on it. Use pairs that it was not fitted to."""
    reconstructed = code.reconstruct(data.theta)
    true, rebuilt = (
        (code.layout.flatten(each) - code.units.mean) / code.units.sd for each in (data.theta, reconstructed)
    )
    error = jnp.mean((true - rebuilt) ** 2) / jnp.mean(true**2)
    return Reconstruction(error, joint_c2st(key, data.theta, reconstructed, data.x))


class ErrorTerms(struct.PyTreeNode):
    """The three terms of the paper's Proposition 1, in nats. Their sum bounds the decoded posterior's KL.

    Attributes:
        posterior: The error of the model of the code given x.
        code: What x says about θ that the code lost, I(θ; x | code).
        decoder: The error of reading the decoder as a Gaussian with one variance.
    """

    posterior: jax.Array
    code: jax.Array
    decoder: jax.Array


def error_terms(key: jax.Array, data: Simulations, codes: Any, decoded: Any, code_draws: Any) -> ErrorTerms:
    """Estimate the terms on held-out pairs. Each estimate tends to fall short, the more so above a few nats.

    Args:
        key: Random key.
        data: The pairs.
        codes: A draw of the encoder at each θ, from ``code.encode(theta, key)``.
        decoded: ``code.decode(codes)``.
        code_draws: A draw of the code's posterior at each x, from ``posterior.sample_codes``.
    """
    require_key(key)
    if is_traced((data.x, codes)):
        raise ValueError("error_terms chooses its sizes from the data, so it cannot run under jit or vmap.")
    keys, layout, codes = jax.random.split(key, 4), Layout.of("theta", data.theta), as_arrays(codes, "codes")
    posterior = contrast(keys[0], codes, code_draws, data.x).divergence
    residuals = as_float(layout.flatten(data.theta) - layout.flatten(decoded))
    noise = jnp.sqrt(jnp.mean(residuals**2)) * jax.random.normal(keys[1], residuals.shape)
    residuals, noise = layout.unflatten(residuals), layout.unflatten(noise)
    decoder = contrast(keys[2], residuals, noise, decoded if picture_shape(layout) else codes).divergence
    x = _leading_components(as_columns(data.x))
    knowing_all = _log_likelihood(keys[3], x, [codes, *jax.tree.leaves(residuals)])
    return ErrorTerms(posterior, knowing_all - _log_likelihood(keys[3], x, [codes]), decoder)


def _leading_components(x: jax.Array) -> jax.Array:
    """x itself if it is short and has a density. Otherwise the term is that of a part of x."""
    x = Units.fit(x, None).standardise(x)
    components = dot(x, leading_axes(x, min(_MOST_PREDICTED, x.shape[1])))
    kept = components[:, np.asarray(components.std(0) > 1e-3)]
    return x if kept.shape == x.shape else kept


def _log_likelihood(key: jax.Array, x: jax.Array, leaves: list[Any]) -> jax.Array:
    """The mean log-density of the last fifth of x, by a model of the rest."""
    count, named = 4 * len(x) // 5, dict(enumerate(leaves))
    summary = {
        i: ConvSummary() if grid_shape(leaf.shape[1:]) else MLPSummary()
        for i, leaf in named.items()
        if leaf[0].size > _MOST_PLAIN
    }
    learner = Learner(Layout.of("x", named), summary)
    model, _ = learner.learn(
        key, Ensemble(AutoregressiveMixture(), 1), x[:count], [a[:count] for a in leaves]
    )
    return _mean_log_prob(model, x[count:], [leaf[count:] for leaf in leaves])


@jit
def _mean_log_prob(model: Model, x: jax.Array, given: list[jax.Array]) -> jax.Array:
    return map_in_chunks(lambda row: model.log_prob(row[0], model.read(row[1])), (x, given), 64).mean()
