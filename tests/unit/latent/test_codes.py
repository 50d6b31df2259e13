import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist

from jaxsbi import latent
from jaxsbi.latent.autoencoder import mmd_share

GENERATOR = np.random.default_rng(0)


def test_mmd_matches_its_formula():
    codes, normals = GENERATOR.normal(size=(2, 16, 3)) + np.reshape([1, 0], (2, 1, 1))

    def kernel(a, b):
        return sum(np.mean(c / (c + cdist(a, b, "sqeuclidean"))) for c in 10 ** (-6 + 1.2 * np.arange(11)))

    expected = kernel(codes, codes) + kernel(normals, normals) - 2 * kernel(codes, normals)
    assert jax.vmap(mmd_share, (0, 0, None, None))(codes, normals, codes, normals).mean() == pytest.approx(
        expected, rel=1e-3
    )


def test_the_intrinsic_dimension_of_a_normal():
    assert latent.intrinsic_dimension(GENERATOR.normal(size=(4000, 8))) == pytest.approx(7.7, abs=0.3)
