import numpy as np
from flax import nnx
from helpers import KEY, save_and_load

from jaxsbi import Gaussian, Simulations, fit


class Encoder(nnx.Module):
    def __init__(self):
        self.linear = nnx.Linear(1, 4, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.linear(x).max(0)


def test_an_nnx_module_trains_as_a_summary_network_and_can_be_saved():
    """θ is the upper end of a uniform distribution, so its samples' maximum says far more than their mean."""
    rng, encoder = np.random.default_rng(0), Encoder()
    theta = rng.uniform(1, 2, 4064)
    x = theta[:, None, None] * rng.uniform(size=(4064, 50, 1))
    kernel = np.array(encoder.linear.kernel[...])
    posterior, _ = fit(KEY, Simulations(theta[64:], x[64:]), summary=encoder, estimator=Gaussian(width=16))
    samples = np.asarray(posterior.sample(KEY, x[:64], 100))
    assert np.std(samples.mean(1) - theta[:64]) < 0.045  # 0.08 from the mean and the std
    np.testing.assert_array_equal(encoder.linear.kernel[...], kernel)
    np.testing.assert_array_equal(save_and_load(posterior, [Encoder()]).sample(KEY, x[:64], 100), samples)
