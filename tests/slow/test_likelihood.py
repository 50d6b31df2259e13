"""Streamed likelihoods, flows as likelihoods, and refinement by a learned one."""

import jax
import numpy as np
import pytest
from helpers import KEY, assert_moments
from likelihood_problem import GRID, PRIOR, compute_log_likelihood, simulate_trial, sum_probabilities
from scipy import stats

import jaxsbi
from jaxsbi import Simulations


@pytest.fixture(scope="module")
def data():
    with pytest.warns(UserWarning, match="failed"):
        return jaxsbi.simulate(KEY, PRIOR, simulate_trial, 20_000)


@pytest.fixture(scope="module")
def likelihood(data):
    """Streamed from float64 arrays."""
    on_host = Simulations(*jax.tree.map(lambda leaf: np.asarray(leaf, float), (data.theta, data.x)), PRIOR)
    fitted, info = jaxsbi.fit_likelihood(KEY, on_host, stream=True)
    assert info.num_failed == data.num_failed
    return fitted


def test_a_streamed_likelihood_is_compute_log_likelihood(likelihood):
    x = {"count": np.array([0, 1, 3, 2]), "reading": np.array([0.3, 0.2, 0.5, 0.0])}
    for theta in (-0.6, 0.7):
        np.testing.assert_allclose(likelihood.log_prob(x, theta), compute_log_likelihood(x, theta), atol=0.2)
        assert likelihood.failure_rate(theta) == pytest.approx(0.3 + theta / 5, abs=0.025)


def test_a_likelihood_keeps_tiny_units_and_a_shared_offset():
    theta, noise, offset = np.random.default_rng(0).normal(size=(3, 4000))
    x = 1e-42 * np.c_[1e6 * offset + np.sin(theta) + 0.1 * noise, 1e6 * offset]
    fitted, _ = jaxsbi.fit_likelihood(KEY, Simulations(theta, x))
    expected = stats.norm(0, 1e-43).logpdf(1e-43 * noise[:64]) + stats.norm(0, 1e-36).logpdf(x[:64, 1])
    assert np.abs(fitted.log_prob(x[:64], theta[:64]) - expected).mean() < 0.15
    assert_moments(fitted.sample(KEY, 1.0, 2000) @ [1e42, -1e42], np.sin(1), 0.1)


def test_it_refines_a_posterior_and_gives_the_evidence(likelihood, data):
    x = {"count": 2, "reading": 0.5}
    approximate, _ = jaxsbi.fit(KEY, data, estimator=jaxsbi.Gaussian(width=8), steps=40)
    samples, info = jaxsbi.refine(KEY, approximate, x, 1000, likelihood=likelihood)
    joint = np.exp(compute_log_likelihood(x, GRID))
    assert info.log_evidence == pytest.approx(np.log(joint.mean()), abs=0.1)
    assert np.mean(np.abs(samples) < 0.3) == pytest.approx(
        joint[np.abs(GRID) < 0.3].sum() / joint.sum(), abs=0.03
    )


def test_a_flow_gives_cells_their_probabilities_too(data):
    fitted, _ = jaxsbi.fit_likelihood(KEY, data, estimator=jaxsbi.MAF(layers=2), steps=300)
    assert sum_probabilities(fitted, 0.8) == pytest.approx(0.54, abs=0.03)
