import functools

import jax
import numpy as np
import pytest
from helpers import KEY
from scipy import ndimage, stats

from jaxsbi import diagnostics

GENERATOR = np.random.default_rng(0)
THETA, SAMPLES = GENERATOR.normal(size=(2000, 5)), GENERATOR.normal(size=(2000, 10, 5))


def test_crps_is_unbiased_and_minimal_for_the_true_distribution():
    """For N(0, 1) against itself, the expected score is 1/√π."""
    assert float(diagnostics.crps(SAMPLES, THETA)) == pytest.approx(np.pi**-0.5, rel=0.02)
    for miscalibrated in (SAMPLES / 3, SAMPLES * 2, SAMPLES + 0.5):
        assert float(diagnostics.crps(miscalibrated, THETA)) > 0.59


def test_nrmse_excludes_constant_coordinates():
    expected = np.sqrt(np.mean((SAMPLES.mean(1) - THETA) ** 2)) / np.ptp(THETA)
    padded = {"a": SAMPLES, "b": np.zeros((2000, 10))}, {"a": THETA, "b": np.zeros(2000)}
    assert float(diagnostics.nrmse(*padded)) == pytest.approx(expected, rel=1e-4)


def test_rank_coverage_is_exact_with_few_samples_and_with_ties():
    censored = np.maximum(SAMPLES, 0), np.maximum(THETA, 0)
    for samples, theta in ((SAMPLES, THETA), censored):
        np.testing.assert_allclose(diagnostics.coverage(KEY, samples, theta), [0.5, 0.9], atol=0.02)
        assert float(diagnostics.calibration_error(KEY, samples, theta)) < 0.012
    low, high = np.quantile(censored[0], [0.25, 0.75], axis=1)
    quantile_coverage = np.mean((low <= censored[1]) & (censored[1] <= high))
    actual = float(diagnostics.coverage(KEY, *censored, 0.5, ranks=False))
    assert actual == pytest.approx(quantile_coverage, abs=1e-3)
    assert quantile_coverage > 0.6


@pytest.mark.parametrize("scale", [0.5, 2.0])
def test_coverage_of_a_wrong_scale_matches_theory(scale):
    samples = scale * np.random.default_rng(1).normal(size=(2000, 200, 5))
    expected = 2 * stats.norm.cdf(scale * stats.norm.ppf(0.75)) - 1
    assert float(diagnostics.coverage(KEY, samples, THETA, 0.5)) == pytest.approx(expected, abs=0.02)
    assert float(diagnostics.calibration_error(KEY, samples, THETA)) > 0.15


@pytest.mark.parametrize(
    "score",
    [diagnostics.crps, functools.partial(diagnostics.coverage, KEY, levels=0.5), diagnostics.nrmse],
    ids=["crps", "coverage", "nrmse"],
)
def test_scores_keep_float64_precision_under_a_large_offset(score):
    assert float(score(SAMPLES + 1e9, THETA + 1e9)) == pytest.approx(float(score(SAMPLES, THETA)), rel=1e-3)


def test_ssim_matches_a_direct_calculation():
    generator = np.random.default_rng(1)
    a = generator.uniform(size=(14, 17))
    b = a + 0.3 * generator.normal(size=(14, 17))

    def blur_image(image):
        return ndimage.gaussian_filter(image, 1.5, radius=5)[5:-5, 5:-5]

    mean_a, mean_b = blur_image(a), blur_image(b)
    variance_sum = blur_image(a * a + b * b) - mean_a**2 - mean_b**2
    covariance = blur_image(a * b) - mean_a * mean_b
    luminance = (2 * mean_a * mean_b + 1e-4) / (mean_a**2 + mean_b**2 + 1e-4)
    expected = np.mean(luminance * (2 * covariance + 9e-4) / (variance_sum + 9e-4))
    actual = float(diagnostics.ssim(np.stack([a, b])[None], a[None], 1.0))
    assert actual == pytest.approx((1 + expected) / 2, abs=1e-4)


def test_band_power_locates_a_fourier_mode_and_is_flat_for_white_noise():
    fourier_mode = np.cos(2 * np.pi * 5 * np.arange(16) / 16) * np.ones((16, 1))
    assert np.asarray(diagnostics.band_power(fourier_mode)).argmax() == 4
    white_noise = np.random.default_rng(1).normal(size=(2000, 12, 16))
    np.testing.assert_allclose(np.asarray(diagnostics.band_power(white_noise, 4)).mean(0), 1, atol=0.04)


def test_invalid_input_raises_or_gives_nan_under_jit():
    with pytest.raises(ValueError, match=r"\(cases, n, ...\)"):
        diagnostics.crps(THETA, SAMPLES)
    with pytest.raises(ValueError, match="NaN"):
        diagnostics.nrmse(SAMPLES * np.nan, THETA)
    with pytest.raises(ValueError, match="one row a case"):
        diagnostics.joint_c2st(KEY, THETA, THETA, THETA[:5])
    assert np.isnan(jax.jit(diagnostics.coverage)(KEY, SAMPLES * np.nan, THETA)).all()
