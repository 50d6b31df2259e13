"""Fitting a posterior to simulations."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsbi.arrays import as_float, is_traced, require_key
from jaxsbi.compiling import jit
from jaxsbi.estimators import Ensemble, Estimator
from jaxsbi.estimators.ensemble import DEFAULT_ESTIMATOR, as_ensemble
from jaxsbi.estimators.grids import picture_shape
from jaxsbi.inference import inputs
from jaxsbi.inference.audit import Audit, audit, raise_on_faults
from jaxsbi.inference.conditional import Conditional
from jaxsbi.inference.coordinates import Coordinates
from jaxsbi.inference.correction import Correction
from jaxsbi.inference.distil import EFFORTS, can_distil, distil
from jaxsbi.inference.info import FitInfo, require_converged
from jaxsbi.inference.posterior import Posterior
from jaxsbi.inference.sources import Stream, fresh_feed, is_large
from jaxsbi.latent.model import Latent, LatentModel, learn_latent
from jaxsbi.layout import Layout, clear_padding
from jaxsbi.proposals.laws import Law, get_fixed_mask
from jaxsbi.simulation import Simulations
from jaxsbi.simulation.run import Simulator
from jaxsbi.training import Run, Training
from jaxsbi.training.entries import Entries
from jaxsbi.training.model import MOST_WHITENED, Bounds, Learner, Losses, Model
from jaxsbi.training.scaling import Leaves, valid_rows
from jaxsbi.training.wide import require_bounded_range, require_resolved

DEFAULT_EFFORT = "medium"


def fit(
    key: jax.Array,
    data: Simulations,
    *,
    prior: Any = None,
    estimator: Estimator | Ensemble | Latent | None = None,
    summary: Any = None,
    names: Sequence[str] | None = None,
    effort: str | None = None,
    correct: bool = True,
    accept_truncation: bool = False,
    adaptive_scaling: bool = True,
    progress: bool = True,
    devices: Any = None,
    checkpoint: str | os.PathLike | None = None,
    checkpoint_every: float = 60.0,
    stream: bool | None = None,
    simulator: Simulator | None = None,
    **training: Any,
) -> tuple[Posterior, FitInfo]:
    """Learn the posterior under ``prior``, whatever proposal the simulations came from.

    Args:
        key: Random key.
        data: The simulations. Failed runs are left out.
        prior: A NumPyro, Distrax or SciPy distribution; a list with one for each column; or a dict keyed
            by θ's entries or columns. If only one of ``prior`` and ``data.proposal`` is given, it stands
            for both; but a tailed or mixed proposal needs a prior.
        estimator: An estimator, an `Ensemble` or a `Latent`, which is the default above 256 parameters.
        summary: A network that reads x, such as `SetSummary` or any Flax module; or a dict with one for
            each entry of x that needs it.
        names: One name for each scalar parameter.
        effort: Of the default estimator. At ``"medium"``, the default, it also learns from a learnt
            simulator. ``"low"`` skips that, and ``"high"`` spends several times longer on it.
        correct: If false, only cut to the prior's support, as "Don't Cut Corners" does. The result is
            then the posterior under the proposal.
        accept_truncation: Fit and sample although the proposal misses part of the prior, which is left out.
        adaptive_scaling: If false, only standardise θ and x, with no warps and no regression.
        progress: Show a progress bar in a terminal or a notebook, when called eagerly.
        devices: How many share each batch, or a list of them. By default, this host's if that is faster.
        checkpoint: A folder to save the state in. The same call resumes from there.
        checkpoint_every: The least number of seconds between two saves.
        stream: Read the data a block at a time. By default, for memory maps and very large arrays.
        simulator: Train on fresh runs of it. ``data`` then only sets the scaling, and validates.
        **training: The fields of `Training`, such as ``steps`` or ``optimizer``.
    """
    require_key(key)
    inputs.require_simulations(data)
    theta_layout, x_layout = inputs.layouts(data)
    if effort is not None and (effort not in EFFORTS or estimator is not None):
        raise ValueError(f"effort is one of {list(EFFORTS)}, and takes no estimator; got {effort!r}.")
    teaching = EFFORTS[effort or DEFAULT_EFFORT] if estimator is None else None
    if estimator is None:
        estimator = DEFAULT_ESTIMATOR if theta_layout.size <= MOST_WHITENED else Latent()
    learner = Learner(
        x_layout,
        summary,
        Training(**training),
        adaptive_scaling,
        Run.of(progress, devices, checkpoint, checkpoint_every),
    )
    grid = picture_shape(theta_layout)
    if isinstance(estimator, Latent):
        entries, wide = Entries.of(x_layout, summary, grid is not None), True
    else:
        form = learner.form(as_ensemble(estimator), theta_layout.size, grid)
        entries, wide = form.entries, form.wide
    large = Stream.of(key, data, entries, learner.training.validation, stream)
    data = large.loaded if large else data
    theta, x = theta_layout.flatten(data.theta), entries.flatten(data.x)
    if not wide:
        inputs.require_floats(data.theta, theta_layout.name)
    names = None if names is None else theta_layout.named(names)
    prior, proposal = inputs.resolve_laws(prior, data.proposal, theta_layout, names)
    # A stated distribution is evaluated at JAX's precision, so θ cannot be moved from under it.
    is_free = not wide and proposal is None
    theta_preconditioner = inputs.fit_theta_preconditioner(theta, theta_layout) if is_free else None
    theta = theta if theta_preconditioner is None else theta_preconditioner.transform(theta)
    require_resolved(theta, theta_layout.name)
    if not wide:
        require_bounded_range(theta, theta_layout.name)
    x_preconditioner = inputs.fit_preconditioner(x, entries, theta)
    leaves = x_layout.split(inputs.precondition_rows(x, x_preconditioner, x_layout.name))
    stated = None if prior is proposal else prior  # passing one law twice would hide that it is the same
    constant_columns = inputs.find_constant_columns(theta) if is_free else ()
    found, correction, coordinates, theta, bounds, num_valid = _examine(
        theta, leaves, stated, proposal, theta_layout, correct, wide, constant_columns
    )
    if not is_traced(found):
        raise_on_faults(found, lambda: theta_layout.named(names), accept_truncation)
        if num_valid < len(data):
            inputs.require_no_padding(x, x_layout, entries.set_leaves)
        inputs.require_enough(int(num_valid), len(data))
    del x
    correction = found.guard_correction(correction, accept_truncation)
    feed = large.feed(theta_layout, theta_preconditioner, entries, x_preconditioner) if large else None
    if simulator is not None:
        feed = fresh_feed(key, data, proposal, simulator, theta_layout, entries, x_preconditioner)
    feed = feed and feed.then(_boxed_block, coordinates)
    model: Model | LatentModel
    if isinstance(estimator, Latent):
        model, losses = learn_latent(key, estimator, learner, theta, leaves, coordinates.boxed, bounds, feed)
    elif (
        teaching
        and proposal is not None
        and adaptive_scaling
        and not feed
        and can_distil(len(data), theta_layout, entries)
    ):
        model, losses = distil(key, teaching, learner, theta, leaves, proposal, coordinates, bounds)
    else:
        model, losses = learner.learn(
            key, as_ensemble(estimator), theta, leaves, picture_shape(coordinates.boxed), bounds, feed=feed
        )
    info = _report(losses, found, num_valid, len(data), accept_truncation)
    info = info.replace(num_failed=jnp.asarray(large.num_failed)) if large else info
    require_converged(info)
    # A wide model keeps to the proposal's bounds by itself.
    is_exact = proposal is None or (
        stated is None and (proposal.has_no_gaps if wide else proposal.is_unbounded)
    )
    conditional = Conditional(model, coordinates, correction, info.ok, x_layout, is_exact)
    is_corrected = correct or stated is None
    return Posterior(conditional, theta_preconditioner, x_preconditioner, entries, names, is_corrected), info


def _boxed_block(coordinates: Coordinates, key: jax.Array, block: tuple) -> tuple:
    return jax.vmap(coordinates.to_box)(as_float(block[0]))[0], block[1]


@functools.partial(jit, static_argnames=("layout", "correct", "wide", "constant_columns"))
def _examine(
    theta: jax.Array,
    leaves: Leaves,
    prior: Law | None,
    proposal: Law | None,
    layout: Layout,
    correct: bool,
    wide: bool,
    constant_columns: tuple[int, ...],
) -> tuple[Audit, Correction, Coordinates, jax.Array, Bounds, jax.Array]:
    """The checks, and θ in coordinates where its support is a box."""
    theta, stated = as_float(theta), proposal if prior is None else prior
    found, correction = audit(theta, layout, stated, proposal, correct, wide)
    coordinates = Coordinates.of(layout, proposal, not wide)
    is_fixed = (
        np.isin(np.arange(layout.size), constant_columns) if proposal is None else get_fixed_mask(proposal)
    )
    if constant_columns:
        coordinates = coordinates.fix_entries(is_fixed, theta[0])
    # A constrained array may hold constants too, as a correlation matrix does.
    found = found.replace(discrete=found.discrete & ~(is_fixed | coordinates.unfolded))
    theta = jax.vmap(coordinates.to_box)(theta)[0]
    return (
        found,
        correction,
        coordinates,
        theta,
        coordinates.bounds(proposal),
        valid_rows(theta, leaves).sum(),
    )


@functools.partial(jit, static_argnames="accept_truncation")
def _report(
    losses: Losses, found: Audit, num_valid: jax.Array, total: int, accept_truncation: bool
) -> FitInfo:
    faulty = jnp.stack(list(found.faults(accept_truncation).values())).any()
    return FitInfo(
        ok=~faulty & (num_valid >= inputs.MIN_SIMULATIONS) & losses.ok,
        num_failed=total - num_valid,
        uncovered=jnp.maximum(found.uncovered, found.barely_covered),
        training_loss=losses.training,
        validation_loss=losses.validation,
        best_loss=losses.best,
        weights=losses.weights,
    )


class _Swapped(Simulations):
    roles = ("x", "theta")


def fit_emulator(key: jax.Array, data: Simulations, **options: Any) -> tuple[Posterior, FitInfo]:
    """Learn to draw x given θ, for runs that did not fail: ``emulator.sample(key, theta, n)``.

    This is `fit` with the roles swapped, so large data is compressed by `Latent` by default.
    """
    inputs.require_simulations(data)
    if "simulator" in options:
        raise TypeError("fit_emulator takes no simulator.")
    theta, x = data.theta, data.x if is_large(data) else clear_padding(data.x)
    if not is_traced(x) and not is_large(data) and (failed := np.asarray(data.failed)).any():
        layout = Layout.of("x", x)
        inputs.require_no_padding(layout.flatten(x), layout)
        inputs.require_enough(int((~failed).sum()), len(data))
        theta, x = jax.tree.map(lambda leaf: leaf[~failed], (theta, x))
    return fit(key, _Swapped(x, theta, columns=data.columns[::-1]), **options)
