import jax
import numpy as np
import pytest
from helpers import KEY
from hypothesis import given
from hypothesis import strategies as st
from numpyro.distributions.transforms import biject_to
from scipy import integrate, stats

from jaxsbi import TailedUniform

# p(1.2), CDF(1.2) and Q(0.99) on [-1, 1] with σ = 0.2, from the closed forms.
EXPECTED_VALUES = {
    "gaussian": (0.24248, 0.96820, 1.3292),
    "exponential": (0.18002, 0.95488, 1.5777),
    "linear": (0.24030, 0.96380, 1.3430),
    "flat": (0.39979, 0.97975, 1.2256),
}
LIMITS = [None, (-1.1, None), (-1.0, 1.15)]


@pytest.mark.parametrize("tail", EXPECTED_VALUES)
def test_values_match_the_closed_forms(tail):
    distribution = TailedUniform(-1, 1, tail=tail, scale=0.2)
    actual = [np.exp(distribution.log_prob(1.2)), distribution.cdf(1.2), distribution.icdf(0.99)]
    np.testing.assert_allclose(actual, EXPECTED_VALUES[tail], atol=6e-5)


@pytest.mark.parametrize("limits", LIMITS)
@pytest.mark.parametrize("tail", EXPECTED_VALUES)
def test_density_cdf_and_samples_agree(tail, limits):
    distribution = TailedUniform(-1, 1, tail=tail, limits=limits)
    grid = np.linspace(-5, 5, 100_001)
    density = np.exp(np.asarray(distribution.log_prob(grid), float))
    area = integrate.cumulative_trapezoid(density, grid, initial=0)
    np.testing.assert_allclose(area, distribution.cdf(grid), atol=2e-4)
    assert area[-1] == pytest.approx(1, abs=2e-4)
    samples = distribution.sample(KEY, (5000,))
    assert np.all(distribution.support(samples))
    assert stats.kstest(samples, distribution.cdf).pvalue > 0.001


@given(
    st.sampled_from(list(EXPECTED_VALUES)),
    st.floats(-10, 10),
    st.floats(0.5, 100),
    st.floats(1e-3, 2),
    st.floats(1e-4, 0.9999),
)
def test_cdf_inverts_the_quantile(tail, low, width, fraction, q):
    distribution = TailedUniform(low, low + width, tail=tail, fraction=fraction)
    assert float(distribution.cdf(distribution.icdf(q))) == pytest.approx(q, abs=2e-5)


@pytest.mark.parametrize("tail", EXPECTED_VALUES)
def test_zero_width_is_the_uniform(tail):
    distribution = TailedUniform(1, 3, tail=tail, fraction=0)
    np.testing.assert_allclose(
        distribution.log_prob([0.99, 1, 2, 3, 3.01]), [-np.inf, *[-np.log(2)] * 3, -np.inf], rtol=1e-6
    )
    np.testing.assert_allclose(distribution.icdf([0, 0.25, 1]), [1, 1.5, 3])
    np.testing.assert_allclose(distribution.cdf([0, 1.5, 4]), [0, 0.25, 1])


@pytest.mark.parametrize("tail", EXPECTED_VALUES)
def test_cdf_gradient_is_the_density(tail):
    distribution, points = TailedUniform(-1, 1, tail=tail), np.array([-1.2, -0.3, 1.1, 50.0])
    gradient = jax.jit(lambda distribution: jax.vmap(jax.grad(distribution.cdf))(points))(distribution)
    np.testing.assert_allclose(gradient, np.exp(distribution.log_prob(points)), rtol=1e-4, atol=1e-8)


def test_support_has_a_bijection_for_every_combination_of_bounds():
    distribution = TailedUniform(np.zeros(4), 1, limits=([-np.inf, 0, -np.inf, -1], [np.inf, np.inf, 2, 2]))
    transform, unconstrained = biject_to(distribution.support), np.float32([0.3, -0.7, 1.1, 0.4])
    assert np.all(distribution.support(transform(10 * unconstrained)))
    constrained = transform(unconstrained)
    np.testing.assert_allclose(transform.inv(constrained), unconstrained, atol=1e-5)
    jacobian = jax.jit(jax.jacobian(transform))(unconstrained)
    expected = np.log(np.abs(np.diag(jacobian)))
    np.testing.assert_allclose(
        transform.log_abs_det_jacobian(unconstrained, constrained), expected, atol=1e-5
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tail": "cauchy"}, "tail must be"),
        ({"fraction": 0.1, "scale": 0.1}, "not both"),
        ({"fraction": -1}, "not negative"),
        ({"limits": (0.5, 2)}, "enclose"),
        ({"high": -1}, "low < high"),
        ({"high": np.inf}, "finite"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(ValueError, match=message):
        TailedUniform(**{"low": 0, "high": 1} | options)
