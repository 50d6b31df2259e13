import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, assert_moments, record_compilations
from numpyro.distributions import constraints
from scipy import stats

from jaxsbi import nuts


def test_correlated_gaussians_in_extreme_units_at_several_observations():
    unit, precision = np.array([1e-9, 1e6], np.float32), np.linalg.inv([[1, 0.95], [0.95, 1]])

    def log_density(theta, x):
        return -(theta / unit - x) @ precision @ (theta / unit - x) / 2

    x = np.array([[0.0, 0.0], [3.0, -2.0], [10.0, 10.0]])
    batched_samples, info = jax.device_get(nuts(KEY, log_density, [0, 0], observations=x))
    assert batched_samples.shape == (3, 4000, 2)
    assert info.converged.all()
    assert np.all(info.ess > 1000)
    for samples, mean in zip(batched_samples / unit, x, strict=True):
        assert_moments(samples, mean, 1.0)
        assert np.corrcoef(samples.T)[0, 1] == pytest.approx(0.95, abs=0.01)
    with record_compilations() as compilations:
        nuts(KEY, log_density, [0, 0], observations=x + 1)
    assert not compilations


def test_constrained_supports_under_jit():
    distributions = {
        "rate": dist.Gamma(2.0, 3.0),
        "fraction": dist.Beta(1.0, 4.0),
        "mixture": dist.Dirichlet(np.array([2.0, 3, 5])),
    }
    position = {"rate": 1, "fraction": 0.5, "mixture": np.ones(3) / 3}
    support = distributions | {"rate": constraints.positive}

    def log_density(theta):
        return sum(distribution.log_prob(theta[name]) for name, distribution in distributions.items())

    run_nuts = jax.jit(lambda key: nuts(key, log_density, position, support=support))
    samples, info = jax.device_get(run_nuts(KEY))
    assert info.converged
    assert info.rhat["mixture"].shape == (3,)
    expected = {
        "rate": stats.gamma(2, scale=1 / 3),
        "fraction": stats.beta(1, 4),
        "mixture": stats.beta(2, 8),
    }
    for name, marginal in expected.items():
        assert stats.kstest(samples[name].reshape(4000, -1)[:, 0], marginal.cdf).statistic < 0.04


def test_chains_in_separate_modes_fail_rhat():
    with pytest.warns(UserWarning, match="not converged"):
        _, info = nuts(KEY, lambda theta: -((jnp.abs(theta) - 10) ** 2), 0.0, num_chains=8)
    assert info.rhat > 1.1
