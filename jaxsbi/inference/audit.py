"""Checks that the pairs, the proposal and the prior belong together. All of them can be traced."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxsbi.arrays import as_columns, as_float, dot, find_first_copies, is_traced
from jaxsbi.compiling import jit
from jaxsbi.inference.correction import FLOOR_SHARE, Correction
from jaxsbi.layout import Layout
from jaxsbi.proposals.laws import Law

_DRAWS = 8192
_MOST_COLUMNS = 32
_FALSE_ALARM_RATE = 1e-6
_PLAIN_GAP = 0.05  # between two CDFs; a smaller one does too little harm to refuse
_FEW_VALUES = 24


class Audit(struct.PyTreeNode):
    """What `audit` found."""

    non_finite: jax.Array  # for each column of θ
    discrete: jax.Array
    outside_proposal: jax.Array  # the share of pairs that the proposal cannot have drawn
    mismatch: jax.Array  # the largest Kolmogorov-Smirnov distance, over what chance allows
    uncovered: jax.Array  # the prior's mass where the proposal is zero
    barely_covered: jax.Array  # and where it is below the floor
    can_truncate: jax.Array  # whether some observation's posterior could reach beyond the simulations

    def faults(self, accept_truncation: bool) -> dict[str, jax.Array]:
        return {
            "non_finite": self.non_finite.any(),
            "discrete": self.discrete.any(),
            "mismatch": (self.outside_proposal > 0.001) | (self.mismatch > 1),
            "coverage": ((self.uncovered > 0.01) | (self.barely_covered > 0.5)) & (not accept_truncation),
        }

    def guard_correction(self, correction: Correction, accept_truncation: bool) -> Correction:
        """Make each observation check for truncation, unless that is accepted or known to be needless."""
        is_possible = correction.reweights and (is_traced(self) or bool(self.can_truncate))
        return correction.replace(checks_truncation=is_possible and not accept_truncation)


def _draws(layout: Layout) -> int:
    return min(max(2**23 // layout.size, 128), _DRAWS)


def _spaced(length: int, most: int) -> np.ndarray:
    return np.linspace(0, length - 1, min(length, most)).round().astype(int)


def _is_discrete(theta: jax.Array) -> jax.Array:
    distinct = 1 + (jnp.diff(jnp.sort(theta, axis=0, stable=False), axis=0) != 0).sum(0)
    return distinct <= max(min(_FEW_VALUES, len(theta) // 4), 1)


def _count_distinct(rows: jax.Array) -> jax.Array:
    return jnp.sum(find_first_copies(rows) == jnp.arange(len(rows)))


def _mismatch(pooled: jax.Array, log_density: jax.Array, count: int) -> jax.Array:
    """Compare the first ``count`` rows with the rest: by column, by density, and along diagonals."""
    columns = pooled[:, _spaced(pooled.shape[1], _MOST_COLUMNS)]
    centred = columns - columns[count:].mean(0)
    spread = jnp.abs(centred[count:]).mean(0)
    standard = centred / jnp.where(spread > 0, spread, jnp.inf)
    diagonals = dot(standard, as_float(np.random.RandomState(0).randn(columns.shape[1], 4)))
    # Rounding keeps a flat density flat.
    views = jnp.column_stack([columns, diagonals, jnp.round(log_density, 3)])
    steps = jnp.where(jnp.arange(len(pooled)) < count, 1 / count, -1 / (len(pooled) - count))
    views, steps = jax.lax.sort_key_val(views, jnp.broadcast_to(steps[:, None], views.shape), 0, False)
    gap = jnp.max(jnp.abs(jnp.cumsum(steps, axis=0))[:-1] * (views[:-1] != views[1:]))
    # Repeated runs at one θ are a single sample of the proposal.
    variance = 1 / _count_distinct(pooled[:count]) + 1 / (len(pooled) - count)
    chance = jnp.sqrt(math.log(2 * views.shape[1] / _FALSE_ALARM_RATE) / 2 * variance)
    return gap / jnp.maximum(chance, _PLAIN_GAP)


def audit(
    theta: jax.Array, layout: Layout, prior: Law | None, proposal: Law | None, reweights: bool, wide: bool
) -> tuple[Audit, Correction]:
    """Examine every flat θ, those of failed runs included, and set the correction's floor.

    A wide θ may have constant coordinates, or few values in each, as pictures do.
    """
    zero, key, count = jnp.zeros(()), jax.random.key(0), _draws(layout)
    some = theta[_spaced(len(theta), count)]
    discrete = jnp.zeros((), bool) if wide else _is_discrete(some[_spaced(len(some), 1024)])
    found = Audit(~jnp.isfinite(theta).all(0), discrete, zero, zero, zero, zero, zero > 0)
    if prior is None or proposal is None:
        return found, Correction(None, None, zero, False)
    pooled = jnp.concatenate([some, as_columns(proposal.sample(key, (count,)))])
    log_density = jax.vmap(proposal.log_density)(layout.unflatten(pooled))
    ours = log_density[: len(some)]
    found = found.replace(
        outside_proposal=jnp.mean(ours == -jnp.inf), mismatch=_mismatch(pooled, log_density, len(some))
    )
    if prior is proposal:
        return found, Correction(prior, proposal, zero, False)
    log_floor = jnp.sort(ours)[math.ceil(FLOOR_SHARE * len(ours))]
    draws = prior.sample(key, (count,))
    log_proposal, log_prior = jax.vmap(proposal.log_density)(draws), jax.vmap(prior.log_density)(draws)
    barely = reweights & (log_proposal < jnp.minimum(log_floor, log_prior) - 0.1)
    correction = Correction(prior, proposal, log_floor, reweights)
    (prior_low, prior_high), (low, high) = (
        [as_columns(end, 0) for end in law.bounds()] for law in (prior, proposal)
    )
    is_capped = log_prior - log_proposal > correction.compute_log_cap(log_prior)
    found = found.replace(
        uncovered=jnp.mean(log_proposal == -jnp.inf),
        barely_covered=barely.mean(),
        can_truncate=is_capped.any() | jnp.any((prior_low < low) | (prior_high > high)),
    )
    return found, correction


def raise_on_faults(found: Audit, labels: Callable[[], tuple[str, ...]], accept_truncation: bool) -> None:
    """Turn the findings into an error that names the cause."""
    found = jax.device_get(found)
    faults = found.faults(accept_truncation)
    if faults["non_finite"]:
        raise ValueError(
            f"{labels()[found.non_finite.argmax()]} holds NaN or infinity. Only x may mark a failed run."
        )
    if faults["discrete"]:
        raise ValueError(
            f"{labels()[found.discrete.argmax()]} takes only a few values. Discrete parameters are not "
            "supported, and a fixed one needs a Delta in the prior. If it is continuous, float32 cannot "
            "resolve it: subtract its offset, or enable x64."
        )
    if faults["mismatch"]:
        outside = (
            f" {found.outside_proposal:.1%} of it lies outside the support." if found.outside_proposal else ""
        )
        raise ValueError(
            f"theta plainly did not come from the stated distribution.{outside} Pass the one that it came "
            "from to Simulations(theta, x, proposal), and keep failed runs, with NaN in x."
        )
    advice = "Simulate from a wider proposal, such as jaxsbi.defensive(proposal, prior)"
    missed = max(found.uncovered, found.barely_covered)
    if faults["coverage"]:
        raise ValueError(
            f"The simulations do not cover the prior: the proposal misses {missed:.1%} of it. "
            f"{advice}, or pass accept_truncation=True."
        )
    if found.barely_covered > 0.05 and not accept_truncation:
        warnings.warn(
            f"{missed:.0%} of the prior lies where the proposal puts almost no simulations, and sampling "
            f"will fail for observations that point there. {advice}.",
            stacklevel=3,
        )


def examine_prior(
    prior: Any, proposal: Any, layout: Layout, names: tuple[str, ...] | None, accept_truncation: bool = False
) -> tuple[jax.Array, Correction]:
    """Whether the proposal covers a prior that comes after the fit, and the correction. Eagerly, it must."""
    found, correction = _audit_prior(prior, proposal, layout)
    if not is_traced(found):
        raise_on_faults(found, lambda: layout.named(names), accept_truncation)
    return ~found.faults(accept_truncation)["coverage"], found.guard_correction(correction, accept_truncation)


@functools.partial(jit, static_argnames="layout")
def _audit_prior(prior: Law, proposal: Law, layout: Layout) -> tuple[Audit, Correction]:
    theta = as_columns(proposal.sample(jax.random.key(1), (_draws(layout),)))
    found, correction = audit(theta, layout, prior, proposal, True, True)
    return found.replace(mismatch=jnp.zeros(())), correction
