"""Summary networks: one entry of x in, a short vector out. They train together with the estimator."""

import math
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxsbi.arrays import Shape, soft_clip
from jaxsbi.networks.checked import Checked
from jaxsbi.networks.layers import Block, Linear, to_patches


class Summary(Checked, kw_only=True):
    """A network of values with the shape ``(*positions, channels)``, and a mask over the positions.

    Attributes:
        outputs: The length of the summary.
        width: Units or channels in each layer.
    """

    outputs: int = 16
    width: int = 32

    bends: ClassVar[bool] = False  # whether its input is warped, or only standardised

    @property
    def position_axes(self) -> int:
        """How many leading axes of an entry share one scaling. The others are its channels."""
        raise NotImplementedError

    def head(self, pooled: jax.Array) -> jax.Array:
        return Linear(self.outputs)(Block(0)(Linear(2 * self.width)(pooled)))


def _mean(values: jax.Array, weights: jax.Array) -> jax.Array:
    axes = tuple(range(values.ndim - 1))
    return (values * weights).sum(axes) / jnp.maximum(weights.sum(), 1e-6)


class MLPSummary(Summary, kw_only=True):
    """For a long vector with no structure to share."""

    width: int = 64

    bends: ClassVar[bool] = True
    position_axes: ClassVar[int] = 0

    @nn.compact
    def __call__(self, values: jax.Array, mask: jax.Array) -> jax.Array:
        return self.head(values)


class SetSummary(Summary, kw_only=True):
    """For exchangeable trials along the first axis: a mean over embedded trials (Zaheer et al. 2017).

    Attributes:
        mask: The name of the entry of x that is true for real trials and false for padding. If x has no
            entry called ``"mask"``, the default takes every trial as real.
    """

    mask: str = "mask"

    bends: ClassVar[bool] = True
    position_axes: ClassVar[int] = 1

    @nn.compact
    def __call__(self, values: jax.Array, mask: jax.Array) -> jax.Array:
        first = Linear(self.width)(values)
        each = jnp.concatenate([first, nn.silu(Linear(self.width)(nn.silu(first) * (1 + first)))], -1)
        count = jnp.maximum(mask.sum(keepdims=True), 1.0)
        # A mean forgets how many trials there were, which sets the posterior's width.
        return self.head(jnp.concatenate([_mean(each, mask[:, None]), jnp.log(count) / 2 - 1, count**-0.5]))


class _Pyramid(Summary, kw_only=True):
    def pooled(self, values: jax.Array, mask: jax.Array, embedding: jax.Array | None = None) -> jax.Array:
        """Means and energies of filters at each scale, for texture; then the coarsest grid, for layout."""
        dims, stride = mask.ndim, 2 if mask.ndim > 1 else 4
        pooled: list[jax.Array] = []
        state, weights = values, mask[..., None]
        while not pooled or max(state.shape[:-1]) > 4:
            if pooled or math.prod(state.shape[:-1]) > 256:
                state = to_patches(state, stride, dims)
                weights = to_patches(weights, stride, dims).mean(-1, keepdims=True)
            state = Linear(self.width, dims)(state)
            energy = jnp.log(_mean(state**2, weights) + 1e-4) / 2
            state = (Block(dims)(state, embedding) if dims > 1 else nn.silu(state)) * weights
            pooled += [energy, _mean(nn.silu(state), weights)]
        return jnp.concatenate([*pooled, Linear(self.width, gain=0.1)(state.ravel())])


class SeriesSummary(_Pyramid, kw_only=True):
    """For evenly spaced steps along the first axis: convolutions, pooled at every time scale.

    Attributes:
        mask: As for `SetSummary`. It marks gaps, and the padding after a short series.
    """

    width: int = 16
    mask: str = "mask"

    position_axes: ClassVar[int] = 1

    @nn.compact
    def __call__(self, values: jax.Array, mask: jax.Array) -> jax.Array:
        # The estimator is told each channel's level and size anyway, so the filters see only its shape.
        centred = (values - _mean(values, mask[:, None])) * mask[:, None]
        shape = centred / jnp.sqrt(_mean(centred**2, mask[:, None]) + 1e-12)
        return self.head(self.pooled(jnp.concatenate([soft_clip(shape, 6.0), 1 - mask[:, None]], -1), mask))


class ConvSummary(_Pyramid, kw_only=True):
    """For pictures and volumes: residual convolutions, pooled at every scale.

    Attributes:
        dims: The leading axes that are space, 2 or 3. Any others are channels.
    """

    width: int = 16
    dims: int = 2

    @property
    def position_axes(self) -> int:
        return self.dims

    @nn.compact
    def __call__(self, values: jax.Array, mask: jax.Array, embedding: jax.Array | None = None) -> jax.Array:
        return self.head(self.pooled(values, mask, embedding))


def channels_last(network: Any, shape: Shape) -> Shape:
    """An entry's shape as ``(*positions, channels)``. A user's module has its channels on the last axis."""
    axes = network.position_axes if isinstance(network, Summary) else max(len(shape) - 1, 0)
    return (*shape[:axes], math.prod(shape[axes:]))
