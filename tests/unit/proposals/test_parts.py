"""Supports, densities and quantiles that NumPyro itself gets wrong."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY
from numpyro.distributions import transforms
from scipy import stats

from jaxsbi.proposals import parts

AFFINE, HALVES = transforms.AffineTransform(10.0, 5.0), dist.Categorical(np.full(2, 0.5))
Transformed = dist.TransformedDistribution
SUPPORTS = {
    "affine uniform": (Transformed(dist.Uniform(), AFFINE), stats.uniform(10, 5).pdf, (10, 15)),
    "reflected beta": (
        Transformed(dist.Beta(2.0, 3.0), transforms.AffineTransform(4.0, -2.0)),
        stats.beta(3, 2, 2, 2).pdf,
        (2, 4),
    ),
    "shifted log-normal": (Transformed(dist.LogNormal(), AFFINE), stats.lognorm(1, 10, 5).pdf, (10, np.inf)),
    "exponential of a uniform": (
        Transformed(dist.Uniform(), transforms.ExpTransform()).expand([1]).to_event(),
        stats.loguniform(1, np.e).pdf,
        (1, np.e),
    ),
    "folded uniform": (dist.FoldedDistribution(dist.Uniform(1.0, 2.0)), stats.uniform(1).pdf, (0, np.inf)),
    "mixture of uniforms": (
        dist.MixtureGeneral(HALVES, [dist.Uniform(0.0, 1.0), dist.Uniform(2.0, 3.0)]),
        lambda value: (stats.uniform(0).pdf(value) + stats.uniform(2).pdf(value)) / 2,
        (0, 3),
    ),
    "mixture of shifted betas": (
        dist.MixtureSameFamily(
            HALVES,
            Transformed(dist.Beta(np.ones(2), 1.0), transforms.AffineTransform(np.array([0.0, 2]), 1.0)),
        ),
        lambda value: (stats.uniform(0).pdf(value) + stats.uniform(2).pdf(value)) / 2,
        (0, 3),
    ),
}


@pytest.mark.parametrize("name", SUPPORTS)
def test_bounds_and_densities_are_exact_under_jit(name):
    part, compute_pdf, expected_bounds = SUPPORTS[name]
    grid = np.arange(-1.05, 17, 0.1)

    @jax.jit
    def evaluate(part):
        values = grid.reshape(-1, *part.shape())
        return jax.vmap(parts.log_density, (None, 0))(part, values), parts.bounds(part)

    log_densities, bounds = evaluate(part)
    np.testing.assert_allclose(np.exp(log_densities), compute_pdf(grid), atol=1e-4)
    np.testing.assert_allclose(np.ravel(bounds), expected_bounds, rtol=1e-6)
    assert not parts.is_unbounded(part)


def test_a_sheared_box_is_not_taken_for_the_whole_plane():
    shear = transforms.LowerCholeskyAffine(np.zeros(2), np.array([[1.0, 0], [1, 1]]))
    part = Transformed(dist.Uniform(np.zeros(2), 1.0).to_event(), shear)
    log_densities = jax.jit(jax.vmap(parts.log_density, (None, 0)))(part, np.array([[0.5, 1.2], [0.5, 0.2]]))
    assert log_densities.tolist() == [0, -np.inf]
    assert not parts.has_no_gaps(part)
    assert parts.is_unbounded(Transformed(dist.Normal(np.zeros(2)).to_event(), shear))


def test_a_custom_class_may_have_gaps_in_its_declared_support():
    class Ring(dist.Normal):
        pass

    assert parts.is_unbounded(dist.Normal())
    assert not parts.is_unbounded(Ring())


@pytest.mark.parametrize(
    "part",
    [
        dist.HalfNormal(),
        dist.HalfCauchy(),
        dist.TruncatedNormal(low=1.0),
        dist.TruncatedNormal(high=-1.0),
        dist.TruncatedCauchy(low=0.5, high=2.0),
        dist.LogUniform(1e-3, 7.0),
        Transformed(dist.HalfNormal(), AFFINE),
    ],
    ids=lambda part: type(part).__name__,
)
def test_extreme_quantiles_are_finite_and_strictly_inside_the_support(part):
    margin = np.finfo(np.float32).epsneg
    levels = np.array([margin, 0.5, 1 - margin], np.float32)
    values, (low, high) = jax.jit(lambda part: (parts.quantile(part, levels), parts.bounds(part)))(part)
    assert np.all(np.diff(np.hstack([low, values, high])) > 0)
    assert values[1] == pytest.approx(float(part.icdf(0.5)), rel=1e-5)


def test_a_multivariate_normal_is_sampled_at_full_precision():
    part = dist.MultivariateNormal(np.zeros(2), scale_tril=np.eye(2))
    program = jax.jit(lambda key: parts.sample(part, key, (3,))).lower(KEY).as_text()
    products = [line for line in program.splitlines() if "dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)
