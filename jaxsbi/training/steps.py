"""One gradient step, and what it works on."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct

from jaxsbi.arrays import Tree, in_chunks
from jaxsbi.devices import ALONE, Team
from jaxsbi.estimators import Box, Estimator

_BATCH_AXIS = "batch"


class Rows(struct.PyTreeNode):
    """Shuffled examples, with the valid ones first."""

    z: jax.Array
    x: Tree
    support: Box  # with one `low` and `high` a row, or one for all
    num_held_out: jax.Array
    num_valid: jax.Array
    has_repeats: Any = False  # whether runs at one θ are adjacent, so that they validate or train together

    def index(self, member: Any, place: jax.Array) -> jax.Array:
        """Each member of an ensemble holds out a part of its own, so that together they learn from all."""
        return (place + member * self.num_held_out) % jnp.maximum(self.num_valid, 1)

    def select_batch(self, step_count: jax.Array, batch_size: int) -> jax.Array:
        """Offsets into the training rows, which were shuffled once. Successive batches cycle through them."""
        count, slots = jnp.maximum(self.num_valid - self.num_held_out, 1), jnp.arange(batch_size)
        consecutive = (step_count % count) * batch_size + slots
        # Adjacent repeats would fill a batch with a few values of θ.
        strided = step_count + slots * (count // batch_size) + slots * (count % batch_size) // batch_size
        return jnp.where(self.has_repeats, strided, consecutive) % count

    def example(self, i: jax.Array | int) -> tuple[jax.Array, Tree, Box]:
        """One row, as an estimator takes it."""
        return self.z[i], jax.tree.map(lambda leaf: leaf[i], self.x), self.support.row(i)


class State(struct.PyTreeNode):
    """One model in training."""

    params: Tree
    average: Tree
    optimizer_state: optax.OptState
    count: jax.Array


def _loss(estimator: Estimator, key: jax.Array, z: jax.Array, x: Tree, support: Box) -> jax.Array:
    return estimator.loss(key, z, estimator.condition_on(x, support), support)


def _losses(
    estimator: Estimator, params: Tree, key: jax.Array, rows: Rows, gather: Callable, indices: jax.Array
) -> jax.Array:
    variables = params | {"batch": {"whole": lambda values: gather(jax.lax.all_gather(values, _BATCH_AXIS))}}

    def of_row(i: jax.Array) -> Any:
        # The key goes with the row, so that no loss depends on which device computes it.
        return estimator.apply(variables, jax.random.fold_in(key, i), *rows.example(i), method=_loss)

    if estimator.takes_batches:
        loss = -estimator.bind(params).log_probs(*rows.example(indices))
    else:
        loss = jax.vmap(of_row, axis_name=_BATCH_AXIS)(indices)
    # Far beyond any loss that whitened data gives, growth turns logarithmic. Otherwise one corrupt row
    # would own its batch's gradient, and the validation loss.
    knee = 20.0 + 3 * rows.z.shape[1]
    return jnp.minimum(loss, knee) + knee * jnp.log(jnp.maximum(loss, knee) / knee)


def row_losses(
    key: jax.Array, estimator: Estimator, params: Tree, rows: Rows, indices: jax.Array, chunk_size: int
) -> jax.Array:
    return in_chunks(
        functools.partial(_losses, estimator, params, key, rows, lambda same: same), indices, chunk_size
    )


def start(key: jax.Array, estimator: Estimator, optimizer: optax.GradientTransformation, rows: Rows) -> State:
    """A model before its first step."""
    params = estimator.init(key, key, *rows.example(0), method=_loss)
    if others := set(params) - {"params"}:
        raise ValueError(
            f"Networks can hold only parameters, not {sorted(others)}. Use LayerNorm for BatchNorm."
        )
    return State(params, params, optimizer.init(params), jnp.zeros((), int))


def step(
    key: jax.Array,
    state: State,
    estimator: Estimator,
    optimizer: optax.GradientTransformation,
    rows: Rows,
    batch: jax.Array,
    averaging: float = 0.99,
    team: Team = ALONE,
) -> tuple[State, jax.Array]:
    """One gradient step on the rows that ``batch`` indexes. Returns the new state and the loss."""
    places, gather = team.share(len(batch)), functools.partial(team.gather, count=len(batch))

    def own_loss(params: Tree) -> jax.Array:
        each = _losses(
            estimator, params, key, rows, gather, jnp.asarray(batch)[jnp.minimum(places, len(batch) - 1)]
        )
        return jnp.sum(each, where=places < len(batch)) / len(batch)

    def loss_and_gradients(params: Tree) -> tuple[jax.Array, Tree]:
        return team.sum(jax.value_and_grad(own_loss)(params))

    def searched_loss(params: Tree) -> jax.Array:
        """For a line search, whose own derivative of it must hold every device's share."""
        fixed = jax.lax.stop_gradient(params)
        loss, gradients = loss_and_gradients(fixed)
        return loss + optax.tree.vdot(gradients, optax.tree.sub(params, fixed))

    loss, gradients = loss_and_gradients(state.params)
    updates, optimizer_state = optax.with_extra_args_support(optimizer).update(
        gradients, state.optimizer_state, state.params, value=loss, grad=gradients, value_fn=searched_loss
    )
    params = optax.apply_updates(state.params, updates)
    decay = jnp.minimum(averaging, state.count / (state.count + 9))  # forget the random start quickly
    average = optax.incremental_update(params, state.average, 1 - decay)
    return State(params, average, optimizer_state, state.count + 1), loss
