import functools

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, assert_moments, assert_round_trip, record_compilations
from numpyro.infer import Predictive
from numpyro.infer.util import log_density

import jaxsbi
from jaxsbi import Gaussian, Latent, Simulations, fit, latent, tasks
from jaxsbi.diagnostics import band_power

GENERATOR = np.random.default_rng(0)


LOADINGS = np.repeat(np.eye(3), 100, axis=1)


def make_repeated_causes(n=4000):
    """Three causes, each copied a hundred times, and five constants. x is the causes with noise."""
    causes = GENERATOR.normal(size=(n, 3))
    theta = np.column_stack([causes @ LOADINGS, np.full((n, 5), 7.0)])
    return Simulations(theta, causes + 0.1 * GENERATOR.normal(size=causes.shape))


def test_a_long_vector_gets_a_lossless_code_by_default():
    data = make_repeated_causes()
    posterior, _ = fit(KEY, data)
    samples = np.asarray(posterior.sample(KEY, [0.5, 0, -0.5], 4000))
    assert posterior.code.shape == posterior.sample_codes(KEY, [0, 0, 0], 2).shape[1:] == (3,)
    assert_moments(samples[:, :300], np.array([0.495, 0, -0.495]) @ LOADINGS, 0.0995)
    np.testing.assert_allclose(samples[:, 0], samples[:, 99], atol=1e-4)
    assert np.all(samples[:, 300:] == 7)
    assert (
        np.count_nonzero(np.abs(posterior.code.decode([1, 0, 0]) - posterior.code.decode([0, 0, 0])) > 0.01)
        == 100
    )
    with pytest.raises(NotImplementedError, match="Latent has no density"):
        posterior.log_prob(samples, [0, 0, 0])
    # In NumPyro, the density is the code's, and θ follows from it.
    model = functools.partial(posterior.sites, "theta", [0.5, 0, -0.5])
    code = posterior.code.encode(np.append(np.array([0.495, 0, -0.495]) @ LOADINGS, [7] * 5))
    density, sites = log_density(model, (), {}, {"theta_latent": code})
    np.testing.assert_allclose(sites["theta"]["value"][::100], [0.495, 0, -0.495, 7], atol=1e-3)
    assert density == pytest.approx(-1.5 * np.log(2 * np.pi), abs=0.3)  # a code's posterior std is 1
    with record_compilations() as events:
        fit(KEY, make_repeated_causes())[0].sample(KEY, [0.5, 0, -0.5], 4000)
    assert not events


def test_the_residual_restores_the_power_that_the_code_drops():
    study, x = tasks.random_field(12), np.array([0.2, 2.5])
    data, code = study.pairs(KEY, 3000), latent.LowPass(6, 6)
    posterior, _ = fit(KEY, data, estimator=Latent(Gaussian(width=16), code=code), steps=300)
    assert_round_trip(posterior)
    exact = band_power(study.reference(KEY, x, 2000), 6).mean(0)
    np.testing.assert_allclose(band_power(posterior.sample(KEY, x, 2000), 6).mean(0), exact, rtol=0.1)
    predictive = Predictive(functools.partial(posterior.sites, "theta", x), num_samples=500, parallel=True)(
        KEY
    )
    assert predictive.keys() == {"theta", "theta_code", "theta_latent", "theta_residual"}
    np.testing.assert_allclose(band_power(predictive["theta"], 6).mean(0), exact, rtol=0.12)
    plain, _ = fit(
        KEY, data, estimator=Latent(Gaussian(width=16), code=posterior.code, residual=False), steps=300
    )
    assert plain.code is posterior.code
    assert band_power(plain.sample(KEY, x, 2000), 6).mean(0)[-1] < 0.01 * exact[-1]


def test_the_residual_uses_what_x_says_about_the_rest_of_theta():
    """It also keeps to the prior's bounds, and the whole fit can be traced."""
    prior = dist.Uniform(np.zeros(6), 1.0)
    data = jaxsbi.simulate(KEY, prior, lambda key, theta: theta + 0.03 * jax.random.normal(key, (6,)), 4000)
    estimator = Latent(Gaussian(), code=latent.PCA(1))
    posterior, info = jax.jit(lambda key: fit(key, data, estimator=estimator, steps=200))(KEY)
    samples = posterior.sample(KEY, [0.2, 0.4, 0.6, 0.8, 0.5, 0.0], 4000)
    assert info.ok
    assert_moments(samples[:, :5], [0.2, 0.4, 0.6, 0.8, 0.5], 0.03)
    assert samples.min() > 0


def test_an_emulator_samples_data_and_leaves_failed_runs_out():
    swapped = make_repeated_causes()
    x = swapped.theta.copy()
    x[:10] = np.nan
    emulator, _ = jaxsbi.fit_emulator(KEY, Simulations(swapped.x, x), estimator=Latent(Gaussian()), steps=200)
    assert_moments(emulator.sample(KEY, [0.5, 0, 0], 2000)[:, 0], 0.495, 0.0995)
    with pytest.raises(ValueError, match="theta must end in"):
        emulator.sample(KEY, [0.5, 0], 1)


def test_an_autoencoder_beats_pca_on_a_curve():
    centres = GENERATOR.uniform(0.1, 0.9, (2000, 1))
    bumps = np.exp(-(((np.linspace(0, 1, 40) - centres) / 0.1) ** 2))
    assert (
        latent.fit_code(KEY, bumps, 2, steps=600).error
        < 0.05
        < 0.3
        < latent.fit_code(KEY, bumps, latent.PCA(2)).error
    )
    assert latent.intrinsic_dimension(bumps) == pytest.approx(1, abs=0.1)


def test_a_spatial_code_keeps_black_exactly_black():
    centres, indices = GENERATOR.uniform(2, 7, (1000, 2, 1, 1)), np.indices((9, 10))
    images = (255 * np.maximum(1 - ((indices - centres) ** 2).sum(1) / 9, 0)).astype(np.uint8)
    code = latent.fit_code(KEY, images, latent.InfoVAE((5, 5, 1), width=16), steps=300)
    assert_round_trip(code)
    rebuilt = np.asarray(code.reconstruct(images))
    assert code.encode(images[0], KEY).shape == (5, 5, 1)
    assert code.error < 0.02
    assert rebuilt.min() == 0
    assert np.mean(rebuilt[images == 0] == 0) > 0.9


def test_the_reconstruction_test_tells_a_lossy_code_from_a_whole_one():
    theta = GENERATOR.normal(size=(2000, 4))
    data = Simulations(theta, theta[:, 0])
    lossy, whole = (
        latent.reconstruction_test(KEY, latent.fit_code(KEY, theta, latent.PCA(n)), data) for n in (2, 4)
    )
    assert lossy.error == pytest.approx(0.5, abs=0.05)
    assert whole.c2st < 0.55 < 0.9 < lossy.c2st


@pytest.mark.computes
def test_the_error_terms_of_a_linear_gaussian_case():
    """θ ~ N(0, diag(4, 1, ¼)), x = θ + N(0, ¼), and the code is θ₀ + N(0, 0.01). All three are exact."""
    variances, n = np.array([4, 1, 0.25]), 20_000
    theta = GENERATOR.normal(size=(n, 3)) * variances**0.5
    x, codes = theta + 0.5 * GENERATOR.normal(size=(n, 3)), theta[:, :1] + 0.1 * GENERATOR.normal(size=(n, 1))
    given_x, given_code = 1 / (1 / variances + 4), np.array([4 - 16 / 4.01, 1, 0.25])
    std = np.sqrt(given_x[0] + 0.01)
    shifted = 4 * given_x[0] * x[:, :1] + std * (1 + GENERATOR.normal(size=(n, 1)))  # by one std: half a nat
    arguments = KEY, Simulations(theta, x), codes, codes * [4 / 4.01, 0, 0], shifted
    terms = latent.error_terms(*arguments)
    code = (np.log(variances / given_x).sum() - np.log(4.01 / std**2)) / 2
    decoder = np.log(given_code.mean() / given_code).sum() / 2
    assert (code, decoder) == pytest.approx((1.170855, 1.695700))
    np.testing.assert_allclose([terms.posterior, terms.code, terms.decoder], [0.5, code, decoder], rtol=0.12)
    with record_compilations() as events:
        latent.error_terms(*arguments)
    assert not events


@pytest.mark.filterwarnings("ignore:1 of the observations lie outside")
def test_an_image_is_inferred_from_an_image_by_default():
    """Each pixel has a two-point prior, so the posterior mean is not linear in x."""
    rng = np.random.default_rng(0)
    theta = np.kron(rng.integers(0, 2, (2064, 6, 6)), np.ones((3, 3))) + 0.05 * rng.normal(
        size=(2064, 18, 18)
    )
    x = theta + 0.7 * rng.normal(size=theta.shape)
    posterior, _ = fit(KEY, Simulations(theta[64:], x[64:]), steps=600)
    samples = np.asarray(posterior.sample(KEY, x[:64], 16))
    assert samples.shape == (64, 16, 18, 18)
    assert posterior.code is not None
    # The best linear estimate leaves 0.047, and the prior's mean 0.25.
    assert np.mean((samples.mean(1) - theta[:64]) ** 2) < 0.047
    assert_round_trip(posterior)
