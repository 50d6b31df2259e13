"""The calibration tests reject miscalibrated posteriors, in any units."""

import functools

import jax
import numpy as np
import pytest
from helpers import KEY
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from benchmarks.diagnostics import FAULTS, NOISE, sample
from jaxsbi import diagnostics

OBSERVED = np.array([0.2, -0.4, 0.1])
GENERATOR = np.random.default_rng(0)
THETA = GENERATOR.uniform(-1, 1, (1000, 3))
X = THETA + NOISE * GENERATOR.normal(size=THETA.shape)


def compute_p_values(samples, theta, x, observed_samples, observed):
    return {
        "sbc": float(diagnostics.sbc(KEY, samples, theta).p_value),
        "tarp": float(diagnostics.tarp(KEY, samples, theta, diagnostics.references_from(x, theta)).p_value),
        "local": float(diagnostics.local_c2st(KEY, samples, theta, x, observed, observed_samples).p_value),
        "typicality": float(diagnostics.typicality(KEY, x, observed).p_value),
    }


@functools.cache
def sample_posterior(fault):
    """Return float64 samples at each row of X and at OBSERVED. ``fault`` is (shift, width) in NOISE units."""
    samples = np.asarray(sample(fault, jax.random.key(1), np.vstack([X, OBSERVED]), 100), float)
    return samples[:-1], samples[-1]


@pytest.mark.parametrize("fault", [(0.5, 1.0), (0.0, 0.6), (0.0, 1.6)], ids=["shifted", "narrow", "wide"])
def test_miscalibrated_posterior_is_rejected(fault):
    samples, observed_samples = sample_posterior(fault)
    p_values = compute_p_values(samples, THETA, X, observed_samples, OBSERVED)
    assert max(p_values["sbc"], p_values["tarp"], p_values["local"]) < 0.01
    mean = X + fault[0] * NOISE
    sample_log_probs = -np.sum((samples - mean[:, None]) ** 2, -1)
    true_log_probs = -np.sum((THETA - mean) ** 2, -1)
    assert diagnostics.expected_coverage(KEY, sample_log_probs, true_log_probs).p_value < 0.01


def test_only_tests_that_use_x_reject_a_posterior_that_ignores_x():
    samples, observed_samples = sample_posterior(FAULTS["ignores the data"])
    p_values = compute_p_values(samples, THETA, X, observed_samples, OBSERVED)
    assert min(p_values["sbc"], float(diagnostics.tarp(KEY, samples, THETA).p_value)) > 0.01
    assert max(p_values["tarp"], p_values["local"]) < 0.01


def test_expected_coverage_of_a_narrow_gaussian_matches_theory():
    generator = np.random.default_rng(0)
    result = diagnostics.expected_coverage(
        KEY, -((0.5 * generator.normal(size=(1000, 100))) ** 2), -(generator.normal(size=1000) ** 2)
    )
    expected = stats.chi2(1).cdf(stats.chi2(1).ppf(result.levels) / 4)
    np.testing.assert_allclose(np.asarray(result.ecdf)[3:-6], expected[3:-6], atol=0.05)


@pytest.fixture(scope="module")
def inputs_and_p_values():
    samples, observed_samples = sample_posterior((0.15, 1.0))
    inputs = samples, THETA, X, observed_samples, OBSERVED
    return inputs, compute_p_values(*inputs)


@given(exponents=st.lists(st.integers(-60, 60), min_size=3, max_size=3), offset=st.sampled_from([0.0, 1e9]))
def test_p_values_are_invariant_to_units_and_offsets(inputs_and_p_values, exponents, offset):
    inputs, expected = inputs_and_p_values
    actual = compute_p_values(*((array + offset) * 10.0 ** np.array(exponents) for array in inputs))
    assert actual == pytest.approx(expected, rel=0.5, abs=0.01)


def test_typicality_detects_off_manifold_points_and_changed_constants_and_skips_nan_rows():
    generator = np.random.default_rng(0)
    angle = generator.uniform(0, 2 * np.pi, 1000)
    x = np.stack([np.cos(angle), np.sin(angle) + 0.02 * generator.normal(size=1000), np.full(1000, 7)], 1)
    result = diagnostics.typicality(
        KEY, np.vstack([x, [np.nan] * 3]), [[0.6, 0.8, 7.000001], [0, 0, 7], [0.6, 0.8, 7.1]]
    )
    assert (np.asarray(result.p_value) < 0.01).tolist() == [False, True, True]
    assert np.asarray(result.ranks)[1, 0] == pytest.approx(0.5, abs=0.05)


def test_invalid_input_raises():
    samples, _ = sample_posterior(FAULTS["exact"])
    for call, message in [
        (lambda: diagnostics.sbc(KEY, THETA, samples), r"draws must be \(cases, n"),
        (lambda: diagnostics.tarp(KEY, samples, THETA, THETA[1:]), "one point a case"),
        (lambda: diagnostics.tarp(KEY, samples * np.nan, THETA), "draws holds NaN"),
        (lambda: diagnostics.sbc(KEY, samples[:0], THETA[:0]), "draws must be"),
        (lambda: diagnostics.typicality(KEY, X, [0, np.inf, 0]), "observed holds NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
