"""The one training loop. Copies of an estimator train side by side under ``vmap``."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxsbi.arrays import Tree, is_traced, over_copies
from jaxsbi.compiling import jit
from jaxsbi.devices import Team, on_team
from jaxsbi.estimators import Estimator
from jaxsbi.training.checkpoints import as_checkpoint_directory, open_checkpoint
from jaxsbi.training.feed import Feed, through
from jaxsbi.training.fingerprints import compute_fingerprint
from jaxsbi.training.progress import open_progress_bar
from jaxsbi.training.settings import Plan
from jaxsbi.training.steps import Rows, State, row_losses, start, step

if TYPE_CHECKING:
    from etils import epath


@dataclasses.dataclass(frozen=True)
class Run:
    """Where and how visibly to train. None of it changes the result."""

    progress: bool = False
    devices: Any = None
    checkpoint: epath.Path | None = None
    checkpoint_every: float = 60.0
    stage: str = ""  # tells the checkpoints of one fit's models apart

    @classmethod
    def of(cls, progress: bool, devices: Any, checkpoint: Any, checkpoint_every: float) -> Run:
        """From a user's keywords. Bad ones raise now, and not once the data is prepared."""
        Team.of(devices)
        if not checkpoint_every >= 0:
            raise ValueError(f"checkpoint_every is in seconds, and cannot be {checkpoint_every}.")
        directory = None if checkpoint is None else as_checkpoint_directory(checkpoint)
        return cls(progress, devices, directory, checkpoint_every)

    def at(self, stage: str) -> Run:
        return dataclasses.replace(self, stage=f"{self.stage}-{stage}".lstrip("-"))


class History(struct.PyTreeNode):
    """One model's best weights, and its losses at each validation: NaN where training had stopped."""

    params: Tree
    best_loss: jax.Array
    best_check: jax.Array
    training_loss: jax.Array
    validation_loss: jax.Array


type Carry = tuple[State, History]


@functools.partial(jit, static_argnames=("estimator", "copies"))
def _begin(key: jax.Array, rows: Rows, given: Tree, estimator: Estimator, plan: Plan, copies: int) -> Carry:
    def begin(key: jax.Array) -> Carry:
        state = start(key, estimator, plan.make_optimizer(), rows)
        unknown = jnp.full(plan.checks, jnp.nan, float)
        if given:
            own = state.params["params"]
            params = {"params": own | {name: value.astype(own[name].dtype) for name, value in given.items()}}
            state = state.replace(params=params, average=params)
        return state, History(state.params, jnp.full((), jnp.inf, float), state.count, unknown, unknown)

    return over_copies(begin)(jax.random.split(key, copies))


@on_team("estimator")
def _advance(
    key: jax.Array,
    carry: Carry,
    piece: jax.Array,
    rows: Rows,
    block: Any,
    plan: Plan,
    *,
    estimator: Estimator,
    team: Team,
) -> Carry:
    """The steps on one block, for every copy. The last block before a validation also runs that.

    With no block, all the steps between two validations are on ``rows``. Piece −1 takes no step, and
    only enters the untrained weights as a candidate.
    """
    (state, history), (check, part) = carry, jnp.divmod(piece, plan.pieces)
    entry = jnp.where(piece < 0, plan.checks, check)  # of the curves; one beyond their end is dropped
    optimizer, copies = plan.make_optimizer(), len(state.count)

    def step_copy(taught: Rows, copy: jax.Array, state: State) -> tuple[State, jax.Array]:
        step_key = jax.random.fold_in(key, state.count * copies + copy + 1)
        batch = taught.index(copy, taught.num_held_out + taught.select_batch(state.count, plan.batch_size))
        return step(step_key, state, estimator, optimizer, taught, batch, plan.averaging, team)

    def step_all(taught: Rows, state: State, total: jax.Array) -> tuple[State, jax.Array]:
        state, loss = over_copies(functools.partial(step_copy, taught))(jnp.arange(copies), state)
        return state, total + loss / plan.check_every

    def take_step(i: jax.Array, carry: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
        if block is None:
            return step_all(rows, *carry)
        # One batch is scaled at a time, which keeps it in the cache.
        raw = jax.tree.map(lambda leaf: leaf.reshape(-1, plan.batch_size, *leaf.shape[1:])[i], block[0])
        taught = through(key, block[1], piece * plan.check_every + i, raw)
        return jax.lax.cond(taught.num_valid > 0, step_all, lambda _, *same: same, taught, *carry)

    def validate_copy(copy: jax.Array, params: Tree, history: History) -> History:
        held_out = jnp.arange(plan.most_held_out)
        own = rows.index(copy if block is None else 0 * copy, held_out)  # blocks hold all but the first
        each = row_losses(key, estimator, params, rows, own, 8 * plan.batch_size)
        # One value for all devices, so that rounding cannot make one host stop before another.
        loss = team.sum(jnp.mean(each, where=held_out < rows.num_held_out)) / team.size
        is_best = loss < jnp.where(plan.keeps_last, jnp.inf, history.best_loss)
        improved = history.replace(params=params, best_loss=loss, best_check=check)
        best = jax.lax.cond(is_best, lambda: improved, lambda: history)
        return best.replace(validation_loss=history.validation_loss.at[entry].set(loss))

    so_far = jnp.where(part > 0, history.training_loss[:, check], 0.0)
    steps = jnp.where(piece < 0, 0, (plan.check_every + part) // plan.pieces)
    state, total = jax.lax.fori_loop(0, steps, take_step, (state, so_far))
    history = history.replace(training_loss=history.training_loss.at[:, entry].set(total))
    validate = functools.partial(over_copies(validate_copy), jnp.arange(copies), state.average)
    if block is None:
        return state, validate(history)
    return state, jax.lax.cond(part == plan.pieces - 1, validate, lambda same: same, history)


def _is_unfinished(done: Any, best_check: Any, plan: Plan) -> Any:
    return (done < plan.checks) & (done - 1 - best_check < plan.patience).any()


def _blocks(feed: Feed, plan: Plan) -> tuple[int, int]:
    """How many blocks come between two validations, and the rows in each."""
    if feed.is_fresh:
        return 1, plan.batch_size
    pieces = -(-plan.check_every // max(feed.most_rows // plan.batch_size, 1))
    return pieces, -(-plan.check_every // pieces) * plan.batch_size


def train(
    key: jax.Array,
    estimator: Estimator,
    rows: Rows,
    plan: Plan,
    copies: int = 1,
    run: Run = Run(),
    label: str = "",
    given: Tree = None,
    feed: Feed | None = None,
    renew: Callable[[Any], Rows] | None = None,
) -> History:
    """Train until every copy has stopped improving. The copies lie along the result's first axis.

    Called eagerly, the host looks in once per validation. Under a trace it never does. ``given`` holds
    first values for some of the parameters, by name. With a ``feed``, ``rows`` serve only to validate.
    ``renew(piece)`` gives rows of the same shape, to use in their place for each of the plan's pieces.
    """
    carry = _begin(key, rows, given, estimator, plan, copies)
    pieces, size = (plan.pieces, 0) if feed is None else _blocks(feed, plan)
    plan = plan.replace(pieces=pieces, keeps_last=plan.keeps_last or (feed is not None and feed.is_fresh))
    traced = is_traced(carry)
    # Second-order steps can overfit a few rows before the first validation, and lose to the regression.
    first = -int(plan.evidence and plan.optimizer is None and feed is None and renew is None)
    team = Team.of(run.devices, plan.is_heavy and not traced)
    placed, stages = team.place((rows, feed and feed.stages))

    def advance(piece: Any, carry: Carry) -> Carry:
        # The device is still busy with the last block while the host fetches this one, but never two behind.
        block = feed and (feed.fetch(piece, size), stages)
        carry = carry if traced else jax.block_until_ready(carry)
        taught = placed if renew is None else team.place(renew(piece))
        return _advance(key, carry, piece, taught, block, plan, estimator=estimator, team=team)

    if traced:
        if run.checkpoint is not None:
            raise ValueError("A traced fit cannot write checkpoints. Call it outside jit and vmap.")
        return jax.lax.while_loop(
            lambda state: (
                (state[0] % pieces > 0) | _is_unfinished(state[0] // pieces, state[1][1].best_check, plan)
            ),
            lambda state: (state[0] + 1, advance(*state)),
            (first, carry),
        )[1][1]

    def resume() -> contextlib.AbstractContextManager:
        if run.checkpoint is None:
            return contextlib.nullcontext((0, carry, lambda *_: None))
        fingerprint = compute_fingerprint(key, estimator, rows, plan, carry[0], feed, renew)
        return open_checkpoint(run.checkpoint / run.stage, run.checkpoint_every, fingerprint, carry)

    total, label = plan.checks * plan.check_every, label or type(estimator).__name__
    with open_progress_bar(run.stage, label, total, run.progress) as bar, resume() as (done, carry, save):
        bar.update(done * plan.check_every)
        carry, is_compiling = team.place(carry), True
        unfinished = _is_unfinished(done, np.asarray(carry[1].best_check), plan)
        while unfinished:
            for piece in range(done * pieces or first, (done + 1) * pieces):
                carry = advance(piece, carry)
                if is_compiling:
                    is_compiling = False
                    bar.set_postfix_str("")
            done += 1
            unfinished = _is_unfinished(done, np.asarray(carry[1].best_check), plan)
            save(done, carry, not unfinished)
            bar.set_postfix(validation_loss=np.asarray(carry[1].best_loss).mean(), refresh=False)
            bar.update(plan.check_every)
    return team.bring_home(carry[1])
