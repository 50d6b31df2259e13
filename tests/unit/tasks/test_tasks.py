"""Each task's simulator agrees with its reference posterior or its likelihood."""

import jax
import numpy as np
import pytest
from helpers import KEY
from scipy import integrate, stats

from jaxsbi import tasks
from jaxsbi.__main__ import TASKS
from jaxsbi.tasks import spectrum

CLOSED_FORM_TASKS = [
    "gaussian_linear",
    "gaussian_linear_normal",
    "gaussian_linear_uniform",
    "gaussian_mixture",
    pytest.param("two_moons", marks=pytest.mark.computes),
]


@pytest.mark.parametrize("name", CLOSED_FORM_TASKS)
def test_reference_is_calibrated(name):
    """Over the joint distribution, the rank of the true θ among posterior samples is uniform."""
    task = TASKS[name]()

    def compute_rank(key):
        prior_key, simulator_key, reference_key = jax.random.split(key, 3)
        theta = task.prior.sample(prior_key)
        return (task.reference(reference_key, task.simulator(simulator_key, theta), 100) < theta).mean(0)

    ranks = np.asarray(jax.jit(jax.vmap(compute_rank))(jax.random.split(KEY, 1000)))
    assert len(task.names) == ranks.shape[1]
    assert stats.kstest(ranks, "uniform").statistic.max() < 0.07


@pytest.mark.parametrize("name", ["slcp", "bernoulli_glm", "cosmology"])
def test_likelihood_matches_the_simulator(name):
    """At the true θ, the score has mean zero."""
    task = TASKS[name]()

    @jax.jit
    def compute_scores(key):
        theta = task.prior.sample(key)
        x = jax.vmap(task.simulator, (0, None))(jax.random.split(key, 2000), theta)
        return jax.vmap(jax.grad(task.log_likelihood), (None, 0))(theta, x)

    scores = np.asarray(compute_scores(KEY))
    assert np.all(np.abs(scores.mean(0)) < 4 * scores.std(0) / 2000**0.5)


def test_lotka_volterra_matches_scipy():
    def compute_derivative(_, state):
        return state * [0.9 - 0.05 * state[1], 0.06 * state[0] - 0.8]

    times = 2.1 * np.arange(10)
    expected = integrate.solve_ivp(compute_derivative, (0, 19), [30, 1], t_eval=times, rtol=1e-9, atol=1e-9).y
    simulate_batch = jax.jit(jax.vmap(tasks.lotka_volterra().simulator, (0, None)))
    x = simulate_batch(jax.random.split(KEY, 2000), np.float32([0.9, 0.05, 0.8, 0.06]))
    np.testing.assert_allclose(np.log(x).mean(0), np.log(expected.ravel()), atol=0.01)


def test_cosmology_prior_density_quantiles_and_samples_agree():
    prior, grid = tasks.cosmology().prior, np.linspace(spectrum.LOW + 1e-7, spectrum.HIGH - 1e-7, 2001)
    cdf = integrate.cumulative_trapezoid(np.exp(jax.jit(prior.log_prob)(grid)), grid, axis=0, initial=0)
    np.testing.assert_allclose(cdf[-1], 1, atol=1e-4)
    np.testing.assert_allclose(jax.jit(prior.icdf)(cdf[100:-100]), grid[100:-100], rtol=1e-4)
    samples = jax.jit(lambda key: prior.sample(key, (20_000,)))(KEY)
    np.testing.assert_allclose(np.log(samples).std(0)[:2], [0.0518, 0.01965], rtol=0.02)
