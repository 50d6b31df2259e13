import numpy as np
import pytest
from scipy import fft

from jaxsbi.estimators.grids import waves


@pytest.mark.parametrize("length", [7, 8])
def test_waves_are_the_cosine_and_fourier_bases(length):
    np.testing.assert_allclose(waves(length, False), fft.dct(np.eye(length), axis=0, norm="ortho"), atol=1e-6)
    fourier, circulant = waves(length, True), np.roll(np.eye(length), 1, 0) + np.roll(np.eye(length), -1, 0)
    eigenvalues = 2 * np.cos(2 * np.pi * ((np.arange(length) + 1) // 2) / length)
    np.testing.assert_allclose(fourier @ circulant @ fourier.T, np.diag(eigenvalues), atol=1e-5)
