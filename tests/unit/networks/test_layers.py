import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

from jaxsbi.networks import layers


def test_both_convolutions_match_scipy():
    image, kernel = np.random.default_rng(0).normal(size=(2, 5, 7, 1)), np.arange(9.0)[:, None]
    expected = [signal.correlate2d(one[..., 0], kernel.reshape(3, 3), "same") for one in image]
    for convolve in (layers.convolve_patches, layers.convolve_natively):
        np.testing.assert_allclose(
            convolve(jnp.asarray(image), jnp.asarray(kernel), 2)[..., 0], expected, atol=1e-4
        )


@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 4))
def test_patches_lose_nothing(rows, columns, side):
    image = np.arange(rows * columns * 2.0).reshape(rows, columns, 2)
    restored = jax.jit(lambda p: layers.from_patches(layers.to_patches(p, side), side, (rows, columns)))(
        image
    )
    np.testing.assert_array_equal(restored, image)


def test_an_image_keeps_its_position_on_a_coarser_grid():
    image = jnp.zeros((30, 20, 1)).at[22, 4].set(1.0)
    assert np.unravel_index(layers.aligned(image, (6, 4)).sum(-1).argmax(), (6, 4)) == (4, 0)
