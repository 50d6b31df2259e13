import numpy as np
import pytest
from helpers import KEY
from scipy import stats

from jaxsbi.diagnostics import c2st

A, B = np.random.default_rng(0).normal(size=(2, 3000, 2))


@pytest.mark.computes
def test_c2st_approaches_the_bayes_optimal_accuracy():
    covariance = [[1, 0.8], [0.8, 1]]
    correlated = B @ np.linalg.cholesky(covariance).T
    actual = c2st(KEY, A, np.stack([B, B + np.array([1, 0]), 2 * B, correlated, B + 10]))
    scaled_accuracy = (1 + 4 ** (-1 / 3) - 4 ** (-4 / 3)) / 2
    density_ratio = stats.multivariate_normal(cov=covariance).pdf(A) / stats.norm.pdf(A).prod(1)
    correlated_accuracy = 1 / 2 + np.maximum(1 - density_ratio, 0).mean() / 2
    expected = [0.5, stats.norm.cdf(0.5), scaled_accuracy, correlated_accuracy, 1]
    np.testing.assert_allclose(actual, expected, atol=0.02)
