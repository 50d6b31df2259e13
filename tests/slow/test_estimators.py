"""Every estimator, trained."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, add_noise, assert_moments, assert_round_trip
from scipy import stats

import jaxsbi
from jaxsbi.diagnostics import band_power

FLOWS = [jaxsbi.MAF(), jaxsbi.SplineFlow(), jaxsbi.CouplingFlow()]
DENOISERS = [jaxsbi.FlowMatching(width=32, depth=2), jaxsbi.Diffusion(width=32, depth=2)]


ESTIMATORS = [*FLOWS, *DENOISERS, jaxsbi.MADE(), jaxsbi.AutoregressiveMixture()]


def parametrize_estimators(estimators):
    return pytest.mark.parametrize("estimator", estimators, ids=lambda estimator: type(estimator).__name__)


@functools.cache
def simulate_squares():
    """θ₀ has two modes, and θ₁ follows it."""

    def simulator(key, theta):
        return add_noise(key, jnp.stack([theta[0] ** 2, theta[1] - theta[0]]))

    return jaxsbi.simulate(KEY, dist.Uniform(np.full(2, -2.0), 2.0), simulator, 4000)


@parametrize_estimators(ESTIMATORS)
def test_learns_a_posterior_with_two_modes(estimator):
    samples = np.asarray(
        jaxsbi.fit(KEY, simulate_squares(), estimator=estimator)[0].sample(KEY, [1, 0], 4000)
    )
    assert 0.35 < np.mean(samples[:, 0] > 0) < 0.65
    assert np.mean(np.abs(np.abs(samples[:, 0]) - 1) < 0.2) > 0.85
    assert np.mean(np.abs(samples[:, 1] - samples[:, 0]) < 0.25) > 0.9


@parametrize_estimators(DENOISERS)
@pytest.mark.computes
def test_the_correction_the_support_and_batches_hold_without_a_truncated_density(estimator):
    data = jaxsbi.simulate(KEY, jaxsbi.TailedUniform(0, 1, scale=0.2), add_noise, 4000)
    x = np.array([0.05, 0.5, 0.8])
    posterior, _ = jaxsbi.fit(KEY, data, prior=dist.Beta(1.0, 4.0), estimator=estimator, steps=1000)
    samples, grid = np.asarray(posterior.sample(KEY, x, 3000)), np.linspace(-0.0995, 1.0995, 1200)
    density = np.exp(posterior.log_prob(grid[None], x))
    assert 0 <= samples.min() <= samples.max() <= 1
    assert not density[:, (grid < 0) | (grid > 1)].any()
    np.testing.assert_allclose(density.sum(1) / 1000, 1, atol=0.01)
    for actual, one in zip(samples, x, strict=True):
        exact = stats.rv_histogram(
            (stats.beta(1, 4).pdf(grid) * stats.norm(one, 0.1).pdf(grid), np.linspace(-0.1, 1.1, 1201))
        )
        assert_moments(actual, exact.mean(), exact.std())


def test_unlike_losses_are_compared_by_density():
    """Flow matching fits as well as MADE here. By its loss, it would get half of MADE's weight."""
    ensemble = jaxsbi.Ensemble([jaxsbi.Gaussian(width=8), DENOISERS[0], jaxsbi.MADE(truncate=False)])
    gaussian, denoiser, made = jaxsbi.fit(KEY, simulate_squares(), estimator=ensemble, steps=1500)[1].weights
    assert denoiser / made == pytest.approx(1, abs=0.2)
    assert denoiser > 2 * gaussian


class Blind(jaxsbi.Estimator):
    """A poor estimator with no density, which ignores x."""

    def setup(self):
        self.mean = self.param("mean", lambda key: jnp.ones(()))

    def loss(self, key, z, x, support):
        return jnp.sum((z - self.mean) ** 2 / 2 + 1)

    def sample(self, key, x, support, n):
        return self.mean + jax.random.normal(key, (n, support.dim))


def test_a_users_estimator_needs_only_a_loss_and_a_sampler():
    posterior, _ = jaxsbi.fit(KEY, jaxsbi.simulate(KEY, dist.Normal(), add_noise, 2000), estimator=Blind())
    assert_moments(posterior.sample(KEY, 0.5, 2000), 0.495, 0.0995)  # the regression does the rest
    with pytest.raises(NotImplementedError, match="Blind has no density"):
        posterior.log_prob(0.5, 0.5)


def test_a_subclass_of_a_mixture_trains_on_its_own_loss():
    class Offset(jaxsbi.MADE):
        def loss(self, key, z, x, support):
            return super().loss(key, z, x, support) - 100

    data = jaxsbi.simulate(KEY, dist.Normal(), add_noise, 2000)
    _, info = jaxsbi.fit(KEY, data, estimator=Offset(width=8, depth=1), steps=40)
    assert info.best_loss[0] == pytest.approx(-100 + np.log(2 * np.pi * np.e) / 2, abs=0.3)


def test_a_mixed_ensemble_favours_its_better_member():
    ensemble = jaxsbi.Ensemble([Blind(), jaxsbi.MADE()], size=2)
    posterior, info = jaxsbi.fit(KEY, simulate_squares(), estimator=ensemble, steps=400)
    assert info.weights.sum() == pytest.approx(1)
    assert info.weights[2:].sum() > 0.85
    assert info.best_loss[2] != info.best_loss[3]
    assert np.mean(np.abs(posterior.sample(KEY, [1, 0], 2000)[:, 0]) < 0.5) < 0.1


@pytest.fixture(scope="module")
def bimodal():
    data = jaxsbi.simulate(KEY, dist.Normal(), lambda key, theta: add_noise(key, theta**2), 4000)
    return jaxsbi.fit(KEY, data, estimator=jaxsbi.FlowMatching(), steps=1500)[0]


def test_the_solver_error_falls_with_more_steps(bimodal):
    assert bimodal.solver_error(KEY, 1.0) < 0.03
    assert bimodal.with_steps(2).solver_error(KEY, 1.0) > 0.2


def test_gradients_of_samples_match_finite_differences(bimodal):
    size = jax.jit(lambda x: jnp.abs(bimodal.sample(KEY, x, 500)).mean())
    assert jax.grad(size)(1.0) == pytest.approx(float(size(1.01) - size(0.99)) / 0.02, rel=0.05)


def test_a_vector_wider_than_the_network_keeps_its_bounds():
    prior, x = dist.Uniform(np.zeros(300), 1.0), np.full(300, 0.5)
    data = jaxsbi.simulate(KEY, prior, add_noise, 10_000)
    posterior, _ = jaxsbi.fit(KEY, data, estimator=jaxsbi.FlowMatching(width=16, depth=1), steps=200)
    samples = np.asarray(posterior.sample(KEY, x, 200))
    assert_moments(samples.ravel(), 0.5, 0.1)
    edge = posterior.sample(KEY, data.x[0], 200)
    assert 0 < edge.min() < 0.01 < 0.99 < edge.max() < 1
    with pytest.raises(ValueError, match="no density"):
        posterior.log_prob(x, x)


def test_a_unet_learns_how_a_spectrum_depends_on_x():
    study, x = jaxsbi.tasks.ring_field(9), np.array([[0.3, -1.75], [-0.3, -2.25]])
    posterior, _ = jaxsbi.fit(KEY, study.pairs(KEY, 4000), estimator=jaxsbi.Diffusion(width=8), steps=400)
    assert_round_trip(posterior)
    for samples, one in zip(posterior.sample(KEY, x, 1000), x, strict=True):
        exact = band_power(study.reference(KEY, one, 1000), 4).mean(0)
        np.testing.assert_allclose(band_power(samples, 4).mean(0), exact, rtol=0.25)


def test_a_long_vector_has_a_density_in_the_users_units():
    generator = np.random.default_rng(0)
    theta = 100 * generator.normal(size=(4000, 300)) + 300 * generator.normal(size=(4000, 1))
    posterior, _ = jaxsbi.fit(
        KEY, jaxsbi.Simulations(theta[100:], np.ones(3900)), estimator=jaxsbi.Gaussian(), steps=40
    )
    exact = stats.multivariate_normal(np.zeros(300), 100**2 * np.eye(300) + 300**2).logpdf(theta[:100])
    assert np.mean(posterior.log_prob(theta[:100], 1.0) - exact) == pytest.approx(0, abs=1.0)
