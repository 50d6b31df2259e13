"""The ways to train that the tailed-proposal study compares: the paper's five, and two of ours."""

import argparse
import math
from typing import Any

import jax
import optax

import jaxsbi
from jaxsbi.tasks import Task

TAILS = ("gaussian", "exponential", "linear", "flat")
PAPER = ("uniform", *TAILS)
OURS = ("corrected", "prior")
ARMS = PAPER + OURS
LEGEND = (
    "The arms uniform, gaussian, exponential, linear and flat are the paper's: its proposals and networks, "
    "with no correction. The arms corrected and prior are jaxsbi's defaults, trained on a tailed proposal "
    "and on the prior itself. Errors are standard errors over seeds."
)
DEFENSIVE_FRACTION = 0.4
"""The tails that the docs recommend where the prior reaches past the box."""
_MOST_EPOCHS = 1000
_adam = {rate: optax.chain(optax.clip_by_global_norm(5.0), optax.adam(rate)) for rate in (5e-5, 1.34e-4)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=ARMS)
    parser.add_argument("--quick", action="store_true", help="one seed, fewer points and draws")


def proposal(task: Task, arm: str, fraction: float = 0.1) -> Any:
    """What an arm simulates from. A prior that reaches past the box gets a share of the corrected arm."""
    if arm == "prior":
        return task.prior
    if arm == "uniform":
        return jaxsbi.TailedUniform(*task.box, fraction=0.0)
    tailed = jaxsbi.TailedUniform(*task.box, tail=arm if arm in TAILS else "gaussian", fraction=fraction)
    unbounded = arm == "corrected" and not hasattr(task.prior.support, "upper_bound")
    return jaxsbi.defensive(tailed, task.prior) if unbounded else tailed


def fit_as_paper(
    key: jax.Array, data: jaxsbi.Simulations, estimator: Any, rate: float, batch_size: int, cut_to: Any = None
) -> jaxsbi.Posterior:
    """Adam until 20 epochs bring no gain, on standardised pairs. Draws outside ``cut_to`` are rejected."""
    epoch = math.ceil(0.9 * len(data) / batch_size)
    return jaxsbi.fit(
        key,
        jaxsbi.Simulations(data.theta, data.x) if cut_to is None else data,
        prior=cut_to,
        estimator=estimator,
        correct=False,
        adaptive_scaling=False,
        progress=False,
        optimizer=_adam[rate],
        batch_size=batch_size,
        steps=_MOST_EPOCHS * epoch,
        check_every=epoch,
        patience=20,
        averaging=0.0,
    )[0]


def c2st(key: jax.Array, reference: jax.Array, draws: jax.Array) -> jax.Array:
    """With two folds, since the study makes thousands of comparisons."""
    return jaxsbi.diagnostics.c2st(key, reference, draws, folds=2)


def both_scores(key: jax.Array, reference: jax.Array, draws: jax.Array) -> dict[str, jax.Array]:
    error_rate = jaxsbi.diagnostics.logistic_error_rate(key, reference, draws)
    return {"logistic": error_rate, "c2st": c2st(key, reference, draws)}
