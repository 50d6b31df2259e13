"""Correcting a posterior at one observation, by importance sampling with a likelihood."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxsbi.arrays import Tree, as_arrays, as_count, as_float, is_traced, map_in_chunks, require_key
from jaxsbi.compiling import jit
from jaxsbi.inference import inputs, weighted
from jaxsbi.inference.conditional import MAX_TRUNCATED_MASS, Conditional
from jaxsbi.inference.likelihood import Likelihood
from jaxsbi.inference.posterior import Posterior
from jaxsbi.inference.smoothing import pareto_smooth
from jaxsbi.programs import Program

MOST_PARETO_K = 0.7
_FEWEST_CANDIDATES = 100


class RefineInfo(struct.PyTreeNode):
    """How refinement went.

    Attributes:
        ok: The Pareto k is below 0.7, and the effective size is at least the number of draws.
        ess: The effective number of candidates.
        pareto_k: The heaviness of the weights' tail. Above 0.7, the posterior missed part of the truth.
        log_evidence: ln p(x), if the likelihood is normalised.
        log_evidence_error: Its standard error.
        candidates, log_weights: The posterior's own draws, and their smoothed, normalised log-weights.
    """

    ok: jax.Array
    ess: jax.Array
    pareto_k: jax.Array
    log_evidence: jax.Array
    log_evidence_error: jax.Array
    candidates: Tree
    log_weights: jax.Array


def refine(
    key: jax.Array,
    posterior: Posterior,
    x: Any,
    n: int,
    *,
    likelihood: Likelihood | Callable[[Tree, Tree], jax.Array],
    candidates: int | None = None,
) -> tuple[Tree, RefineInfo]:
    """n draws in proportion to prior × likelihood, resampled from the posterior's own.

    Args:
        key: Random key.
        posterior: One with a density and a stated prior.
        x: One observation.
        n: Number of draws.
        likelihood: A learnt `Likelihood`, or ``log_likelihood(theta, x)`` for one θ.
        candidates: By default 16 a draw, and at least 8,192.
    """
    require_key(key)
    conditional, n = posterior.conditional, as_count(n, "n")
    count = max(16 * n, 8192) if candidates is None else as_count(candidates, "candidates")
    if count < _FEWEST_CANDIDATES:
        raise ValueError(f"candidates must be at least {_FEWEST_CANDIDATES}; got {count}.")
    if posterior.prior is None:
        raise ValueError("Refinement needs the prior's density. Pass it to fit as prior=...")
    posterior.require_density()
    flat = posterior.observe(x)
    if flat.ndim > 1:
        raise ValueError(
            f"refine takes one observation, but x is a batch of {flat.shape[:-1]}. Use jax.vmap."
        )
    layout = posterior.theta_layout
    given: Any = likelihood
    if isinstance(likelihood, Likelihood):
        if likelihood.theta_layout.describe() != layout.describe():
            raise ValueError(
                f"The likelihood's theta is {likelihood.theta_layout.describe()}, not {layout.describe()}."
            )
        data = likelihood.observe(x)
    elif callable(likelihood):
        data = jax.tree.map(jnp.asarray, as_arrays(x, "x"))
        given = Program.trace(likelihood, layout.unflatten(jnp.zeros(layout.size)), data)
        if (shape := jax.eval_shape(given, layout.unflatten(jnp.zeros(layout.size)), data).shape) != ():
            raise ValueError(f"The log-likelihood must be a scalar; got shape {shape}. Sum its terms.")
    else:
        raise TypeError("likelihood must come from fit_likelihood, or be a function of (theta, x).")
    draws, info = _refine(key, conditional, flat, given, data, n, count)
    if not is_traced(info) and not info.ok:
        inputs.require_sound(conditional.sound)
        if not info.ess > 0:
            raise ValueError("The likelihood is NaN at a candidate, or zero at all of them.")
        if np.isnan(jax.tree.leaves(draws)[0]).any():
            raise RuntimeError(
                "The posterior at x reaches where the proposal does not cover the prior. Simulate from a "
                "wider proposal, or use posterior.with_prior(prior, accept_truncation=True)."
            )
        warnings.warn(
            f"Refinement is unreliable: the Pareto k is {info.pareto_k:.2f}, "
            f"and {info.ess:.0f} effective candidates "
            f"gave {n} draws. Use more candidates, or if k is above {MOST_PARETO_K}, more simulations.",
            stacklevel=2,
        )
    return draws, info


@functools.partial(jit, static_argnames=("n", "count"))
def _refine(
    key: jax.Array, conditional: Conditional, x: jax.Array, likelihood: Any, data: Tree, n: int, count: int
) -> tuple[Tree, RefineInfo]:
    (candidate_key, choice_key), at = jax.random.split(key), conditional.read(x)
    layout, prior = conditional.coordinates.layout, conditional.correction.prior
    assert prior is not None
    theta, log_weights, _ = conditional.candidates(at, candidate_key, count)
    candidates, is_covered = layout.unflatten(theta), jnp.ones((), bool)
    if conditional.correction.checks_truncation:
        # The exact weights undo the correction's cap, but no candidate lies where the proposal is zero.
        is_covered = conditional.estimate_truncation(choice_key, theta, log_weights)[1] <= MAX_TRUNCATED_MASS
    if isinstance(likelihood, Likelihood):
        log_likelihoods = likelihood.log_likelihoods(theta, data)
    else:
        log_likelihoods = as_float(
            map_in_chunks(lambda one: likelihood(one, data), candidates, likelihood.rows_per_chunk())
        )
    log_ratios = (
        jax.vmap(prior.uncut.log_density)(candidates)
        + log_likelihoods
        - conditional.log_unnormalised_each(theta, at)
    )
    log_weights = conditional.or_nan(
        jnp.where(log_weights > -jnp.inf, log_weights + log_ratios, -jnp.inf), at
    )
    smoothed, shape = pareto_smooth(log_weights)
    offset = log_weights.max()  # a large one would swallow the digits that the effective size needs
    tally = weighted.Tally.empty().add(smoothed - offset)
    log_shares = smoothed - offset - tally.log_sum
    draws = jnp.where(
        is_covered & (tally.ess > 0), theta[weighted.resample(choice_key, jnp.exp(log_shares), n)], jnp.nan
    )
    return layout.unflatten(draws), RefineInfo(
        is_covered & (shape < MOST_PARETO_K) & (tally.ess >= n),
        tally.ess,
        shape,
        offset + tally.log_sum - jnp.log(count),
        jnp.sqrt(jnp.maximum(tally.relative_variance, 0.0)),
        candidates,
        log_shares,
    )
