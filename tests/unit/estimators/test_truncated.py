import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.test_util import check_grads
from scipy import stats

from jaxsbi.estimators.truncated import TruncatedMixture


def test_the_gradient_matches_finite_differences():
    @jax.jit
    def compute_log_density(outputs, low, high):
        return TruncatedMixture.from_outputs(outputs).within(low, high).log_prob(jnp.array([0.4]))

    outputs = np.random.default_rng(0).normal(size=(12, 1))
    with jax.enable_x64():
        check_grads(compute_log_density, (outputs, np.array([0.1]), np.array([0.9])), order=1)


@jax.jit
@jax.value_and_grad
def compute_log_mass(value, radius):
    return TruncatedMixture(*jnp.zeros((3, 1, 1))).log_mass(*jnp.array([[value], [radius], [radius]]))[0]


@given(st.floats(-30, 30), st.floats(1e-5, 10))
def test_an_intervals_mass_matches_scipy_in_the_tails_and_when_narrow(value, radius):
    near, far = stats.norm.logsf([abs(value) - radius, abs(value) + radius])
    actual, gradient = compute_log_mass(value, radius)
    assert float(actual) == pytest.approx(near + np.log(-np.expm1(far - near)), abs=0.02)
    assert np.isfinite(gradient)
