"""The prior correction, on an exact estimator."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from analytic import fit_analytic, make_posterior
from helpers import KEY, add_noise, assert_moments
from scipy import stats

import jaxsbi
from jaxsbi import Simulations, TailedUniform

GRID = (np.arange(2000) + 0.5) / 2000
UNIT, TAILED = dist.Uniform(0.0, 1.0), TailedUniform(0, 1, scale=0.2)


@pytest.fixture(scope="module")
def skewed():
    return make_posterior(TAILED, prior=dist.Beta(2.0, 5.0))


@pytest.mark.parametrize("x", [0.0, 0.5, 0.95])
def test_the_density_is_normalized_and_exact_and_samples_follow_it(skewed, x):
    density = np.exp(skewed.log_prob(GRID, x))
    expected = stats.beta(2, 5).pdf(GRID) * stats.norm(x, 0.1).pdf(GRID)
    np.testing.assert_allclose(density, expected / expected.mean(), rtol=0.01, atol=1e-4)
    assert np.array_equal(density, np.exp(skewed.log_prob(GRID, x)))
    assert np.ptp(np.log(density[500:1500]) - skewed.log_prob(GRID, x, normalize=False)[500:1500]) < 1e-3
    exact = stats.rv_histogram((expected, np.linspace(0, 1, 2001)))
    assert stats.kstest(skewed.sample(KEY, x, 4000), exact.cdf).pvalue > 0.001


@pytest.mark.computes
def test_a_single_sample_is_corrected_too(skewed):
    singles = jax.jit(jax.vmap(lambda key: skewed.sample(key, 0.9, 1)[0]))(jax.random.split(KEY, 2000))
    assert stats.ks_2samp(singles, skewed.sample(KEY, 0.9, 4000)).pvalue > 0.001


def test_samples_fill_the_prior_up_to_its_bounds_and_never_leave_it(skewed):
    posterior = skewed.with_prior(UNIT)
    samples = np.asarray(posterior.sample(KEY, 0.0, 4000))
    assert 0 < samples.min() < 1e-3
    assert_moments(samples, 0.080, 0.060)
    assert "prior=Uniform" in repr(posterior)
    with pytest.raises(RuntimeError, match="Importance sampling to the prior failed"):
        posterior.sample(KEY, 3.0, 4000)
    with pytest.raises(ValueError, match="do not cover the prior"):
        skewed.with_prior(dist.Uniform(0.0, 20.0))


def test_a_tailed_proposal_can_be_the_prior_on_request():
    posterior = make_posterior(TAILED, prior=TAILED)
    assert np.mean(posterior.sample(KEY, 0.0, 4000) < 0) == pytest.approx(0.47, abs=0.03)
    assert "prior=TailedUniform" in repr(posterior)


def test_the_posterior_is_the_proposals_only_without_the_correction():
    options = {"proposal": dist.Normal(0.0, 2.0), "noise": 1.0, "prior": dist.Normal(1.0, 0.5)}
    assert_moments(make_posterior(**options).sample(KEY, 0.0, 4000), 0.8, 0.447)
    uncorrected = make_posterior(**options, correct=False)
    assert_moments(uncorrected.sample(KEY, 0.0, 4000), 0.0, 0.894)
    assert "the proposal, cut" in repr(uncorrected)


def test_a_prior_that_is_also_the_proposal_keeps_its_true_support():
    """The estimator here knows no bounds, as a flow does not."""
    prior = dist.TransformedDistribution(UNIT, dist.transforms.AffineTransform(10.0, 5.0))
    theta = 10 + 5 * GRID
    posterior, _ = fit_analytic(Simulations(theta, theta), dist.Normal(12.0, 1e3), 1.0, prior=prior)
    samples = np.asarray(posterior.sample(KEY, 15.0, 4000))
    assert samples.max() < 15
    assert_moments(samples, 15 - stats.halfnorm.mean(), stats.halfnorm.std())


def test_joined_batches_and_a_prior_with_a_gap():
    halves = dist.Categorical(np.full(2, 0.5))
    batches = [dist.Normal(0.6, 0.05), dist.Normal(0.5, 0.5)]
    data = jaxsbi.join(*(jaxsbi.simulate(KEY, proposal, add_noise, 1000) for proposal in batches))
    prior = dist.MixtureGeneral(halves, [dist.Uniform(0.0, 0.4), dist.Uniform(0.6, 1.0)])
    posterior, _ = fit_analytic(data, dist.MixtureGeneral(halves, batches), prior=prior)
    samples = np.asarray(posterior.sample(KEY, 0.5, 4000))
    assert np.mean(samples > 0.5) == pytest.approx(0.5, abs=0.03)
    assert stats.kstest(np.abs(samples - 0.5), stats.truncnorm(1, 5, 0, 0.1).cdf).pvalue > 0.001


def test_a_posterior_beyond_the_proposals_tail_is_refused_for_that_observation_alone():
    prior = dist.Normal(0.0, 1.5)
    posterior = make_posterior(dist.Normal(), noise=1.0, prior=prior)
    assert_moments(posterior.sample(KEY, [2.0, 0.0], 4000)[0], 2 * 2.25 / 3.25, (2.25 / 3.25) ** 0.5)
    with pytest.raises(
        RuntimeError, match=r"does not cover the prior.*1 of 2 observations failed, from index 1"
    ):
        posterior.sample(KEY, [2.0, 5.0], 4000)
    with pytest.raises(RuntimeError, match="does not cover the prior"):
        posterior.log_prob(3.0, 5.0)
    traced = jax.jit(lambda x: posterior.sample(KEY, x, 1))(np.array([2.0, 5.0]))
    assert np.isnan(traced).tolist() == [[False], [True]]


def test_a_posterior_that_the_proposals_bound_cuts_off_is_refused_unless_that_is_accepted():
    """The proposal misses only 0.006% of this prior."""
    proposal, prior = dist.Uniform(-4.0, 4.0), dist.Normal()
    posterior = make_posterior(proposal, prior=prior)
    assert_moments(posterior.sample(KEY, 3.7, 4000), 3.7 / 1.01, 0.0995)
    with pytest.raises(RuntimeError, match="does not cover the prior"):
        posterior.sample(KEY, 4.0, 4000)
    assert posterior.check(KEY, 3.874).truncated_mass == pytest.approx(0.05, abs=0.02)
    assert posterior.with_prior(prior, accept_truncation=True).sample(KEY, 4.0, 4000).max() < 4
    with pytest.raises(RuntimeError, match="does not cover the prior"):
        jaxsbi.refine(KEY, posterior, 4.0, 100, likelihood=lambda theta, x: -50 * (theta - x) ** 2)


def test_accepted_truncation_reports_the_uncovered_prior_mass():
    options = {"prior": dist.Uniform(0.0, 2.0), "accept_truncation": True}
    posterior, info = fit_analytic(Simulations(GRID, GRID, UNIT), UNIT, **options)
    assert info.uncovered == pytest.approx(0.5, abs=0.03)
    assert posterior.sample(KEY, 1.0, 4000).max() <= 1


def test_a_defensive_mixture_is_corrected_exactly_in_the_priors_tail():
    prior = dist.Normal()
    proposal = jaxsbi.defensive(dist.Normal(0.0, 0.3), prior, 0.2)
    mixture = dist.MixtureGeneral(dist.Categorical(np.array([0.8, 0.2])), [dist.Normal(0.0, 0.3), prior])
    posterior, _ = fit_analytic(jaxsbi.simulate(KEY, proposal, add_noise, 2000), mixture, 1.0, prior=prior)
    assert stats.kstest(posterior.sample(KEY, 5.0, 4000), stats.norm(2.5, 0.5**0.5).cdf).pvalue > 0.001


def test_a_traced_fault_gives_nan():
    data = Simulations(GRID, GRID, UNIT)
    posterior, info = jax.jit(lambda high: fit_analytic(data, UNIT, prior=dist.Uniform(0.0, high)))(2.0)
    assert not info.ok
    assert jnp.isnan(jax.jit(lambda: posterior.sample(KEY, 0.5, 5))()).all()
    with pytest.raises(RuntimeError, match="ok is false"):
        posterior.sample(KEY, 0.5, 5)
