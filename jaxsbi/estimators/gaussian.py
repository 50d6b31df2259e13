"""A Gaussian whose mean, local scale and spectrum depend on x."""

from typing import Any

import flax.linen as nn
import jax

from jaxsbi.estimators.backbones import Frame, GridBackbone, VectorBackbone
from jaxsbi.estimators.base import Box, Estimator, Pace
from jaxsbi.estimators.grids import Grid
from jaxsbi.networks.layers import on_accelerator


class Gaussian(Estimator, kw_only=True):
    """One pass of a network gives the whole posterior. It is the residual model of `Latent`.

    Attributes:
        width: Units in each layer of an MLP, or channels at the finest level of a U-Net.
        convolutional: Use a U-Net where θ is a picture. If false, θ is always a vector.
    """

    width: int | None = None
    convolutional: bool = True

    most_parameters = 2**20
    is_reparameterised = True

    @property
    def takes_grids(self) -> bool:  # type: ignore[override]
        return self.convolutional

    @property
    def layers(self) -> int | None:
        """Residual blocks in the denoiser, if there is one."""
        return None

    @nn.nowrap
    def pace(self, on_grid: bool) -> Pace:
        return Pace.for_pictures(10) if on_grid else Pace(5e-3, 15, 128, None, 2000)

    @nn.nowrap
    def rows_per_chunk(self, dim: int, for_density: bool) -> int:
        return min(
            max(2 ** (21 if on_accelerator() else 15) // dim, 1), 2 ** (16 if on_accelerator() else 10)
        )

    @nn.compact
    def backbone(self, support: Box) -> Any:
        if isinstance(support, Grid):
            return GridBackbone(self.width or 32, self.layers or 1, name="backbone")
        return VectorBackbone(self.width or 64, self.layers or 3, name="backbone")

    def condition_on(self, x: Any, support: Box) -> Frame:
        return self.backbone(support).frame(x, support)

    def log_prob(self, z: jax.Array, x: Frame, support: Box) -> jax.Array:
        return x.log_prob(z, support)

    def loss(self, key: jax.Array, z: jax.Array, x: Frame, support: Box) -> jax.Array:
        return x.loss(z, support)

    def from_normal(self, noise: jax.Array, x: Frame, support: Box) -> jax.Array:
        """One flat draw for each row of standard normal noise."""
        return x.colour(noise, support).reshape(len(noise), -1)

    def sample(self, key: jax.Array, x: Frame, support: Box, n: int) -> jax.Array:
        return self.from_normal(jax.random.normal(key, (n, *support.shape)), x, support)
