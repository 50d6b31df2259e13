import jax
import numpy as np
import pytest

from jaxsbi.diagnostics import degeneracies

A, B = np.random.default_rng(0).normal(size=(2, 3000, 2))


def test_degeneracies_recover_a_power_law():
    h = 0.67 * np.exp(0.03 * A[:, 0])
    samples = np.column_stack([B[:, 0], 0.3 * (h / 0.67) ** -2.5 * np.exp(0.005 * A[:, 1]), h])
    result = degeneracies(samples, names=["shift", "Om", "h"])
    assert str(result).startswith("Om, h: 2.")
    result = jax.device_get(result)
    assert result.pairs[0].tolist() == [1, 2]
    assert result.exponent[0] == pytest.approx(2.5, abs=0.03)
    np.testing.assert_allclose(
        [result.phi1[0], result.phi2[0]], np.array([[1, 2.5], [-2.5, 1]]) / 7.25**0.5, atol=0.01
    )
    assert result.r_squared[0] > 0.99
    assert np.isnan(result.exponent[1:]).all()


@pytest.mark.parametrize("repeat_count", [1, 2])
def test_mutual_information_matches_theory(repeat_count):
    samples = np.column_stack([A[:, 0], 0.9 * A[:, 0] + 0.19**0.5 * A[:, 1], B[:, 0]])
    result = degeneracies(np.repeat(samples[: 2000 // repeat_count], repeat_count, axis=0))
    np.testing.assert_allclose(result.information, [-np.log(0.19) / 2, 0, 0], atol=0.08)
