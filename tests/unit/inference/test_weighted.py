"""Importance sampling, Pareto smoothing and tempering."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, assert_moments
from scipy import stats

from jaxsbi.inference import weighted
from jaxsbi.inference.smoothing import pareto_smooth
from jaxsbi.inference.tempering import temper


@jax.jit
def sample_tilted(tilt):
    """From standard normal candidates, weighted towards N(tilt, 1) with a mean weight of 2."""

    def propose(key, n):
        values = jax.random.normal(key, (n, 1))
        return values, tilt * values[:, 0] - tilt**2 / 2 + np.log(2)

    return weighted.draw(KEY, propose, 3000, 1)[:, 0], weighted.log_mean_weight(propose)


def test_weighted_samples_and_their_normalizer():
    samples, log_normalizer = sample_tilted(1.0)
    assert stats.kstest(samples, stats.norm(1).cdf).pvalue > 0.001
    assert float(log_normalizer) == pytest.approx(np.log(2), abs=0.01)


def test_degenerate_weights_give_nan():
    assert all(np.isnan(result).all() for result in sample_tilted(8.0))


@pytest.mark.parametrize("shape", [0.1, 0.5, 1.0])
def test_the_pareto_k_recovers_a_known_tail_and_smoothing_keeps_the_order(shape):
    log_weights = np.log(stats.genpareto(shape).rvs(20_000, random_state=0)).astype(np.float32)
    smoothed, k = jax.device_get(jax.jit(pareto_smooth)(log_weights))
    assert k == pytest.approx(shape, abs=0.15)
    assert (np.diff(smoothed[np.argsort(log_weights)]) >= 0).all()
    assert smoothed.max() <= log_weights.max()


@pytest.mark.computes
def test_tempering_weighs_unequal_narrow_modes_and_finds_the_evidence():
    centers, weights = jnp.array([[3.0] * 6, [-2.0] * 6]), jnp.array([0.2, 0.8])

    def evaluate_target(points):
        terms = dist.Normal(centers, jnp.array([[0.035], [0.05]])).log_prob(points[:, None]).sum(-1)
        log_prior = dist.Normal(0, 3).log_prob(points).sum(-1)
        return log_prior, jax.nn.logsumexp(terms, 1, b=weights) - log_prior + 5

    start = 3 * jax.random.normal(KEY, (4096, 6))
    points, info = jax.device_get(jax.jit(temper, static_argnums=(1, 3))(KEY, evaluate_target, start, 6000))
    assert info.converged
    assert info.log_evidence == pytest.approx(5, abs=0.1)
    assert np.mean(points[:, 0] > 0) == pytest.approx(0.2, abs=0.03)
    assert_moments(points[points[:, 0] < 0], -2, 0.05)
