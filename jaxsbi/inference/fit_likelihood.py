"""Fitting a likelihood to simulations: `fit`'s estimators and loop, with the roles of θ and x swapped."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxsbi.arrays import as_columns, as_float, is_traced, require_key
from jaxsbi.compiling import jit
from jaxsbi.estimators import AutoregressiveMixture, Ensemble, Estimator
from jaxsbi.estimators.ensemble import as_ensemble
from jaxsbi.estimators.lattice import Cells
from jaxsbi.inference import inputs
from jaxsbi.inference.conditional import Conditional
from jaxsbi.inference.info import FitInfo, require_converged
from jaxsbi.inference.levels import Levels
from jaxsbi.inference.likelihood import Likelihood
from jaxsbi.inference.sources import Stream
from jaxsbi.layout import Layout
from jaxsbi.proposals.laws import as_law
from jaxsbi.simulation import Simulations
from jaxsbi.training import Run, Training
from jaxsbi.training.entries import MOST_FEATURES, Entries
from jaxsbi.training.model import MOST_WHITENED, Learner

LIKELIHOOD_MIXTURE = AutoregressiveMixture(width=48, depth=6, head_width=16, head_depth=1, components=4)
"""A simulator's response to θ can be intricate, but its noise needs less reshaping than a posterior."""
_SUCCESS_MODEL = Ensemble(
    AutoregressiveMixture(width=32, depth=2, head_width=8, head_depth=1, components=2), 1
)


def fit_likelihood(
    key: jax.Array,
    data: Simulations,
    *,
    prior: Any = None,
    estimator: Estimator | Ensemble | None = None,
    names: Sequence[str] | None = None,
    progress: bool = True,
    devices: Any = None,
    checkpoint: str | os.PathLike | None = None,
    checkpoint_every: float = 60.0,
    stream: bool | None = None,
    **training: Any,
) -> tuple[Likelihood, FitInfo]:
    """Learn p(x | θ). Counts, levels and clipped values in x are found from the data.

    Args:
        key: Random key.
        data: Simulations of one trial each. Failed runs teach the chance of failure at each θ.
        prior: The default of `Likelihood.sample_posterior`. The likelihood does not depend on it.
        estimator: Any with a density, or an `Ensemble` of them.
        names, progress, devices, checkpoint, checkpoint_every, stream, **training: As for `fit`.
    """
    require_key(key)
    inputs.require_simulations(data)
    theta_layout, x_layout = inputs.layouts(data)
    ensemble = Ensemble(LIKELIHOOD_MIXTURE, 3) if estimator is None else as_ensemble(estimator)
    most = min(MOST_FEATURES, *(kind.most_parameters for kind in ensemble.estimators))
    if x_layout.size > most:
        raise ValueError(
            f"x has {x_layout.size:,} values, but this estimator's likelihood takes at most {most:,}. "
            "Simulate one trial at a time, summarise x, or learn the posterior with fit."
        )
    learner = Learner(
        theta_layout,
        None,
        Training(**training),
        True,
        Run.of(progress, devices, checkpoint, checkpoint_every),
        of_data=True,
    )
    names = None if names is None else theta_layout.named(names)
    prior, proposal = (
        None if law is None else as_law(law, name)
        for law, name in ((prior, "prior"), (data.proposal, "proposal"))
    )
    if prior is not None:
        prior, proposal = inputs.resolve_laws(prior, proposal, theta_layout, names)
    likelihood, info = learn_likelihood(key, data, ensemble, learner, stream, names)
    require_converged(info)
    return likelihood.replace(prior=prior, proposal=proposal), info


def learn_likelihood(
    key: jax.Array,
    data: Simulations,
    ensemble: Ensemble,
    learner: Learner,
    stream: bool | None = False,
    names: tuple[str, ...] | None = None,
) -> tuple[Likelihood, FitInfo]:
    """`fit_likelihood`, once its arguments are checked."""
    theta_layout, x_layout = inputs.layouts(data)
    theta_entries, x_entries = Entries.of(theta_layout, None, False), Entries.of(x_layout, None, False)
    large = Stream.of(key, data, x_entries, learner.training.validation, stream)
    data = large.loaded if large else data
    theta = theta_layout.flatten(data.theta)
    if not is_traced(theta) and not (finite := np.isfinite(theta).all(0)).all():
        name = theta_layout.named(names)[finite.argmin()]
        raise ValueError(f"{name} holds NaN or infinity. Only x may mark a failed run.")
    x = x_entries.flatten(data.x)
    theta_preconditioner = inputs.fit_preconditioner(theta, theta_entries)
    x_preconditioner = inputs.fit_preconditioner(x, x_entries, theta, keep_integers=True)
    leaves = theta_layout.split(inputs.precondition_rows(theta, theta_preconditioner, "theta"))
    x = inputs.precondition_rows(x, x_preconditioner, "x")
    model_key, noise_key, success_key = jax.random.split(key, 3)
    exact = x_layout.size <= MOST_WHITENED and all(kind.takes_lattices for kind in ensemble.estimators)
    levels, coded, valid, has_cells = _code(noise_key, x, not exact)
    traced = is_traced(valid)
    if not traced:
        inputs.require_no_padding(x, x_layout)
        inputs.require_enough(int(valid.sum()), len(data))
    # Under a trace the data cannot switch a part off, but a part with nothing to do changes nothing.
    has_cells = traced or bool(has_cells)
    feed = large.feed(theta_layout, theta_preconditioner, x_entries, x_preconditioner) if large else None
    feed = feed and feed.then(_Coding.swap, _Coding(levels, theta_layout, not exact))
    model, losses = learner.learn(
        model_key, ensemble, coded, leaves, cells=levels.cells if exact and has_cells else None, feed=feed
    )
    ok = losses.ok & (valid.sum() >= inputs.MIN_SIMULATIONS) & jnp.isfinite(theta).all()
    of_success = None
    if traced or not valid.all():
        cells = Cells(jnp.ones(1, bool), jnp.where(valid.all(), jnp.ones(1), 0.0), jnp.ones(1))
        chance, fitted = dataclasses.replace(learner.at("success"), training=Training(), length=1).learn(
            success_key, _SUCCESS_MODEL, as_float(valid)[:, None], leaves, cells=cells
        )
        of_success = Conditional.plain(chance, fitted.ok, theta_layout)
        ok &= fitted.ok
    info = FitInfo(
        ok,
        jnp.asarray(large.num_failed) if large else (~valid).sum(),
        jnp.zeros(()),
        losses.training,
        losses.validation,
        losses.best,
        losses.weights,
    )
    likelihood = Likelihood(
        Conditional.plain(model, ok, theta_layout),
        of_success,
        levels,
        None,
        None,
        theta_preconditioner,
        x_preconditioner,
        theta_entries,
        x_entries,
        names,
        dequantised=has_cells and not exact,
        is_discrete=not traced and bool(levels.cells.whole.any()),
    )
    return likelihood, info


@functools.partial(jit, static_argnames="dequantise")
def _code(key: jax.Array, x: jax.Array, dequantise: bool) -> tuple[Levels, jax.Array, jax.Array, jax.Array]:
    valid = jnp.isfinite(x).all(1)
    levels = Levels.fit(x, valid)
    return levels, _encoded(key, levels, x, dequantise), valid, levels.cells.hold(levels.encode(x)[0]).any()


def _encoded(key: jax.Array, levels: Levels, x: jax.Array, dequantise: bool) -> jax.Array:
    coded = levels.encode(x)[0]
    jitter = jax.random.uniform(key, coded.shape, minval=-0.5, maxval=0.5) if dequantise else 0.0
    return coded + levels.cells.hold(coded) * jitter


class _Coding(struct.PyTreeNode):
    levels: Levels
    theta_layout: Layout = struct.field(pytree_node=False)
    dequantise: bool = struct.field(pytree_node=False)

    def swap(self, key: jax.Array, block: tuple) -> tuple:
        """A feed's block, with coded x in θ's place."""
        coded = _encoded(key, self.levels, as_columns(block[1]), self.dequantise)
        return coded, self.theta_layout.split(block[0])
