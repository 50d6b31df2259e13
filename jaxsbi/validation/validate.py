"""One call that runs every check on held-out simulations."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsbi.arrays import as_columns, as_count, is_traced, require_key
from jaxsbi.compiling import jit
from jaxsbi.diagnostics import typicality
from jaxsbi.diagnostics.calibration import cross_predict, each_case, pooled_scale, sbc_ranks, tarp_ranks
from jaxsbi.diagnostics.draws import as_observations, as_rows
from jaxsbi.diagnostics.local import local_test
from jaxsbi.diagnostics.uniformity import uniformity
from jaxsbi.inference import Posterior, inputs
from jaxsbi.layout import Layout
from jaxsbi.proposals.laws import Law
from jaxsbi.simulation import Simulations
from jaxsbi.simulation.run import Simulator
from jaxsbi.validation import report
from jaxsbi.validation.cases import MIN_CASES, Cases, Sampler, Views, gather, thinned
from jaxsbi.validation.predictive import predict
from jaxsbi.validation.report import Finding, Report

_EDGE_REACH = 3.0  # in mean absolute deviations of the posterior
_MIN_EDGE_CASES = 20
_PREDICTIONS = 1000


def validate(
    key: jax.Array,
    posterior: Posterior | Sampler,
    held_out: Simulations,
    *,
    observed: Any = None,
    simulator: Simulator | None = None,
    prior: Any = None,
    n: int = 100,
    most_cases: int = 2000,
    alpha: float = 0.05,
) -> Report:
    """Check a posterior, and say what passed, what failed and what to try.

    Args:
        key: Random key.
        posterior: A fitted one, or any ``sample(key, x, n)`` that takes a batch of observations.
        held_out: Simulations that the fit never saw, from the prior or from any proposal that covers it.
        observed: The real observation, for the checks that concern it.
        simulator: For a posterior predictive check at the observation.
        prior: By default the posterior's own, or for a plain sampler, that of the simulations.
        n: Draws for each case.
        most_cases: No more are tested.
        alpha: The chance that an exact posterior fails any check.
    """
    require_key(key)
    inputs.require_simulations(held_out)
    n, keys, is_fitted = as_count(n, "n"), jax.random.split(key, 4), isinstance(posterior, Posterior)
    if not is_fitted and not callable(posterior):
        raise TypeError(
            f"posterior must come from fit, or be a function of (key, x, n); got {type(posterior).__name__}."
        )
    if is_traced((key, held_out)):
        raise TypeError(
            "validate writes words, so it cannot be traced. The functions in jaxsbi.diagnostics can."
        )
    if n < 3 or not 0 < alpha < 1 or (simulator is not None and (observed is None or not is_fitted)):
        raise ValueError(
            "n must be 3 or more, and alpha between 0 and 1. "
            "A simulator needs a fitted posterior and an observation."
        )
    layout, x_layout = inputs.layouts(held_out)
    names, data = layout.named(None), held_out
    observed = observed if is_fitted or observed is None else x_layout.arrays(observed)
    if isinstance(posterior, Posterior):
        inputs.require_sound(posterior.conditional.sound)
        layout, x_layout, names = posterior.theta_layout, posterior.x_layout, posterior.names
        prior, data = posterior.prior if prior is None else prior, _as_read(posterior, held_out)
        observed = None if observed is None else x_layout.unflatten(posterior.entries.flatten(observed))
    elif prior is None and data.proposal is not None:
        inputs.resolve_laws(None, data.proposal, layout)  # a tailed proposal must not pass for the prior
        prior = data.proposal
    rows, prior = thinned(keys[0], data, prior, layout, names)
    if len(rows := rows[: as_count(most_cases, "most_cases")]) < MIN_CASES:
        raise ValueError(
            f"Only {len(rows)} of {len(data)} pairs count as valid draws of the prior, "
            f"but {MIN_CASES} are needed."
        )
    theta, x = jax.tree.map(lambda leaf: np.asarray(leaf)[rows], (layout.flatten(data.theta), data.x))
    if not np.isfinite(theta).all():
        raise ValueError("The held-out theta holds NaN or infinity.")
    findings = (
        {}
        if observed is None
        else {"typical": _typical(keys[1], "The observation among the simulations", x, observed, x_layout)}
    )
    cases = gather(keys[2], posterior, Views.of(theta, names), theta, x, n)
    findings = _calibration(keys[3], cases, prior) | findings
    if observed is not None:
        findings |= _at_observation(keys[1], posterior, cases, observed, simulator, x_layout)
    tests = [name for name, finding in findings.items() if not np.isnan(finding.p_value)]
    threshold = 1 - (1 - alpha) ** (1 / max(len(tests), 1))
    for name in tests:
        findings[name] = dataclasses.replace(findings[name], passed=findings[name].p_value >= threshold)
    return Report(findings, cases.views.names, len(held_out), len(rows), threshold)


def _as_read(posterior: Posterior, data: Simulations) -> Simulations:
    """With columns in the order of training, and padding cleared, so that it does not pass for a failure."""
    data = data.matched_to(posterior.theta_layout.columns, posterior.x_layout.columns)
    theta, x = posterior.theta_layout.flatten(data.theta), posterior.entries.flatten(data.x)
    return Simulations(
        posterior.theta_layout.unflatten(theta), posterior.x_layout.unflatten(x), data.proposal
    )


def _padded(cases: Cases) -> tuple[np.ndarray, np.ndarray]:
    """Indices of the cases that have draws, repeated to a round number so that programs are reused."""
    rows = np.flatnonzero(np.isfinite(cases.draws).all((1, 2)))
    size = -(-len(rows) // 256) * 256
    return np.resize(rows, size), np.arange(size) < len(rows)


def _calibration(key: jax.Array, cases: Cases, prior: Law | None) -> dict[str, Finding]:
    (rows, used), keys = _padded(cases), jax.random.split(key, 3)
    findings = {"sampling": report.of_sampling(len(cases.truth) - used.sum(), len(cases.truth))}
    if used.sum() < MIN_CASES // 2:
        return findings
    draws, truth = cases.draws[rows], cases.truth[rows]
    ranks = np.asarray(sbc_ranks(keys[0], draws, truth))[used]
    references = cross_predict(as_rows(cases.x, "x")[rows], truth, used)
    findings["sbc"] = report.of_sbc(uniformity(ranks), cases.views.names)
    findings["tarp"] = report.of_tarp(
        uniformity(np.asarray(tarp_ranks(keys[1], draws, truth, references))[used])
    )
    findings["coverage"] = report.skipped(
        "Where the density is highest", "This posterior has no quick density."
    )
    if cases.log_densities is not None:
        depths = -cases.log_densities[rows]
        findings["coverage"] = report.of_coverage(
            uniformity(np.asarray(sbc_ranks(keys[2], depths[:, :-1], depths[:, -1]))[used])
        )
    return findings | {
        "edges": _edges(cases.views, prior, ranks, *(np.asarray(a)[used] for a in _scales(draws, truth)))
    }


@jit
def _scales(draws: jax.Array, truth: jax.Array) -> tuple[jax.Array, jax.Array]:
    return each_case(pooled_scale, draws, truth)


def _edges(
    views: Views, prior: Law | None, ranks: np.ndarray, centres: np.ndarray, spreads: np.ndarray
) -> Finding:
    """Cases are chosen by where the posterior lies. Choosing by the truth would fail an exact one."""
    title, count = "Near the prior's edges", len(views.columns)
    if prior is None:
        return report.skipped(title, "No prior was stated.")
    low, high = (views(as_columns(ends, 0))[:count] for ends in prior.bounds())
    centres, spreads, ranks = centres[:, :count], spreads[:, :count], ranks[:, :count]
    gaps = np.concatenate([centres - low, high - centres], 1) / np.tile(
        np.where(np.isinf(spreads), 1e-30, spreads), 2
    )
    outward = np.concatenate([1 - ranks, ranks], 1)[np.arange(len(ranks)), gaps.argmin(1)]
    if (near := gaps.min(1) < _EDGE_REACH).sum() < _MIN_EDGE_CASES:
        return report.skipped(title, f"Only {near.sum()} of the posteriors come near one.")
    return report.of_edges(title, uniformity(outward[near]))


def _typical(key: jax.Array, title: str, simulated: Any, observed: Any, layout: Layout) -> Finding:
    result = jax.device_get(typicality(key, simulated, observed))
    if result.p_value.ndim:
        raise ValueError("observed must be one observation, not a batch.")
    return report.of_typicality(title, result, layout.labels())


def _at_observation(
    key: jax.Array, posterior: Any, cases: Cases, observed: Any, simulator: Simulator | None, layout: Layout
) -> dict[str, Finding]:
    (rows, used), keys, n = _padded(cases), jax.random.split(key, 4), cases.draws.shape[1]
    x, flat = as_observations(cases.x, observed, "x")
    one = layout.unflatten(layout.flatten(observed)[None])
    here = gather(keys[0], posterior, cases.views, cases.views.origin[None], one, n).draws[0]
    if not np.isfinite(here).all() or used.sum() < MIN_CASES // 2:
        return {
            "local": Finding(
                "At the observation", False, np.nan, "Sampling failed.", "Simulate nearer to it."
            )
        }
    local = local_test(keys[1], cases.draws[rows], cases.truth[rows], x[rows], flat, here, jnp.asarray(used))
    findings = {"local": report.of_local(jax.device_get(local))}
    if simulator is not None:
        predicted = predict(keys[2], posterior, simulator, observed, _PREDICTIONS)
        predicted = layout.unflatten(posterior.entries.flatten(predicted))
        findings["predictive"] = _typical(
            keys[3], "The observation among its own predictions", predicted, observed, layout
        )
    return findings
