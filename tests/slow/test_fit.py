"""Priors, precisions and budgets that each need a fit of their own."""

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, add_noise, assert_moments, record_compilations
from numpyro.infer import MCMC, NUTS
from scipy import stats

import jaxsbi
from jaxsbi import Simulations, TailedUniform, fit, simulate


def test_a_second_fit_compiles_nothing():
    def job(seed, high):
        key = jax.random.key(seed)
        posterior, _ = fit(
            key, simulate(key, TailedUniform(0.0, high), add_noise, 500), prior=dist.Uniform(0.0, high)
        )
        return posterior.log_prob(posterior.sample(key, 0.5, 10), 0.5), posterior.check(key, 0.5)

    with record_compilations() as first:
        job(0, 1.0)
    with record_compilations() as second:
        job(1, 2.0)
    assert first
    assert not second


def test_a_hundred_simulations_are_not_badly_overfitted():
    errors = []
    for seed in range(4):
        theta, noise = np.random.default_rng(seed).normal(size=(2, 400, 3))
        x = theta + 0.3 * noise
        posterior, _ = fit(KEY, Simulations(theta[:100], x[:100]))
        samples = jax.jit(type(posterior).sample, static_argnums=3)(posterior, KEY, x[100:], 200)
        errors.append((samples.mean(1) - theta[100:]) / samples.std(1))
    assert 0.8 < np.std(errors) < 1.25


def test_named_parameters_with_unlike_supports():
    prior = {"rate": distrax.Gamma(4.0, 4.0), "simplex": dist.Dirichlet(np.full(3, 3.0))}

    def simulator(key, theta):
        keys = jax.random.split(key)
        counts = dist.Multinomial(30, theta["simplex"]).sample(keys[0])
        return {"events": jax.random.poisson(keys[1], 20 * theta["rate"]), "counts": counts}

    posterior, _ = fit(KEY, simulate(KEY, prior, simulator, 8000))
    x = {"events": 25, "counts": [15, 10, 5]}
    samples, rate, simplex = (
        posterior.sample(KEY, x, 4000),
        stats.gamma(29, scale=1 / 24),
        stats.dirichlet([18, 13, 8]),
    )
    assert_moments(samples["rate"], rate.mean(), rate.std())
    assert_moments(samples["simplex"], simplex.mean(), simplex.var() ** 0.5)
    exact = rate.logpdf(1.2) + simplex.logpdf(simplex.mean())
    assert float(posterior.log_prob({"rate": 1.2, "simplex": simplex.mean()}, x)) == pytest.approx(
        exact, abs=0.3
    )
    assert posterior.distribution(x).event_shape == (4,)


def test_x64():
    with jax.enable_x64():
        data = simulate(KEY, TailedUniform(1e9, 1e9 + 1), add_noise, 2000)
        posterior, _ = fit(jax.random.PRNGKey(0), data, prior=dist.Uniform(1e9, 1e9 + 1))
        assert_moments(posterior.sample(KEY, 1e9 + 0.5, 2000) - 1e9, 0.5, 0.1)


def test_parameters_in_huge_and_tiny_units_and_with_a_large_offset():
    theta, noise = np.random.default_rng(0).normal(size=(2, 10_000, 4))
    offset, unit = np.array([2e-9, 2e30, 1e9, 0]), np.array([1e-10, 1e29, 1, 1e-42])
    posterior, _ = fit(KEY, Simulations(offset + unit * theta, offset + unit * (theta + 0.1 * noise)))
    x = offset + unit * 0.5
    assert_moments((posterior.sample(KEY, x, 4000) - offset) / unit, 0.495, 0.0995)
    assert float(posterior.log_prob(x, x)) == pytest.approx(
        stats.norm(0, 0.0995 * unit).logpdf(0).sum(), abs=0.2
    )
    with pytest.warns(UserWarning, match="outside the simulations"):
        posterior.sample(KEY, x + np.array([0, 0, 40, 0]), 4000)


def test_a_learned_posterior_is_refused_only_beyond_the_simulations():
    data = simulate(KEY, dist.Normal(), lambda key, theta: theta + jax.random.normal(key), 2000)
    posterior, _ = fit(KEY, data, prior=dist.Normal(0.0, 1.5))
    x = np.linspace(-1.5, 1.5, 4)
    assert_moments(np.transpose(posterior.sample(KEY, x, 4000)), x * 2.25 / 3.25, (2.25 / 3.25) ** 0.5)
    with pytest.raises(RuntimeError, match="does not cover the prior"):
        posterior.sample(KEY, x + 3.5, 4000)


@pytest.fixture(scope="module")
def square():
    data = simulate(KEY, TailedUniform([-1, -1], [1, 1]), add_noise, 4000)
    return fit(KEY, data, prior=dist.Uniform(-np.ones(2), 1.0))[0]


EDGE = np.array([1.0, 0.2], np.float32)


def get_exact_posterior(x):
    return stats.truncnorm((-1 - x) / 0.1, (1 - x) / 0.1, x, 0.1)


def test_samples_and_density_at_an_edge(square):
    samples = square.sample(KEY, EDGE, 4000)
    assert_moments(samples, get_exact_posterior(EDGE).mean(), get_exact_posterior(EDGE).std())
    assert len(np.unique(samples, axis=0)) == 4000
    assert (
        abs(np.mean(square.log_prob(samples, EDGE) - get_exact_posterior(EDGE).logpdf(samples).sum(1))) < 0.05
    )


def test_gradients_in_x_are_right_at_an_edge(square):
    """For Gaussian noise, ∂E[θ]/∂x is Var[θ]/σ², and the score in x is (θ − E[θ])/σ²."""
    slopes = jax.jit(jax.jacfwd(lambda x: square.sample(KEY, x, 4000).mean(0)))(EDGE)
    np.testing.assert_allclose(slopes, np.diag(get_exact_posterior(EDGE).var() / 0.01), atol=0.12)
    samples = square.sample(KEY, EDGE, 4000)
    scores = jax.jit(jax.jacfwd(lambda x: square.log_prob(samples, x)))(EDGE)
    np.testing.assert_allclose(scores.mean(0), 0, atol=0.6)  # 8 without the normaliser's gradient
    assert np.std(scores - (samples - get_exact_posterior(EDGE).mean()) / 0.01) < 2


def test_gradients_outside_the_prior_are_finite(square):
    assert np.isfinite(jax.grad(square.log_prob)(jnp.array([1.5, 1e20]), EDGE)).all()


def test_check_reports_the_mass_in_the_prior(square):
    check = square.check(KEY, [[0, 0], [1, 0], [1, 1]])
    np.testing.assert_allclose(check.mass_in_prior, [1, 0.53, 0.28], atol=0.07)
    assert np.all(check.ess > 1000)


def test_nuts_in_numpyro_recovers_the_posterior(square):
    mcmc = MCMC(
        NUTS(lambda: square.sites("theta", EDGE)), num_warmup=200, num_samples=2000, progress_bar=False
    )
    mcmc.run(KEY)
    samples = np.asarray(square.sample(KEY, EDGE, 4000))
    assert_moments(mcmc.get_samples()["theta"], samples.mean(0), samples.std(0))
    assert numpyro.handlers.seed(square.sites, 0)("theta", EDGE).shape == (2,)


def test_many_observations_take_little_memory(square):
    program = jax.jit(lambda x: square.sample(KEY, x, 1)).lower(np.zeros((50_000, 2), np.float32)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2e8


def test_a_fitted_posterior_passes_but_not_under_a_noisier_simulator(square):
    proposal = jaxsbi.TailedUniform([-1, -1], [1, 1])
    data = jaxsbi.simulate(jax.random.key(1), proposal, add_noise, 380)
    report = jaxsbi.validate(KEY, square, data, observed=[0.3, 0.9], simulator=add_noise)
    assert [finding.passed for finding in report.findings.values()] == [True] * 8, report
    worse = jaxsbi.Simulations(data.theta, data.theta + 2 * (data.x - data.theta), proposal)
    report = jaxsbi.validate(
        KEY, square, worse, observed=[0.3, 0.9], simulator=lambda key, theta: add_noise(key, theta) + 1
    )
    assert {"sbc", "tarp", "coverage", "predictive"} <= set(report.failed)
