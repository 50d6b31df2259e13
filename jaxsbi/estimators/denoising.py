"""What flow matching and diffusion share: a denoiser of y = a·z + s·e, and its probability-flow ODE.

EDM's preconditioning (Karras et al. 2022) is the best denoiser of a unit Gaussian, plus a network. Here
the Gaussian is learnt, and depends on x. In its whitened modes u, whose relative sds are ρ, the noisy
value is w = cos φ·u + sin φ·e, with tan φ = s/(aρ). The network F regresses on cos φ·e − sin φ·u, and
the ODE is dw/dφ = F. A Gaussian posterior has F = 0, so the steps are spent on the rest of its shape.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxsbi.arrays import as_float, map_in_chunks, soft_clip
from jaxsbi.estimators.backbones import Frame
from jaxsbi.estimators.base import Box, Pace
from jaxsbi.estimators.gaussian import Gaussian
from jaxsbi.estimators.grids import Grid
from jaxsbi.networks.layers import on_accelerator

MOST_FOR_DENSITY = 1024
_DENSITY_STEPS = 64
_NOISES = 4  # for each example of a vector; they share one reading of x


class Denoising(Gaussian, kw_only=True):
    """A family supplies its noise levels, as the ratio s/a, and the weight of each in the loss."""

    steps: int = 16
    depth: int | None = None
    gaussian: bool = True
    mixed_precision: bool | None = None

    def training_noise(self, quantile: jax.Array) -> jax.Array:
        raise NotImplementedError

    def solver_noise(self, steps: int) -> np.ndarray:
        """``steps + 1`` levels that fall to zero."""
        raise NotImplementedError

    def weight(self, noise: jax.Array) -> jax.Array:
        return jnp.ones_like(noise)

    @property
    def layers(self) -> int | None:
        return self.depth

    @nn.nowrap
    def pace(self, on_grid: bool) -> Pace:
        return Pace.for_pictures(20) if on_grid else Pace(1e-2, 60, 128, None, 2000)

    @nn.nowrap
    def rows_per_chunk(self, dim: int, for_density: bool) -> int:
        return max(super().rows_per_chunk(dim, for_density) // (dim if for_density else 1), 1)

    @nn.nowrap
    def with_steps(self, steps: int) -> Denoising:
        return self.clone(steps=steps)

    def condition_on(self, x: jax.Array, support: Box) -> Frame:
        frame = super().condition_on(x, support)
        return frame if self.gaussian else frame.without_gaussian()

    def _angles(self, noise: jax.Array, frame: Frame, support: Box) -> jax.Array:
        """φ of each mode, at each noise level."""
        sd = jnp.exp(frame.log_sd)
        return jnp.arctan2(
            noise.reshape(noise.shape + (1,) * len(support.shape)), sd / jnp.sqrt(jnp.mean(sd**2))
        )

    def _slope(
        self, w: jax.Array, noise: jax.Array, frame: Frame, support: Box, exact: bool = False
    ) -> jax.Array:
        """F, for a batch of w, at one noise level or at one each."""
        estimate = frame.colour(jnp.cos(self._angles(noise, frame, support)) * w, support)
        level = jnp.log(jnp.clip(noise, 1e-3, 30.0))[..., None] / 4
        phases = level * as_float([2, 4, 8])
        time = jnp.concatenate([level, jnp.sin(phases), jnp.cos(phases)], -1)
        inputs = soft_clip(support.from_modes(w), 6.0), soft_clip(estimate, 6.0), time, frame.features
        if not exact and (on_accelerator() if self.mixed_precision is None else self.mixed_precision):
            inputs = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), inputs)
        return support.to_modes(self.backbone(support)(*inputs, support).astype(w.dtype))

    def loss(self, key: jax.Array, z: jax.Array, x: Frame, support: Box) -> jax.Array:
        count, (level_key, noise_key) = 1 if isinstance(support, Grid) else _NOISES, jax.random.split(key)
        quantiles = (jnp.arange(count) + jax.random.uniform(level_key, (count,))) / count
        noise = self.training_noise(jnp.clip(quantiles, 1e-6, 1 - 1e-6))
        # The Gaussian learns from its own likelihood. The denoiser would gain by making it worse.
        frame = jax.lax.stop_gradient(x).replace(features=x.features)
        u, e = frame.whiten(z, support)[0], jax.random.normal(noise_key, (count, *support.shape))
        angles = self._angles(noise, frame, support)
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        slope, target = self._slope(cos * u + sin * e, noise, frame, support), cos * e - sin * u
        # The squared error less that of F = 0. The whole error would let validation favour a Gaussian
        # that is too wide, whose targets are small.
        errors = (slope * (slope / 2 - target)).reshape(count, -1).sum(1)
        denoising = jnp.mean(self.weight(noise) * errors)
        return denoising + (x.loss(z, support) if self.gaussian else 0.0)

    def _solve(
        self, w: jax.Array, levels: np.ndarray, frame: Frame, support: Box, exact: bool = False
    ) -> jax.Array:
        """Heun's method, reusing each corrector's slope as the next predictor's: one network call a step."""

        @jax.checkpoint
        def step(carry: tuple, levels: jax.Array) -> tuple[tuple, None]:
            predicted, last_slope = carry
            before, now, after = self._angles(levels, frame, support)
            slope = self._slope(predicted, levels[1], frame, support, exact)
            return (
                predicted + (now - before) / 2 * (slope - last_slope) + (after - now) * slope,
                slope,
            ), None

        triples = np.stack([np.append(levels[0], levels[:-2]), levels[:-1], levels[1:]], 1)
        return jax.lax.scan(step, (w, jnp.zeros_like(w)), as_float(triples))[0][0]

    def from_normal(self, noise: jax.Array, x: Frame, support: Box) -> jax.Array:
        return super().from_normal(self._solve(noise, self.solver_noise(self.steps), x, support), x, support)

    def log_prob(self, z: jax.Array, x: Frame, support: Box) -> jax.Array:
        """By the exact Jacobian of the solved ODE, so that it is normalised whatever the solver's error."""
        if support.dim > MOST_FOR_DENSITY:
            raise NotImplementedError(
                f"{type(self).__name__} has a density for at most {MOST_FOR_DENSITY:,} parameters."
            )
        u, log_determinant = x.whiten(z, support)

        def to_noise(u: jax.Array) -> jax.Array:
            levels = self.solver_noise(_DENSITY_STEPS)[::-1]
            return self._solve(u.reshape(support.shape), levels, x, support, exact=True).ravel()

        noise, jacobian = map_in_chunks(
            lambda row: jax.jvp(to_noise, (u.ravel(),), (row,)), jnp.eye(u.size), 64
        )
        return jax.scipy.stats.norm.logpdf(noise[0]).sum() + jnp.linalg.slogdet(jacobian)[1] + log_determinant
