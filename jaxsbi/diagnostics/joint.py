"""Can a classifier tell (true θ, x) from (a draw at x, x)? This needs no reference posterior."""

import functools
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct

from jaxsbi.arrays import Shape, Tree, as_arrays, as_float, is_traced, map_in_chunks, require_key, soft_clip
from jaxsbi.compiling import jit
from jaxsbi.diagnostics.draws import MIN_DRAWS, standardise
from jaxsbi.estimators import Box, Estimator, Pace, Scene
from jaxsbi.estimators.grids import grid_shape, picture_shape
from jaxsbi.layout import Layout
from jaxsbi.networks.layers import Block, Linear, aligned
from jaxsbi.networks.summaries import ConvSummary
from jaxsbi.training import Rows, Training, train
from jaxsbi.training.wide import Units

_TEST_SHARE = 0.3


class Contrast(struct.PyTreeNode):
    """On cases that the classifier never saw: its accuracy, and its mean logit for the true θ."""

    accuracy: jax.Array
    divergence: jax.Array


class _Classifier(Estimator):
    """Its z is a case's true θ and its draw, so the two never part."""

    grid: Shape | None

    @nn.nowrap
    def pace(self, on_grid: bool) -> Pace:
        return Pace(3e-3, 15, 16, 0.01, 256) if on_grid else Pace(5e-3, 30, 128, 0.1, 2000)

    @nn.compact
    def logits(self, pair: jax.Array, x: Scene) -> jax.Array:
        embedding = nn.silu(Linear(32)(x.vector))
        if self.grid is None:
            state = Linear(64)(pair.reshape(2, -1)) + Linear(64)(x.vector)
            return Linear(1, gain=0.0)(nn.silu(Block(0)(Block(0)(state, embedding), embedding)))[:, 0]
        network, beside = ConvSummary(outputs=32), [aligned(image, self.grid[:2]) for image in x.images]

        def look(picture: jax.Array) -> jax.Array:
            return network(jnp.concatenate([picture, *beside], -1), jnp.ones(picture.shape[:2]), embedding)

        return Linear(1, gain=0.0)(nn.silu(Block(0)(jax.vmap(look)(pair.reshape(2, *self.grid)), embedding)))[
            :, 0
        ]

    def loss(self, key: jax.Array, z: jax.Array, x: Scene, support: Box) -> jax.Array:
        true, drawn = self.logits(z, x)
        return (nn.softplus(-true) + nn.softplus(drawn)) / 2


def joint_c2st(key: jax.Array, truth: Any, draws: Any, x: Any = None) -> jax.Array:
    """The accuracy on a held-out 30% of the cases: 0.5 is ideal, and 1 is worst.

    Args:
        key: Random key.
        truth: The θ that made each observation, along the first axis.
        draws: One draw at each observation, in the same shape. Pictures get a convolutional classifier.
        x: The observations. Without them, a posterior that ignores the data would pass.
    """
    return contrast(key, truth, draws, x).accuracy


def contrast(key: jax.Array, truth: Any, draws: Any, x: Any = None) -> Contrast:
    """`joint_c2st`, with an estimate of the KL divergence of the draws from the truth, in nats."""
    require_key(key)
    layout = Layout.of("draws", as_arrays(truth, "truth"))
    pair = layout.flatten(truth), layout.flatten(draws)
    leaves = [] if x is None else jax.tree.leaves(as_arrays(x, "x"))
    lengths = {array.shape[:-1] for array in pair} | {leaf.shape[:1] for leaf in leaves}
    if len(lengths) > 1 or len(pair[0]) < MIN_DRAWS:
        raise ValueError(
            f"truth, draws and x need one row a case, and {MIN_DRAWS} or more; got {sorted(lengths)}."
        )
    if not is_traced((pair, leaves)) and not all(jnp.isfinite(array).all() for array in (*pair, *leaves)):
        raise ValueError("truth, draws or x holds NaN or infinity.")
    classifier, (order_key, training_key) = _Classifier(picture_shape(layout)), jax.random.split(key)
    count = len(pair[0]) - round(_TEST_SHARE * len(pair[0]))
    plan = Training().plan(count, layout.size, classifier.pace(classifier.grid is not None))
    rows = _as_rows(order_key, pair, leaves, classifier.grid, plan.most_held_out, count)
    return _score(classifier, train(training_key, classifier, rows, plan).params, rows, count)


def _scaled(rows: jax.Array, grid: Shape | None) -> jax.Array:
    if grid is None:
        return standardise(rows)
    units = Units.fit(rows, grid)
    return soft_clip((rows - units.mean) / units.sd, 6.0)


@functools.partial(jit, static_argnames="grid")
def _as_rows(
    key: jax.Array, pair: tuple, leaves: list, grid: Shape | None, held_out: int, count: int
) -> Rows:
    """Shuffled, with the test cases after the ``count`` that training sees."""
    order, nothing = jax.random.permutation(key, len(pair[0])), jnp.zeros(0)
    both = as_float(jnp.stack(pair, 1))[order]
    columns = [jnp.ones((len(both), 1))]
    images: list[jax.Array] = []
    for leaf in leaves:
        shape = grid_shape(leaf.shape[1:]) if grid else None
        scaled = _scaled(as_float(leaf)[order].reshape(len(leaf), -1), shape)
        (images if shape else columns).append(scaled.reshape(len(leaf), *shape or (-1,)))
    z = _scaled(both.reshape(2 * len(both), -1), grid).reshape(len(both), -1)
    x = Scene(jnp.concatenate(columns, 1), images=tuple(images))
    return Rows(z, x, Box(nothing, nothing, None), jnp.asarray(held_out), jnp.asarray(count))


@functools.partial(jit, static_argnames=("classifier", "count"))
def _score(classifier: _Classifier, params: Tree, rows: Rows, count: int) -> Contrast:
    model = classifier.bind(jax.tree.map(lambda leaf: leaf[0], params))
    at_a_time = math.ceil(2**17 / rows.z.shape[1])
    logits = map_in_chunks(
        lambda i: model.logits(*rows.example(i)[:2]), jnp.arange(count, len(rows.z)), at_a_time
    )
    accuracy = jnp.mean((logits > 0) == jnp.array([True, False]))
    return Contrast(jnp.where(jnp.isfinite(rows.z).all(), accuracy, jnp.nan), logits[:, 0].mean())
