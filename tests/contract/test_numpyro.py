"""A posterior inside a NumPyro model, on an exact estimator."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from analytic import make_posterior
from helpers import KEY, assert_moments
from numpyro.infer import MCMC, NUTS
from numpyro.infer.util import log_density
from scipy import stats

import jaxsbi
from jaxsbi import TailedUniform


@pytest.fixture(scope="module")
def square():
    """A uniform prior on [-1, 1]², a tailed proposal, and noise of std 0.1."""
    return make_posterior(TailedUniform(-1, 1), (2,), prior=dist.Uniform(-np.ones(2), 1.0))


@pytest.mark.computes
def test_posteriors_in_a_plate_are_the_priors_of_a_second_analysis(square):
    x, second = np.array([[0.0, 0.2], [1.0, -0.4]]), np.array([[0.1, 0.1], [1.0, -0.3]])

    def model():
        with numpyro.plate("case", 2):
            theta = numpyro.sample("theta", square.distribution(x))
            numpyro.sample("second", dist.Normal(theta, 0.1).to_event(1), obs=second)
        numpyro.sample("free", jaxsbi.TailedUniform(0.0, 1.0))

    # The normaliser's Monte Carlo loop must stay out of the sampler's program.
    at = {"theta": jnp.zeros((2, 2)), "free": 0.5}
    assert "random_bits" not in str(jax.make_jaxpr(lambda at: log_density(model, (), {}, at)[0])(at))
    chain = MCMC(NUTS(model), num_warmup=200, num_samples=1500, progress_bar=False)
    chain.run(KEY)
    mean, std = (x + second) / 2, 0.1 / 2**0.5
    exact = stats.truncnorm((-1 - mean) / std, (1 - mean) / std, mean, std)
    assert_moments(chain.get_samples()["theta"], exact.mean(), exact.std())
    assert np.mean(chain.get_samples()["free"] < 0) == pytest.approx(0.1, abs=0.04)


def test_sites_return_theta(square):
    assert numpyro.handlers.seed(square.sites, 0)("theta", [1.0, 0.2]).shape == (2,)
