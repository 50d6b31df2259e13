"""Classifier two-sample tests (Lopez-Paz and Oquab 2017): can a model tell two sets of draws apart?"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxsbi.arrays import as_count, as_float, dot, map_in_chunks, require_key
from jaxsbi.compiling import jit
from jaxsbi.diagnostics.draws import apply_units, as_draws, fit_units, standardise
from jaxsbi.networks.mlp import Weights, init_mlp, mlp

_BATCH = 128
_EPOCHS = 30
_CHECKS = 10
_CHUNK_DRAWS = 2**15


def c2st(key: jax.Array, a: Any, b: Any, *, folds: int = 5) -> jax.Array:
    """The cross-validated accuracy of an MLP that tells ``a`` from ``b``: 0.5 is ideal, and 1 is worst.

    Args:
        key: Random key.
        a, b: Draws of shape ``(*batch, n, d)``. Batch axes broadcast, and each entry gets its own
            classifier. The larger set is thinned at random to the size of the smaller.
        folds: Classifiers for each comparison. Two are quicker, and a little less keen.
    """
    if not 2 <= as_count(folds, "folds") <= 10:
        raise ValueError(f"folds must lie between 2 and 10; got {folds}.")
    a, b = _read(key, a, b)
    units = fit_units(a.reshape(-1, a.shape[-1]), b)
    return _compare(key, apply_units(a, units), apply_units(b, units), _accuracy, (int(folds),))


def logistic_error_rate(key: jax.Array, a: Any, b: Any) -> jax.Array:
    """The score of "Don't Cut Corners": 0.5 is ideal, and **0 is worst**. Shapes are as for `c2st`.

    It is the error rate, on a random 30% of the draws, of a linear logistic regression with an L2
    penalty of C = 1 on unscaled values. So it depends on units, and sees a shift but not a wrong width.
    """
    return _compare(key, *_read(key, a, b), _logistic_error, ())


def _read(key: jax.Array, a: Any, b: Any) -> tuple[Any, Any]:
    require_key(key)
    a, b = as_draws(a, "a"), as_draws(b, "b")
    batches = zip(a.shape[-3::-1], b.shape[-3::-1], strict=False) if min(a.ndim, b.ndim) > 2 else ()
    if a.shape[-1] != b.shape[-1] or any(1 != ours != theirs != 1 for ours, theirs in batches):
        raise ValueError(f"a and b must match in all but their number of draws; got {a.shape} and {b.shape}.")
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        offset = np.median(a, axis=-2, keepdims=True)  # float32 might not resolve what lies beside it
        return a - offset, b - offset
    return a, b


@functools.partial(jit, static_argnames=("score", "options"))
def _compare(key: jax.Array, a: jax.Array, b: jax.Array, score: Callable, options: tuple) -> jax.Array:
    batch, n = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2]), min(a.shape[-2], b.shape[-2])

    def compare_one(inputs: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
        key, *sides = inputs
        score_key, *order_keys = jax.random.split(key, 3)
        chosen = [jax.random.permutation(k, side)[:n] for k, side in zip(order_keys, sides, strict=True)]
        # Rows alternate between the classes, so that every stretch of them is balanced.
        value = score(score_key, jnp.stack(chosen, 1).reshape(2 * n, -1), jnp.arange(2 * n) % 2, *options)
        return jnp.where(jnp.isfinite(sides[0]).all() & jnp.isfinite(sides[1]).all(), value, jnp.nan)

    rows = [jnp.broadcast_to(as_float(s), batch + s.shape[-2:]).reshape(-1, *s.shape[-2:]) for s in (a, b)]
    keys = jax.random.split(key, math.prod(batch))
    return map_in_chunks(compare_one, (keys, *rows), max(_CHUNK_DRAWS // (8 * n), 1)).reshape(batch)


def _accuracy(key: jax.Array, points: jax.Array, labels: jax.Array, folds: int) -> jax.Array:
    points, size = standardise(points), len(points) // folds

    def fold(inputs: tuple[jax.Array, jax.Array]) -> jax.Array:
        key, first = inputs
        rolled, truth = jnp.roll(points, -first, axis=0), jnp.roll(labels, -first)
        weights = _train_classifier(key, rolled[size:], truth[size:])
        return jnp.mean((_logits(weights, rolled[:size]) > 0) == truth[:size])

    return jax.lax.map(fold, (jax.random.split(key, folds), size * jnp.arange(folds))).mean()


def _logits(weights: Weights, points: jax.Array) -> jax.Array:
    return mlp(weights, points, jax.nn.relu)[:, 0]


def _train_classifier(key: jax.Array, points: jax.Array, labels: jax.Array) -> Weights:
    """The weights that did best on a held-out tenth of the rows."""
    held_out, dim = max(len(points) // 10, 2), points.shape[1]
    count = len(points) - held_out
    steps = int(np.clip(_EPOCHS * count / _BATCH, 200, 6000)) // _CHECKS
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, steps * _CHECKS))

    def loss(weights: Weights, rows: jax.Array) -> jax.Array:
        return optax.sigmoid_binary_cross_entropy(_logits(weights, points[rows]), labels[rows]).mean()

    def take_step(i: jax.Array, state: tuple) -> tuple:
        gradients = jax.grad(loss)(state[0], held_out + (i * _BATCH + jnp.arange(_BATCH)) % count)
        updates, optimizer_state = optimizer.update(gradients, state[1])
        return optax.apply_updates(state[0], updates), optimizer_state

    def train_and_check(state: tuple, check: jax.Array) -> tuple[tuple, tuple]:
        state = jax.lax.fori_loop(0, steps, lambda i, state: take_step(check * steps + i, state), state)
        return state, (state[0], loss(state[0], jnp.arange(held_out)))

    start = init_mlp(key, dim, int(np.clip(10 * dim, 32, 128)), 1, 1)
    candidates, losses = jax.lax.scan(train_and_check, (start, optimizer.init(start)), jnp.arange(_CHECKS))[1]
    return jax.tree.map(lambda leaf: leaf[losses.argmin()], candidates)


def _logistic_error(key: jax.Array, points: jax.Array, labels: jax.Array) -> jax.Array:
    order, size = jax.random.permutation(key, len(points)), round(0.3 * len(points))
    design, labels = (
        jnp.pad(points - points.mean(0), ((0, 0), (1, 0)), constant_values=1.0)[order],
        labels[order],
    )
    penalty = jnp.ones(design.shape[1]).at[0].set(1e-6)  # the intercept is free

    def newton_step(_: int, slopes: jax.Array) -> jax.Array:
        chance = jax.nn.sigmoid(dot(design[size:], slopes))
        gradient = dot(chance - labels[size:], design[size:]) + penalty * slopes
        curvature = dot(design[size:].T * (chance * (1 - chance)), design[size:]) + jnp.diag(penalty)
        return slopes - jnp.linalg.solve(curvature, gradient)

    slopes = jax.lax.fori_loop(0, 12, newton_step, jnp.zeros(design.shape[1]))
    return jnp.mean((dot(design[:size], slopes) > 0) != labels[:size])
