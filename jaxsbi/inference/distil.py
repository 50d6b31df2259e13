"""A posterior that learns from a learnt simulator.

A likelihood is often far simpler than its posterior, so the same pairs pin it down better. It can then
make as many pairs as the posterior needs. Real pairs, which neither model saw, decide how many places in
the ensemble that student takes from members that learnt from the real pairs alone.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct

from jaxsbi.arrays import Tree, as_columns, is_traced
from jaxsbi.compiling import jit
from jaxsbi.estimators import AutoregressiveMixture, Ensemble, Estimator
from jaxsbi.estimators.ensemble import DEFAULT_ESTIMATOR, FittedEnsemble
from jaxsbi.inference.coordinates import Coordinates
from jaxsbi.inference.fit_likelihood import LIKELIHOOD_MIXTURE, learn_likelihood
from jaxsbi.inference.likelihood import Likelihood
from jaxsbi.layout import Layout
from jaxsbi.proposals.laws import Law
from jaxsbi.simulation import Simulations
from jaxsbi.training.entries import Entries
from jaxsbi.training.loop import History, train
from jaxsbi.training.model import Bounds, Learner, Losses, Model, summarise_histories
from jaxsbi.training.preconditioner import apply_preconditioner, invert_preconditioner
from jaxsbi.training.scaling import Leaves, Scaling, draw_priorities, prepare, scale_block
from jaxsbi.training.settings import Plan
from jaxsbi.training.steps import Rows

MOST_COLUMNS = 64
"""Of θ, and of x. A likelihood of more would cost many times the rest of the fit."""
FEWEST_SIMULATIONS, MOST_SIMULATIONS = 500, 300_000
"""With more, training is short of time and not of pairs."""
_BATCH_SIZE = 512  # the student's error is mostly the noise of its gradients
_PASSES = 4  # over a set of imagined pairs, before it is replaced
_LEAST_GAIN = 0.05  # nats over the regression; with less, the problem is already solved
_TRUSTED_ROWS = 400  # held out; fewer choose a member's weights by chance, so it cannot stand alone
_MEMBERS = DEFAULT_ESTIMATOR.size


@dataclasses.dataclass(frozen=True)
class Effort:
    """Lengths are multiples of the usual number of steps."""

    teachers: int
    teacher_length: int
    student: Estimator
    student_length: int


EFFORTS = {
    "low": None,
    "medium": Effort(1, 3, AutoregressiveMixture(depth=6, head_depth=1), 3),
    "high": Effort(2, 6, AutoregressiveMixture(width=96, depth=6, context=48, head_depth=1), 14),
}


def can_distil(count: int, theta_layout: Layout, entries: Entries) -> bool:
    widest = max(theta_layout.size, entries.layout.size)
    return FEWEST_SIMULATIONS <= count <= MOST_SIMULATIONS and widest <= MOST_COLUMNS and not entries.entries


class _Imagining(struct.PyTreeNode):
    """Makes scaled rows from the learnt simulator."""

    likelihood: Likelihood
    proposal: Law
    coordinates: Coordinates
    scaling: Scaling
    bounds: Bounds
    real: Rows
    key: jax.Array

    @jit
    def __call__(self, index: Any) -> Rows:
        """As many as the real rows, whose held-out ones they keep. So both train in one program."""
        theta_key, x_key = jax.random.split(jax.random.fold_in(self.key, index))
        real, count = self.real, len(self.real.z)
        theta = self.coordinates.layout.flatten(self.proposal.sample(theta_key, (count,)))
        theta = jax.vmap(self.coordinates.to_box)(theta)[0]
        leaves = self.scaling.form.entries.layout.split(_imagine(x_key, self.likelihood, theta))
        made = scale_block(self.scaling, self.bounds, x_key, (theta, leaves))
        held_out = jnp.arange(count)[:, None] < real.num_held_out
        rows = _mapped(functools.partial(jnp.where, held_out), real, made)
        return rows.replace(num_valid=jnp.maximum(made.num_valid, real.num_held_out + 1))


def _imagine(key: jax.Array, teacher: Likelihood, theta: jax.Array) -> jax.Array:
    """One flat x for each row of θ, with NaN where a run fails."""
    (x_key, failure_key), model = jax.random.split(key), teacher.of_x.model
    assert isinstance(model, Model)
    coded = model.draw_each(x_key, [apply_preconditioner(teacher.theta_preconditioner, theta)])
    x = invert_preconditioner(teacher.x_preconditioner, teacher.levels.decode(coded))
    fails = jax.random.bernoulli(failure_key, teacher.failure_rate(teacher.theta_layout.unflatten(theta)))
    return jnp.where(fails[:, None], jnp.nan, x)


def _mapped(function: Any, first: Rows, *others: Rows) -> Rows:
    """``function`` of each array that has a row for every pair."""
    parts = [(rows.z, rows.x, rows.support.low, rows.support.high) for rows in (first, *others)]
    z, x, low, high = jax.tree.map(function, *parts)
    return first.replace(z=z, x=x, support=first.support.replace(low=low, high=high))


@jit
def _rotated(rows: Rows, member: int) -> Rows:
    order = rows.index(member, jnp.arange(len(rows.z)))
    return _mapped(lambda array: array[order], rows)


@functools.partial(jit, static_argnames="held_out")
def _first_look(
    key: jax.Array, theta: jax.Array, leaves: Leaves, rows: Rows, direct: History, held_out: int
) -> tuple[jax.Array, ...]:
    """Whether the problem is solved, whether too many runs failed, and the pairs that a teacher may see."""
    variance = jnp.mean(rows.z**2, where=jnp.arange(len(rows.z))[:, None] < rows.num_held_out)
    gain = rows.z.shape[1] * jnp.log(2 * math.pi * math.e * variance) / 2 - direct.best_loss[0]
    taught = jnp.argsort(draw_priorities(key, theta)[0])[held_out:]
    return gain < _LEAST_GAIN, rows.num_valid < FEWEST_SIMULATIONS, theta[taught], as_columns(leaves)[taught]


@functools.partial(jit, static_argnames=("estimator", "held_out"))
def _places_won(estimator: Estimator, params: list[Tree], rows: Rows, held_out: int) -> jax.Array:
    """The student's places in the mixture that gives the held-out pairs the highest density."""
    first, both = jnp.arange(held_out), jax.tree.map(lambda *pair: jnp.concatenate(pair), *params)
    direct, student = jax.lax.map(lambda own: estimator.bind(own).log_probs(*rows.example(first)), both)
    shares = jnp.linspace(0.0, 1.0, _MEMBERS + 1)[:, None]
    mixed = jnp.logaddexp(
        jnp.log1p(-shares) + direct, jnp.log(shares) + jnp.nan_to_num(student, nan=-jnp.inf)
    )
    # No few pairs decide, however far out they lie.
    return jnp.argmax(jnp.mean(jnp.clip(mixed - direct, -5.0, 5.0), 1, where=first < rows.num_held_out))


@jit
def _seated(members: list[History], student: History, places: Any) -> History:
    seats = [optax.tree.where(i >= _MEMBERS - places, student, each) for i, each in enumerate(members)]
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *seats)


def distil(
    key: jax.Array,
    effort: Effort,
    learner: Learner,
    theta: jax.Array,
    leaves: Leaves,
    proposal: Law,
    coordinates: Coordinates,
    bounds: Bounds,
) -> tuple[Model, Losses]:
    """`Learner.learn` for the default estimator, with θ in box coordinates."""
    (count, dim), estimator, training = theta.shape, effort.student, learner.training
    order_key, teacher_key, imagining_key, student_key, *keys = jax.random.split(key, 4 + _MEMBERS)
    pace = dataclasses.replace(estimator.pace(False), batch_size=_BATCH_SIZE)
    ensemble, plan = Ensemble(estimator, _MEMBERS), training.plan(count, dim, pace)
    form, held_out = learner.form(ensemble, dim, None), plan.most_held_out
    settings = form, training.validation, held_out, True, estimator.untrained_variance
    scaling, rows = prepare(order_key, theta, leaves, None, bounds, None, None, *settings)

    def member(i: int) -> History:
        run = learner.run.at(f"member{i}")
        return train(keys[i], estimator, _rotated(rows, i), plan, run=run, label="Posterior")

    student = first = member(0)
    solved, scarce, *pairs = _first_look(order_key, theta, leaves, rows, first, held_out)
    places, traced = jnp.asarray(_MEMBERS), is_traced(solved)
    if traced or not (solved or scarce):
        likelihood = _teacher(teacher_key, effort, learner, Simulations(*pairs))
        imagining = _Imagining(likelihood, proposal, coordinates, scaling, bounds, rows, imagining_key)
        lessons, run = _students_plan(plan, effort.student_length, count), learner.run.at("student")
        student = train(student_key, estimator, rows, lessons, run=run, label="Student", renew=imagining)
        places = _places_won(estimator, [first.params, student.params], rows, held_out)
    if traced:  # nothing could be skipped, so it is undone
        student, places = optax.tree.where(solved, first, student), jnp.where(solved, _MEMBERS, places)
    places = jnp.where(scarce | (solved & (held_out < _TRUSTED_ROWS)), 0, places)
    others = [member(i) if traced or i < _MEMBERS - places else first for i in range(1, _MEMBERS)]
    seated = _seated([first, *others], student, places)
    log_weights, losses = summarise_histories([seated.replace(params=None)], None)
    return Model(scaling, FittedEnsemble(ensemble, (seated.params,), log_weights), bounds), losses


def _students_plan(plan: Plan, length: int, count: int) -> Plan:
    plan = plan.longer(length)
    imagined = plan.check_every * plan.batch_size / _PASSES  # between two validations
    pieces = min(math.ceil(imagined / count), plan.check_every)
    return plan.replace(rate=1.5 * plan.rate, rows=imagined * plan.checks, pieces=pieces, keeps_last=True)


def _teacher(key: jax.Array, effort: Effort, learner: Learner, data: Simulations) -> Likelihood:
    # Its penalties come from the evidence, so few rows need be held out.
    training = dataclasses.replace(learner.training, validation=learner.training.validation / 2)
    learner = Learner(
        Layout.of("theta", data.theta),
        training=training,
        run=learner.run.at("teacher"),
        of_data=True,
        length=effort.teacher_length,
    )
    return learn_likelihood(key, data, Ensemble(LIKELIHOOD_MIXTURE, effort.teachers), learner)[0]
