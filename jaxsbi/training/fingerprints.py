"""What identifies a training run, so that only the same one resumes a checkpoint.

Code cannot be compared, so a fingerprint records what the estimator, the optimizer and the simulator
compute on fixed inputs.
"""

import functools
import math
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxsbi.arrays import Tree, as_float, as_key
from jaxsbi.compiling import jit
from jaxsbi.estimators import Estimator
from jaxsbi.training.feed import Feed, through
from jaxsbi.training.settings import Plan
from jaxsbi.training.steps import Rows, State, row_losses

type Fingerprint = list[dict[str, Any]]
"""Groups of named JSON values. A change in one group can alter later groups, but never earlier ones."""

_TOLERANCE = 1e-3  # of replayed values, whose rounding differs between processors
_BUCKET_COUNT = 1021
_PROBE_ROWS = 32
_PROBE_UPDATES = 256
_SAMPLED_ROWS = 512
_STREAMED_BLOCKS = 16


def _make_pattern(leaf: Any, offset: int) -> jax.Array:
    """Return fixed pseudorandom values in [-1, 1], like ``leaf``. A PRNG would take longer to compile."""
    index = (jnp.arange(leaf.size) + 101 * offset) % 9973
    return jnp.sin(index**2 % 9973).reshape(leaf.shape).astype(leaf.dtype)


@jit
def _sketch_arrays(tree: Tree) -> jax.Array:
    """Return signed sums of standardized values. With many buckets, one changed value stands out."""

    def sketch_leaf(offset: int, leaf: jax.Array) -> jax.Array:
        values = jnp.nan_to_num(jnp.arctan(as_float(leaf)).ravel(), nan=2.0)
        values = jnp.pad(values * _make_pattern(values, offset), (0, -len(values) % _BUCKET_COUNT))
        buckets = values.reshape(-1, _BUCKET_COUNT)
        return buckets.sum(0) / max(len(buckets), 1) ** 0.5

    return jnp.stack([sketch_leaf(*each) for each in enumerate(jax.tree.leaves(tree))]).sum(0)


@jit
def _sketch_block(key: jax.Array, stages: Tree, block: Tree) -> jax.Array:
    return _sketch_arrays(through(key, stages, 0, block))


def _sketch_feed(key: jax.Array, feed: Feed) -> np.ndarray:
    """Return the sketch of one block of simulations, or of blocks from all parts of a stream."""
    size = min(feed.most_rows, _SAMPLED_ROWS if feed.is_fresh else feed.count)
    block_count = 1 if feed.is_fresh else math.ceil(feed.count / size)
    indices = range(0, block_count, math.ceil(block_count / _STREAMED_BLOCKS))
    return np.sum([np.asarray(_sketch_block(key, feed.stages, feed.fetch(i, size))) for i in indices], 0)


def _sketch_sample(rows: Rows) -> jax.Array:
    """Sketch few of the generated rows, since rounding can flip a discrete choice in one of many."""
    stride = math.ceil(len(rows.z) / _SAMPLED_ROWS)
    return _sketch_arrays(jax.tree.map(lambda leaf: np.asarray(leaf)[::stride], (rows.z, rows.x)))


@functools.partial(jit, static_argnames="estimator")
def _replay_estimator(key: jax.Array, estimator: Estimator, stacked_params: Tree, rows: Rows) -> jax.Array:
    """Return the losses of a fixed batch. Weights are perturbed, since a zero layer would hide its inputs."""
    leaves, structure = jax.tree.flatten(stacked_params)
    params = [
        leaf[0] + _make_pattern(leaf[0], offset) / max(math.prod(leaf.shape[1:-1]), 4) ** 0.5
        for offset, leaf in enumerate(leaves)
    ]
    indices = rows.index(0, jnp.arange(_PROBE_ROWS))
    with jax.default_matmul_precision("highest"):
        losses = row_losses(key, estimator, jax.tree.unflatten(structure, params), rows, indices, _PROBE_ROWS)
    return jnp.arcsinh(losses)


@functools.partial(jit, static_argnames="optimizer")
def _replay_optimizer(optimizer: optax.GradientTransformation, stacked_params: Tree, steps: int) -> jax.Array:
    """Return the signed logarithms of the updates on fixed gradients, by step and by parameter array.

    The first half of the updates are consecutive, and the second half skip ahead to ``steps``. One pass
    has zero gradients, which isolates weight decay. In the other they grow from 1e-12 to 1e4, which
    exposes epsilons, moment decays and clipping thresholds.
    """
    leaves, structure = jax.tree.flatten(stacked_params)
    direction = jax.tree.unflatten(
        structure, [_make_pattern(leaf[0], i + 1) for i, leaf in enumerate(leaves)]
    )
    half = _PROBE_UPDATES // 2
    skipped_steps = jnp.maximum(steps - half - 1, 0) // half

    def update(carry: Tree, inputs: Tree) -> tuple[Tree, jax.Array]:
        (params, state, halfway_state), (index, scale) = carry, inputs
        halfway_state = jax.lax.cond(index == half, lambda: state, lambda: halfway_state)

        def advance_counter(leaf: jax.Array, halfway: jax.Array) -> jax.Array:
            # Optax keeps step counts as integer scalars. Each advances at its rate in the first half.
            if jnp.ndim(leaf) or not jnp.issubdtype(leaf.dtype, jnp.signedinteger):
                return leaf
            return leaf + jnp.where(index >= half, halfway * skipped_steps // half, 0).astype(leaf.dtype)

        def compute_loss(candidate: Tree) -> jax.Array:
            shift = optax.tree.sub(candidate, params)
            return 1 + optax.tree.vdot(gradients, shift) + optax.tree.vdot(shift, shift)

        gradients = jax.tree.map(lambda leaf: scale.astype(leaf.dtype) * leaf, direction)
        state = jax.tree.map(advance_counter, state, halfway_state)
        updates, state = optax.with_extra_args_support(optimizer).update(
            gradients, state, params, value=compute_loss(params), grad=gradients, value_fn=compute_loss
        )
        sizes = jnp.stack(jax.tree.leaves(jax.tree.map(jnp.vdot, updates, direction))).astype(float)
        logarithms = jnp.sign(sizes) * (jnp.log(jnp.abs(sizes) + 1e-30) - math.log(1e-30))
        return (optax.apply_updates(params, updates), state, halfway_state), jnp.nan_to_num(logarithms)

    def replay(scales: jax.Array) -> jax.Array:
        state = optimizer.init(direction)
        return jax.lax.scan(update, (direction, state, state), (jnp.arange(_PROBE_UPDATES), scales))[1]

    with jax.default_matmul_precision("highest"):
        logarithms = jax.lax.map(replay, np.outer([0, 1], np.logspace(-12, 4, _PROBE_UPDATES)))
    return jnp.concatenate([logarithms.mean(2).ravel(), logarithms.mean(1).ravel()])


def _describe_arrays(tree: Tree) -> list[str]:
    return [f"{leaf.dtype}{list(leaf.shape)}" for leaf in jax.tree.leaves(tree)]


def compute_fingerprint(
    key: jax.Array,
    estimator: Estimator,
    rows: Rows,
    plan: Plan,
    state: State,
    feed: Feed | None = None,
    renew: Callable[[Any], Rows] | None = None,
) -> Fingerprint:
    """Identify the arguments of `train`, in the user's terms. ``state`` is the one before the first step."""
    is_online, steps = feed is not None and feed.is_fresh, int(plan.checks * plan.check_every)
    # A function's address differs in every process.
    definition = re.sub(r" at 0x\w+|\s", "", repr(estimator))
    fingerprint: Fingerprint = [
        {"estimator, summary or effort": [definition], "ensemble size": len(state.count)},
        {"key": [np.asarray(jax.random.key_data(as_key(key))).tobytes().hex()]},
        {"use of a simulator": is_online, "use of a custom optimizer": plan.optimizer is not None},
        {"stream": feed is not None and not is_online},
        {"row count of the data": feed.count if feed else len(rows.z)},
        {"valid row count of the data": int(rows.num_valid)},
        {
            "steps": steps,
            "check_every": int(plan.check_every),
            "batch_size": plan.batch_size,
            "validation row count": int(rows.num_held_out),
            "patience": int(plan.patience),
            "averaging": float(plan.averaging),
        },
        {"data or its scaling (prior, proposal, adaptive_scaling)": _sketch_arrays(rows)},
        {"simulator or proposal" if is_online else "streamed data": feed and _sketch_feed(key, feed)},
        {"proposal": renew and _sketch_sample(renew(0))},
        {"parameter shapes of the estimator or summary": _describe_arrays(state.params)},
        {"output of the estimator or summary": _replay_estimator(key, estimator, state.params, rows)},
        {"state shapes of the optimizer": _describe_arrays(state.optimizer_state)},
        {
            # These values define the default optimizer, so it needs no replay.
            "optimizer": np.log1p(1e6 * np.array([plan.rate, plan.weight_decay, plan.muon, plan.evidence]))
            if plan.optimizer is None
            else _replay_optimizer(plan.optimizer, state.params, steps)
        },
    ]
    return [{name: np.asarray(value).tolist() for name, value in group.items()} for group in fingerprint]


def _is_match(saved: Any, current: Any) -> bool:
    if np.ndim(current) and np.asarray(current).dtype.kind == "f" and np.shape(saved) == np.shape(current):
        return np.allclose(saved, current, rtol=0, atol=_TOLERANCE, equal_nan=True)
    return saved == current


def find_changes(saved: Fingerprint, current: Fingerprint) -> list[str]:
    """Describe the changed entries of the first group that has any. Later changes may follow from them."""
    for saved_group, group in zip(saved, current, strict=True):
        if changes := [
            name if isinstance(value, list) else f"{name} (from {saved_group.get(name)} to {value})"
            for name, value in group.items()
            if not _is_match(saved_group.get(name), value)
        ]:
            return changes
    return []
