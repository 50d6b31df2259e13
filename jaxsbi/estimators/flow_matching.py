"""Flow matching (Lipman et al. 2023) on the straight path y = (1 − t)·z + t·e."""

import jax
import numpy as np

from jaxsbi.estimators.denoising import Denoising


class FlowMatching(Denoising, kw_only=True):
    """Learns the velocity e − z, at times that favour the data's end of the path.

    Attributes:
        steps: Network calls for each draw. `Posterior.with_steps` changes it after training.
        width: Units in each layer of an MLP, or channels at the finest level of a U-Net.
        depth: Residual blocks in the MLP, or at each level of the U-Net.
        convolutional: Use a U-Net where θ is a picture. If false, θ is always a vector.
        gaussian: Learn a Gaussian first, and denoise only what it leaves. If false, the path starts from
            plain white noise.
        mixed_precision: Run the denoiser in bfloat16, except for densities. By default, on accelerators.
    """

    def training_noise(self, quantile: jax.Array) -> jax.Array:
        signal = quantile**0.5  # t has the density 2(1 − t)
        return (1 - signal) / signal

    def solver_noise(self, steps: int) -> np.ndarray:
        time = np.linspace(1, 0, steps + 1) ** 1.5
        return time / np.maximum(1 - time, 1e-6)

    def weight(self, noise: jax.Array) -> jax.Array:
        """An error in F is this much larger in the squared velocity."""
        return (1 + noise) ** 2 / (1 + noise**2)
