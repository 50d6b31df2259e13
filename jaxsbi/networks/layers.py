"""Dense and convolutional layers on channels-last arrays with any leading batch axes."""

import itertools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxsbi.arrays import Shape, dot


def on_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def convolve_patches(values: jax.Array, kernel: jax.Array, dims: int) -> jax.Array:
    """A convolution as one matrix product. In a loop on a CPU, XLA's own trains 40 times slower."""
    sides = values.shape[-1 - dims : -1]
    padded = jnp.pad(values, [(0, 0)] * (values.ndim - 1 - dims) + [(1, 1)] * dims + [(0, 0)])
    windows = itertools.product(*([slice(i, i + side) for i in range(3)] for side in sides))
    return dot(jnp.concatenate([padded[..., *window, :] for window in windows], -1), kernel)


def convolve_natively(values: jax.Array, kernel: jax.Array, dims: int) -> jax.Array:
    """The same convolution, by the accelerator's library."""
    axes = "DHW"[-dims:]
    result = jax.lax.conv_general_dilated(
        values.reshape(-1, *values.shape[-1 - dims :]),
        kernel.reshape(*(3,) * dims, values.shape[-1], -1),
        (1,) * dims,
        "SAME",
        dimension_numbers=(f"N{axes}C", f"{axes}IO", f"N{axes}C"),
        precision="highest",
    )
    return result.reshape(*values.shape[:-1], -1)


class Linear(nn.Module):
    """A dense layer, or a 3-wide convolution over ``dims`` axes. It computes in its input's type."""

    outputs: int
    dims: int = 0
    gain: float = 1.0

    @nn.compact
    def __call__(self, values: jax.Array) -> jax.Array:
        scaled = nn.initializers.variance_scaling(self.gain**2, "fan_in", "uniform")
        shape = (3**self.dims * values.shape[-1], self.outputs)
        kernel = self.param("kernel", scaled if self.gain else nn.initializers.zeros, shape, jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, self.outputs, jnp.float32)
        kernel, bias = kernel.astype(values.dtype), bias.astype(values.dtype)
        if not self.dims:
            return dot(values, kernel) + bias
        return (convolve_natively if on_accelerator() else convolve_patches)(values, kernel, self.dims) + bias


def spread(vector: jax.Array, dims: int = 2) -> jax.Array:
    """Give a vector the axes that let it broadcast over a grid."""
    return jnp.expand_dims(vector, range(-1 - dims, -1))


class Block(nn.Module):
    """Two layers around a skip. An embedding scales and shifts what lies between them."""

    dims: int = 2

    @nn.compact
    def __call__(self, state: jax.Array, embedding: jax.Array | None = None) -> jax.Array:
        width = state.shape[-1]
        inner = Linear(width, self.dims)(nn.silu(state))
        if self.dims:  # keeps a deep stack from blowing up on inputs unlike those of training
            inner = inner * jax.lax.rsqrt(jnp.mean(inner**2, -1, keepdims=True) + 1.0)
        if embedding is not None:
            scale, shift = jnp.split(spread(Linear(2 * width, gain=0.5)(embedding), self.dims), 2, -1)
            inner = inner * (1 + scale) + shift
        return state + Linear(width, self.dims, gain=0.0)(nn.silu(inner))


def to_patches(values: jax.Array, side: int, dims: int = 2) -> jax.Array:
    """Fold each patch of ``side`` cells an axis into channels, after padding the far ends with zeros."""
    batch, sides = values.shape[: -1 - dims], values.shape[-1 - dims : -1]
    values = jnp.pad(values, [(0, 0)] * len(batch) + [(0, -length % side) for length in sides] + [(0, 0)])
    counts = [math.ceil(length / side) for length in sides]
    values = values.reshape(*batch, *(n for count in counts for n in (count, side)), -1)
    within = [len(batch) + 2 * axis + 1 for axis in range(dims)]
    return jnp.moveaxis(values, within, range(-1 - dims, -1)).reshape(*batch, *counts, -1)


def from_patches(values: jax.Array, side: int, sides: Shape) -> jax.Array:
    """The inverse of `to_patches`, for a picture with these two sides."""
    *batch, rows, columns, _ = values.shape
    values = values.reshape(*batch, rows, columns, side, side, -1).swapaxes(-4, -3)
    return values.reshape(*batch, rows * side, columns * side, -1)[..., : sides[0], : sides[1], :]


def aligned(image: jax.Array, sides: Shape) -> jax.Array:
    """A picture of the same ground on a grid with these sides. Finer detail goes into channels."""
    factor = max(round(min(image.shape[0] / sides[0], image.shape[1] / sides[1])), 1)
    resized = jax.image.resize(image, (factor * sides[0], factor * sides[1], image.shape[-1]), "linear")
    return to_patches(resized, factor)
