"""Diffusion on the path y = z + σ·e, with the noise levels and loss of EDM (Karras et al. 2022)."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri

from jaxsbi.estimators.denoising import Denoising


class Diffusion(Denoising, kw_only=True):
    """Learns to denoise at log-normal levels of noise. The attributes are as for `FlowMatching`."""

    def training_noise(self, quantile: jax.Array) -> jax.Array:
        return jnp.exp(1.2 * ndtri(quantile) - 1.2)

    def solver_noise(self, steps: int) -> np.ndarray:
        # EDM starts at 80. The mean and variance are already right here, so 10 is as good as pure noise.
        return np.append(np.linspace(10 ** (1 / 7), 0.002 ** (1 / 7), steps + 1)[:-1] ** 7, 0.0)
