"""The InfoVAE of Zhao et al. 2019, with the loss mean (θ − g(c))² + w_KL·KL + w_MMD·MMD².

KL is that of the encoder's Gaussian from N(0, I). MMD compares the batch's sampled codes with draws
of N(0, I), by a sum of inverse multiquadric kernels.
"""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxsbi.arrays import Shape, Tree, as_count, as_float, dot
from jaxsbi.estimators import Box, Estimator, Pace
from jaxsbi.networks.layers import Block, Linear, from_patches, to_patches

_KERNEL_SCALES = 10.0 ** np.linspace(-6, 6, 11)
_FIRST_LOG_VARIANCE = -8.0


def _kernel(one: jax.Array, others: jax.Array) -> jax.Array:
    distances = jnp.sum((one - others) ** 2, -1, keepdims=True)
    return (as_float(_KERNEL_SCALES) / (as_float(_KERNEL_SCALES) + distances)).sum(-1).mean()


def mmd_share(code: jax.Array, normal: jax.Array, codes: jax.Array, normals: jax.Array) -> jax.Array:
    """One example's term of MMD². Its mean over the batch is the whole."""
    return _kernel(code, codes) + _kernel(normal, normals) - 2 * _kernel(code, normals)


def shrinkage(grid: Shape, code: Shape) -> int:
    """How many of the picture's cells lie along the side of one of the code's."""
    for factor in range(1, max(grid[:2]) + 1):
        if all(math.ceil(side / factor) == small for side, small in zip(grid[:2], code[:2], strict=True)):
            return factor
    raise ValueError(
        f"A code's sides must be θ's, {grid[:2]}, over one whole number, rounded up; got {code[:2]}."
    )


class InfoVAE(Estimator):
    """A learnt code.

    Attributes:
        size: The length of a vector code, or ``(rows, columns, channels)`` of a spatial one.
        width: Units in each layer, or channels at the finest level.
        kl_weight, mmd_weight: In the paper's terms, 1 − α and α + λ − 1.
    """

    size: Any
    width: int | None = None
    kl_weight: float = 1e-6
    mmd_weight: float = 1e-3
    theta_shape: Shape = ()  # filled in by `fit_code`

    @property
    def shape(self) -> Shape:
        shape = tuple(as_count(side, "A code's size") for side in np.atleast_1d(self.size).tolist())
        if len(shape) > 3:
            raise ValueError(f"A code is a length, or (rows, columns, channels); got {self.size}.")
        return (*shape, 1) if len(shape) == 2 else shape

    @nn.nowrap
    def pace(self, on_grid: bool) -> Pace:
        return Pace.for_pictures(10) if on_grid else Pace(2e-3, 15, 128, 0.01, 1000)

    def setup(self) -> None:
        self.encoder: nn.Module
        self.decoder: nn.Module
        if len(self.shape) == 1:
            # It starts as PCA, and the networks learn only what that misses.
            self.axes = self.param("axes", nn.initializers.zeros, (math.prod(self.theta_shape), *self.shape))
            self.sd = self.param("sd", nn.initializers.ones, self.shape)
            self.encoder, self.decoder = (
                _Dense(outputs, self.width or 128)
                for outputs in (2 * self.shape[0], math.prod(self.theta_shape))
            )
        else:
            factor = shrinkage(self.theta_shape, self.shape)
            self.encoder = _Shrinking(2 * self.shape[2], self.width or 24, factor)
            self.decoder = _Growing(self.theta_shape, self.width or 24, factor)

    def compress(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The mean and the log-variance of the flat code."""
        spatial = len(self.shape) > 1
        mean, log_variance = jnp.split(self.encoder(z.reshape(self.theta_shape) if spatial else z), 2, -1)
        if not spatial:
            mean += dot(z, jax.lax.stop_gradient(self.axes / self.sd))
        return mean.ravel(), jnp.clip(log_variance.ravel() + _FIRST_LOG_VARIANCE, -20.0, 10.0)

    def expand(self, code: jax.Array) -> jax.Array:
        z = self.decoder(code.reshape(self.shape)).ravel()
        return z if len(self.shape) > 1 else z + dot(jax.lax.stop_gradient(self.axes * self.sd), code)

    def code_and_loss(self, key: jax.Array, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        mean, log_variance = self.compress(z)
        noise, normal = jax.random.normal(key, (2, len(mean)))
        code = mean + jnp.exp(log_variance / 2) * noise
        divergence = jnp.sum(mean**2 + jnp.exp(log_variance) - 1 - log_variance) / 2
        mismatch = (
            0.0 if self.is_initializing() else mmd_share(code, normal, *self.whole_batch((code, normal)))
        )
        error = jnp.mean((z - self.expand(code)) ** 2)
        return code, error + self.kl_weight * divergence + self.mmd_weight * mismatch

    def loss(self, key: jax.Array, z: jax.Array, x: Any, support: Box) -> jax.Array:
        return self.code_and_loss(key, z)[1]


class _Dense(nn.Module):
    outputs: int
    width: int

    @nn.compact
    def __call__(self, values: jax.Array) -> jax.Array:
        return Linear(self.outputs, gain=0.0)(nn.silu(Block(0)(Block(0)(Linear(self.width)(values)))))


def _strides(factor: int) -> list[int]:
    """Halve while that is possible. A large factor starts with a stride of four, to save work."""
    if factor % 2 or factor == 2:
        return [factor]
    first = 4 if factor % 8 == 0 else 2
    return [first, *_strides(factor // first)]


class _Shrinking(nn.Module):
    channels: int
    width: int
    factor: int

    @nn.compact
    def __call__(self, picture: jax.Array) -> jax.Array:
        state = picture
        for level, stride in enumerate(_strides(self.factor)):
            state = Block()(Linear((level + 1) * self.width)(to_patches(state, stride)))
        direct = Linear(self.channels)(to_patches(picture, self.factor))
        return direct + Linear(self.channels, gain=0.0)(nn.silu(state))


class _Growing(nn.Module):
    shape: Shape
    width: int
    factor: int

    @nn.compact
    def __call__(self, code: jax.Array) -> jax.Array:
        strides, channels = _strides(self.factor), self.shape[2]
        state = Linear(len(strides) * self.width, 2)(code)
        for level, stride in reversed(list(enumerate(strides))):
            outputs = Linear(stride**2 * (level * self.width or channels), gain=float(level > 0))(
                Block()(state)
            )
            state = from_patches(outputs, stride, tuple(stride * side for side in state.shape[:2]))
        direct = Linear(self.factor**2 * channels, 2, gain=0.1)(code)
        return state[: self.shape[0], : self.shape[1]] + from_patches(direct, self.factor, self.shape[:2])


class Autoencoder(struct.PyTreeNode):
    """A fitted `InfoVAE`."""

    network: InfoVAE = struct.field(pytree_node=False)
    params: Tree

    def encode(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        mean, log_variance = self.network.bind(self.params).compress(z)
        return mean, jnp.exp(log_variance / 2)

    def decode(self, code: jax.Array) -> jax.Array:
        return self.network.bind(self.params).expand(code)
