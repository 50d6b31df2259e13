"""Calibration over many test cases: is the truth just one more draw of each posterior?

``draws`` has the shape ``(cases, n, *theta)``, and ``truth`` has ``(cases, *theta)``. The cases must be
draws of the prior. No result depends on the units of θ or x.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsbi.arrays import as_arrays, as_float, is_traced, map_in_chunks, require_key
from jaxsbi.compiling import jit
from jaxsbi.diagnostics.draws import apply_units, as_rows, fit_units, flatten_rows, read_cases, standardise
from jaxsbi.diagnostics.uniformity import Calibration, rank_span, ranks_in, uniformity
from jaxsbi.training.linear import Sample, regress
from jaxsbi.training.preconditioner import invert_preconditioner

_MOST_REGRESSORS = 128


def each_case(function: Callable, draws: jax.Array, *rest: jax.Array) -> Any:
    """``function(draws, ...)`` for every case, in bounded memory."""
    cases = as_float(draws), *map(as_float, rest)
    return map_in_chunks(lambda case: function(*case), cases, max(2**20 // draws[0].size, 1))


def pooled_scale(draws: jax.Array, truth: jax.Array) -> tuple[jax.Array, jax.Array]:
    """One case's centre and spread. They treat the truth as a draw, so they cannot bias its rank."""
    pooled = jnp.concatenate([draws, truth[None]])
    centre = pooled.mean(0)
    spread = jnp.abs(pooled - centre).mean(0)
    return centre, jnp.where(pooled.max(0) > pooled.min(0), spread, jnp.inf)


def sbc(key: jax.Array, draws: Any, truth: Any) -> Calibration:
    """Simulation-based calibration (Talts et al. 2018), with one curve for each scalar parameter.

    A posterior that ignores the data passes it. `tarp` can catch that.
    """
    require_key(key)
    return uniformity(sbc_ranks(key, *read_cases(draws, truth)[:2]))


@jit
def sbc_ranks(key: jax.Array, draws: jax.Array, truth: jax.Array) -> jax.Array:
    return ranks_in(key, each_case(rank_span, draws, truth))


def expected_coverage(key: jax.Array, draws: Any, truth: Any) -> Calibration:
    """How often highest-density regions hold the truth (Hermans et al. 2022).

    It takes **log-densities**, normalised or not: ``(cases, n)`` of the draws, and ``(cases,)`` of the truth.
    """
    require_key(key)
    draws, truth = as_arrays(draws, "draws"), as_arrays(truth, "truth")
    if np.ndim(draws) != 2 or np.shape(truth) != draws.shape[:1]:
        raise ValueError(
            "Expected log-densities of shapes (cases, n) and (cases,); "
            f"got {np.shape(draws)} and {np.shape(truth)}."
        )
    if not is_traced((draws, truth)) and (np.isnan(draws).any() or np.isnan(truth).any()):
        raise ValueError("A log-density is NaN.")
    return uniformity(sbc_ranks(key, -as_float(draws), -as_float(truth)))


def tarp(key: jax.Array, draws: Any, truth: Any, references: Any = None) -> Calibration:
    """Coverage of balls around reference points (Lemos et al. 2023). It needs no density.

    Args:
        references: One point for each case, shaped as ``truth``. Those from `references_from` catch a
            posterior that ignores the data. By default they are draws of other cases, which cannot.
    """
    require_key(key)
    draws, truth, units = read_cases(draws, truth)
    draws, truth = draws.reshape(*draws.shape[:2], -1), truth.reshape(len(truth), -1)
    if references is None:
        references = (jnp if is_traced(draws) else np).roll(draws[:, 0], 1, 0)
    else:
        references = flatten_rows(references, "references")
        if references.shape != truth.shape:
            raise ValueError(
                f"references needs one point a case, as truth has: {truth.shape}; got {references.shape}."
            )
        references = apply_units(references, units)
    return uniformity(tarp_ranks(key, draws, truth, references))


@jit
def tarp_ranks(key: jax.Array, draws: jax.Array, truth: jax.Array, references: jax.Array) -> jax.Array:
    def span(draws: jax.Array, truth: jax.Array, reference: jax.Array) -> tuple[jax.Array, jax.Array]:
        centre, spread = pooled_scale(draws, truth)
        # The squared distance less the centre's, which a far reference would otherwise drown in rounding.
        points, far = (jnp.concatenate([draws, truth[None]]) - centre) / spread, (reference - centre) / spread
        distances = jnp.sum(points * (points - 2 * far), 1)
        return rank_span(distances[:-1], distances[-1])

    return ranks_in(key, each_case(span, draws, truth, references))


def references_from(x: Any, truth: Any) -> Any:
    """A guess at each case's θ from its x, as ``(cases, d)``, for `tarp`.

    It is a ridge regression on the other half of the cases, so it never sees the θ that it guesses.
    """
    x, rows = as_rows(x, "x"), flatten_rows(truth, "truth")
    if len(x) != len(rows):
        raise ValueError(f"x and truth need one row a case, but have {len(x)} and {len(rows)}.")
    if is_traced((x, rows)):
        return cross_predict(x, rows, jnp.ones(len(x), bool))
    units = fit_units(rows)
    rows = np.asarray(apply_units(rows, units))
    predictions = rows[0] + np.asarray(cross_predict(x, rows - rows[0], np.ones(len(x), bool)))
    return invert_preconditioner(units, predictions)


def condensed(x: jax.Array, most: int) -> jax.Array:
    """Standardised columns. If there are too many, neighbours are averaged."""
    x = standardise(as_float(x))
    width = -(-x.shape[1] // most)
    if width == 1:
        return x
    return standardise(jnp.pad(x, ((0, 0), (0, -x.shape[1] % width))).reshape(len(x), -1, width).mean(2))


@jit
def cross_predict(x: jax.Array, truth: jax.Array, used: jax.Array) -> jax.Array:
    x, truth, odd = condensed(x, _MOST_REGRESSORS), as_float(truth), jnp.arange(len(x)) % 2 == 1
    features, centre = jnp.concatenate([x, jnp.abs(x)], 1), truth.mean(0)
    unit = jnp.abs(truth - centre).mean(0)
    targets = (truth - centre) / jnp.where(unit > 0, unit, 1.0)

    def predict(half: jax.Array) -> jax.Array:
        return regress(features, targets, Sample(as_float(half & used)))(features)

    from_even, from_odd = jax.lax.map(predict, jnp.stack([~odd, odd]))
    return centre + unit * jnp.where(odd[:, None], from_even, from_odd)
