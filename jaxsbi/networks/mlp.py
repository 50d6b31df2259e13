"""Residual MLPs as plain arrays, so that many of them stack into a few tensors and compile once."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxsbi.arrays import Shape, dot

type Weights = dict[str, jax.Array]
type Activation = Callable[[jax.Array], jax.Array]


def init_mlp(key: jax.Array, inputs: int, width: int, depth: int, outputs: int, stack: Shape = ()) -> Weights:
    """Weights of ``depth`` residual layers between two linear ones. The output starts near zero.

    With no ``outputs``, the network ends at its last hidden layer.
    """
    layers = {"first": ((inputs, width), 1.0), "hidden": ((depth, width, width), 1.0)}
    if outputs:
        layers["last"] = ((width, outputs), 0.01)
    sizes = [math.prod(shape) for shape, _ in layers.values()]
    # One draw for all layers, since each call of the generator adds to the compile time.
    noise = jax.random.uniform(key, (*stack, sum(sizes)), minval=-1.0)
    weights = {}
    for (name, (shape, gain)), part in zip(
        layers.items(), jnp.split(noise, np.cumsum(sizes)[:-1], axis=-1), strict=True
    ):
        weights[name] = gain * math.sqrt(3 / shape[-2]) * part.reshape(*stack, *shape)
        weights[f"{name}_bias"] = jnp.zeros((*stack, *shape[:-2], shape[-1]))
    return weights


def on_vector(kernel: jax.Array, bias: jax.Array, vector: jax.Array) -> jax.Array:
    return dot(vector, kernel) + bias


def on_columns(kernel: jax.Array, bias: jax.Array, columns: jax.Array) -> jax.Array:
    """With one example a column. The bias may have a column for each too."""
    return dot(kernel.T, columns) + bias.reshape(len(bias), -1)


def mlp(
    weights: Weights, inputs: jax.Array, activation: Activation = jax.nn.silu, layer: Callable = on_vector
) -> jax.Array:
    """Apply one network to one vector, or to columns."""
    state = layer(weights["first"], weights["first_bias"], inputs)
    for kernel, bias in zip(weights["hidden"], weights["hidden_bias"], strict=True):
        state = state + layer(kernel, bias, activation(state))
    state = activation(state)
    return layer(weights["last"], weights["last_bias"], state) if "last" in weights else state


def masked(weights: Weights, ranks: jax.Array, num_ranks: int) -> Weights:
    """Cut connections so that each coordinate's outputs see only coordinates of lower rank.

    The inputs are the ranked coordinates, then a context that every output sees, the first rank's
    too. The outputs come coordinate by coordinate. This is MADE, of Germain et al. 2015.
    """
    (inputs, width), outputs = weights["first"].shape, weights["last"].shape[1]
    units = np.arange(width) * num_ranks // width
    input_ranks = jnp.pad(ranks, (0, inputs - len(ranks)), constant_values=-1)
    return weights | {
        "first": weights["first"] * (input_ranks[:, None] < units),
        "hidden": weights["hidden"] * (units[:, None] <= units),
        "last": weights["last"] * (units[:, None] <= jnp.repeat(ranks, outputs // len(ranks))),
    }
