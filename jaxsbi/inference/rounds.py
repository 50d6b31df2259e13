"""Spending a costly simulator's runs where one observation needs them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxsbi.arrays import as_count, require_key
from jaxsbi.inference import inputs
from jaxsbi.inference.correction import Correction
from jaxsbi.inference.fit import fit
from jaxsbi.inference.info import FitInfo
from jaxsbi.inference.posterior import Posterior
from jaxsbi.inference.truncation import require_truncatable, truncate
from jaxsbi.layout import Layout
from jaxsbi.proposals.laws import as_law
from jaxsbi.simulation import Simulations, join, simulate
from jaxsbi.training.checkpoints import as_checkpoint_directory


class RoundsInfo(struct.PyTreeNode):
    """How the rounds went.

    Attributes:
        data: Every simulation, with the mixture that they came from. `fit_likelihood` can reuse them.
        prior_mass: The share of the prior that each round simulated from.
        fit: The record of the last fit.
    """

    data: Simulations
    prior_mass: jax.Array
    fit: FitInfo


def fit_rounds(
    key: jax.Array,
    prior: Any,
    simulator: Callable,
    x: Any,
    n: int,
    *,
    rounds: int = 4,
    tail: float = 1e-4,
    run: Callable[..., Simulations] = simulate,
    **options: Any,
) -> tuple[Posterior, RoundsInfo]:
    """Simulate, fit to all runs so far, cut the prior to the posterior at x, and repeat.

    The result is under the last cut prior, so it is for this observation alone. If a round fails or is
    interrupted, the exception holds the finished rounds as its ``simulations``, and what ``run`` kept of
    the unfinished one as its ``last_round``.

    Args:
        key: Random key.
        prior, simulator: As for `simulate`.
        x: One observation.
        n: Simulations in all rounds together.
        rounds: How many rounds share them equally.
        tail: The share of the posterior that each cut may leave out.
        run: ``run(key, proposal, simulator, n)``, which makes the simulations.
        **options: Passed to `fit`, whose ``effort`` is low by default.
    """
    require_key(key)
    n, rounds, law = as_count(n, "n"), as_count(rounds, "rounds"), as_law(prior, "prior")
    if n < inputs.MIN_SIMULATIONS * rounds:
        raise ValueError(
            f"{rounds} rounds need {inputs.MIN_SIMULATIONS * rounds} or more simulations; got {n}."
        )
    require_truncatable(Layout.of("theta", jax.eval_shape(lambda: law.sample(key, (1,)))).size, tail)
    if options.get("estimator") is None:
        options.setdefault("effort", "low")
    batches, masses, checkpoint = [], [1.0], options.pop("checkpoint", None)
    checkpoint = None if checkpoint is None else as_checkpoint_directory(checkpoint)
    try:
        for size, keys in zip(
            np.diff(n * np.arange(rounds + 1) // rounds), jax.random.split(key, (rounds, 3)), strict=True
        ):
            batches.append(run(keys[0], law, simulator, size))
            data = join(*batches)
            directory = checkpoint and checkpoint / f"round{len(batches)}"
            posterior, info = fit(keys[1], data, prior=law, correct=False, checkpoint=directory, **options)
            # Inside the cut, the pooled proposal is the prior up to a constant.
            law = posterior.conditional.correction.prior  # type: ignore[assignment]
            conditional = posterior.conditional.replace(correction=Correction(law, law, jnp.zeros(()), False))
            posterior = posterior.replace(conditional=conditional, corrected=True)
            if len(batches) < rounds:
                law = truncate(keys[2], posterior, x, tail=tail)
                masses.append(float(jnp.exp(law.log_mass)))
    except BaseException as error:
        if batches:
            error.last_round = getattr(error, "simulations", None)  # type: ignore[attr-defined]
            error.simulations = join(*batches)  # type: ignore[attr-defined]
            error.add_note(
                f"The {sum(map(len, batches))} finished runs are in this exception's `simulations`."
            )
        raise
    return posterior, RoundsInfo(data, jnp.array(masses), info)
