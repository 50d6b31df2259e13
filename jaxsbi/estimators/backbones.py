"""The networks of `Gaussian`, `FlowMatching` and `Diffusion`: MLPs for vectors, U-Nets for grids.

``frame`` reads x once, and gives a Gaussian that roughly fits the posterior. ``__call__`` is the
denoiser, which works in that Gaussian's whitened modes.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxsbi.arrays import as_float, dot, soft_clip
from jaxsbi.estimators.base import Box
from jaxsbi.estimators.grids import Grid, Scene
from jaxsbi.networks.layers import Block, Linear, aligned, from_patches, to_patches
from jaxsbi.networks.unet import UNet

_EMBEDDING = 64
_SPECTRA = 8  # shapes that a spectrum can mix as x varies


class Frame(struct.PyTreeNode):
    """The Gaussian z = mean + scale·from_modes(sd·(u + shift)), for standard normal u.

    ``scale`` varies from place to place, and ``sd`` from mode to mode. ``features`` is for the denoiser.
    """

    mean: jax.Array
    log_scale: jax.Array
    log_sd: jax.Array
    shift: jax.Array
    features: Any

    def whiten(self, z: jax.Array, support: Box) -> tuple[jax.Array, jax.Array]:
        """u, and the log-determinant of ∂u/∂z."""
        modes = support.to_modes((z.reshape(support.shape) - self.mean) * jnp.exp(-self.log_scale))
        log_determinant = -jnp.broadcast_to(self.log_scale + self.log_sd, support.shape).sum()
        return modes * jnp.exp(-self.log_sd) - self.shift, log_determinant

    def colour(self, u: jax.Array, support: Box) -> jax.Array:
        """z in the support's shape. u may have batch axes."""
        return self.mean + jnp.exp(self.log_scale) * support.from_modes(
            jnp.exp(self.log_sd) * (u + self.shift)
        )

    def log_prob(self, z: jax.Array, support: Box) -> jax.Array:
        u, log_determinant = self.whiten(z, support)
        return jax.scipy.stats.norm.logpdf(u).sum() + log_determinant

    def loss(self, z: jax.Array, support: Box) -> jax.Array:
        """Maximum likelihood. On a grid the mean is fitted by least squares, which is better conditioned."""
        if not isinstance(support, Grid):
            return -self.log_prob(z, support)
        squares = jnp.mean((z.reshape(support.shape) - self.mean) ** 2)
        by_squares = support.dim / 2 * jnp.log(squares + 1e-6)
        held = self.replace(mean=jax.lax.stop_gradient(self.mean))
        return by_squares - jax.lax.stop_gradient(by_squares) - held.log_prob(z, support)

    def without_gaussian(self) -> Frame:
        zero = jnp.zeros(())
        return Frame(zero, zero, zero, zero, self.features)


def _bounded(values: jax.Array, limit: float = 6.0) -> jax.Array:
    return limit * jnp.tanh(values / limit)


class VectorBackbone(nn.Module):
    """Residual MLPs."""

    width: int
    depth: int

    @nn.compact
    def frame(self, x: jax.Array, support: Box) -> Frame:
        state = Linear(self.width, name="read")(x)
        for i in range(2):
            state = Block(0, name=f"read{i}")(state)
        state = nn.silu(state)
        mean, log_scale = jnp.split(Linear(2 * support.dim, gain=0.0, name="gaussian")(state), 2)
        return Frame(mean, _bounded(log_scale), jnp.zeros(()), jnp.zeros(()), state)

    @nn.compact
    def __call__(
        self, noisy: jax.Array, estimate: jax.Array, time: jax.Array, features: Any, support: Box
    ) -> jax.Array:
        timing = nn.silu(Linear(self.width // 2)(time))
        embedding = jnp.broadcast_to(Linear(self.width // 2)(features), timing.shape)
        embedding = jnp.concatenate([timing, embedding], -1)
        state = Linear(self.width)(jnp.concatenate([noisy, estimate], -1)) + Linear(self.width)(features)
        for _ in range(self.depth):
            state = Block(0)(state, embedding)
        # The skip lets a network narrower than θ shrink noise in every direction.
        skip = Linear(noisy.shape[-1], gain=0.0)(timing)
        return Linear(noisy.shape[-1], gain=0.0)(nn.silu(state)) + skip * noisy


def _patch_side(grid: Grid) -> int:
    """Convolutions run on patches, where the channels are enough to keep a processor busy."""
    side = max(grid.shape[:2])
    return 1 if side <= 8 else 2 if side <= 32 else 4


def _places(rows: int, columns: int) -> jax.Array:
    """Smooth functions of position, so that a field need not be stationary."""
    places = np.stack(np.meshgrid(np.linspace(0, 1, rows), np.linspace(0, 1, columns), indexing="ij"), -1)
    return as_float(np.cos(np.pi * places[..., None] * np.arange(1, 4)).reshape(rows, columns, -1))


def _mode_features(grid: Grid) -> jax.Array:
    row, column, channel = np.indices(grid.shape)
    fixed = [row / grid.shape[0], column / grid.shape[1], channel / grid.shape[2]]
    fixed.append(np.log(np.hypot((row + 1) // 2, (column + 1) // 2) + 0.1) - np.log(grid.shape[0] / 4))
    return jnp.stack([*map(as_float, fixed), soft_clip(grid.log_sd, 3.0)], -1)


class GridBackbone(nn.Module):
    """One U-Net reads the pictures in x, and another denoises."""

    width: int
    depth: int

    @nn.compact
    def frame(self, x: Scene, grid: Grid) -> Frame:
        side, (*sides, channels) = _patch_side(grid), grid.shape
        embedding = nn.silu(Block(0, name="embed")(Linear(_EMBEDDING, name="vector")(x.vector)))
        assert x.guess is not None
        pictures = [
            soft_clip(x.guess.reshape(grid.shape), 6.0),
            *(aligned(one, (*sides,)) for one in x.images),
        ]
        patches = to_patches(jnp.concatenate(pictures, -1), side)
        patches = jnp.concatenate([patches, _places(*patches.shape[:2])], -1)
        # With no picture to read, a few neighbours say enough. This runs for each draw of a residual.
        width, read = (self.width, UNet) if x.images else (max(self.width // 2, 16), Block)
        state = nn.silu(read(name="read")(Linear(width, name="stem")(patches), embedding))

        def picture(name: str, channels: int) -> jax.Array:
            return from_patches(Linear(side**2 * channels, gain=0.0, name=name)(state), side, (*sides,))

        spectra = Linear(_SPECTRA, name="spectra")(nn.silu(Linear(32, name="modes")(_mode_features(grid))))
        pooled = jnp.concatenate([embedding, state.mean((0, 1))])
        mix = Linear(_SPECTRA + 1, gain=0.0, name="mix")(pooled)
        return Frame(
            picture("mean", channels) if x.images else jnp.zeros(()),
            _bounded(picture("scale", 1), 3.0),
            grid.log_sd + _bounded(dot(spectra, mix[1:]) + mix[0]),
            grid.to_modes(picture("shift", channels)),
            (embedding, state),
        )

    @nn.compact
    def __call__(
        self, noisy: jax.Array, estimate: jax.Array, time: jax.Array, features: Any, grid: Grid
    ) -> jax.Array:
        side, (embedding, read) = _patch_side(grid), features
        embedding = nn.silu(Linear(_EMBEDDING)(time) + Linear(_EMBEDDING)(embedding))
        patches = to_patches(jnp.concatenate([noisy, estimate], -1), side)
        state = nn.silu(UNet(self.depth)(Linear(self.width)(patches) + Linear(self.width)(read), embedding))
        outputs = Linear(side**2 * grid.shape[-1], gain=0.0)(state)
        skip = Linear(grid.shape[-1], gain=0.0)(embedding)[..., None, None, :]
        return from_patches(outputs, side, grid.shape[:2]) + skip * noisy
