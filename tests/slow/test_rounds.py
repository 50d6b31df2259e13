import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, add_noise, assert_moments, assert_round_trip
from scipy import stats

import jaxsbi


def test_rounds_close_in_on_a_small_part_of_the_prior_and_keep_every_run():
    prior, x = dist.Uniform(np.full(2, -20.0), 20.0), np.array([20.0, 3.0])
    posterior, info = jaxsbi.fit_rounds(
        KEY, prior, add_noise, x, 8000, rounds=2, estimator=jaxsbi.AutoregressiveMixture()
    )
    assert len(info.data) == 8000
    assert_round_trip([posterior, info.fit])
    later = info.data.theta[4000:]
    square = np.random.default_rng(0).uniform(-20, 20, (200_000, 2))
    inside = square[np.isfinite(jax.jit(type(posterior.prior).log_prob)(posterior.prior, square))]
    assert info.prior_mass[1] == pytest.approx(len(inside) / 200_000, rel=0.08)
    assert info.prior_mass[1] < 0.03
    assert_moments(later, inside.mean(0), inside.std(0))
    assert_moments(posterior.sample(KEY, x, 2000), [19.92, 3.0], [0.06, 0.1])


@pytest.mark.computes
def test_four_default_rounds_are_nested_and_find_both_modes():
    def simulate_square(key, theta):
        return add_noise(key, jnp.stack([theta[0] ** 2, theta[1]]))

    posterior, info = jaxsbi.fit_rounds(
        KEY, dist.Uniform(np.full(2, -20.0), 20.0), simulate_square, [4, 3], 4000
    )
    assert len(info.prior_mass) == 4
    assert np.all(np.diff(info.prior_mass) < 0)
    assert np.isfinite(info.data.proposal.log_prob(info.data.theta)).all()
    samples = np.asarray(posterior.sample(KEY, [4, 3], 4000))
    assert np.mean(samples[:, 0] > 0) == pytest.approx(0.5, abs=0.1)
    # By quantiles, since one sample between the modes would set the std.
    distances = np.abs(np.abs(samples) - [2, 3]) / [0.025, 0.1]
    np.testing.assert_allclose(np.quantile(distances, [0.683, 0.954], axis=0), [[1, 1], [2, 2]], rtol=0.2)


def test_a_fixed_parameter_passes_through_rounds_and_a_likelihoods_sampler():
    prior = [stats.uniform(-5, 10), dist.Delta(2.0)]

    def simulate_product(key, theta):
        return add_noise(key, theta[0] * theta[1])

    posterior, info = jaxsbi.fit_rounds(KEY, prior, simulate_product, 3.0, 2000, rounds=2)
    likelihood, _ = jaxsbi.fit_likelihood(KEY, info.data, prior=prior)
    for samples in (posterior.sample(KEY, 3.0, 2000), likelihood.sample_posterior(KEY, 3.0, 2000)[0]):
        assert np.all(samples[:, 1] == 2)
        assert_moments(samples[:, 0], 1.5, 0.05)
