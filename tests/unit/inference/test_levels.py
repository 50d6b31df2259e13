import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxsbi.inference.levels import Levels


@jax.jit
def encode_and_decode(x):
    levels = Levels.fit(x, jnp.ones(len(x), bool))
    coded, log_determinant = levels.encode(x)
    return levels, levels.cells.hold(coded), log_determinant, levels.decode(coded), levels.encode(x, 1.0)[1]


@given(st.integers(0, 1000), st.sampled_from([1e-9, 1.0, 3e7]))
def test_each_column_type_is_detected_in_any_units_and_survives_encoding(seed, unit):
    rng = np.random.default_rng(seed)
    normal = rng.normal(size=500)
    discrete = [rng.poisson(3, 500), rng.choice([-1, 1], 500), rng.choice([0.1, 2**0.5, np.pi], 500)]
    columns = [*discrete, np.full(500, 7), normal, np.exp(3 * normal), np.clip(normal, -1, 1)]
    x = np.stack(columns, 1).astype(np.float32) * unit
    levels, is_discrete, log_determinant, decoded, rescaled = jax.device_get(encode_and_decode(x))
    assert levels.cells.whole.tolist() == [True] * 4 + [False] * 3
    assert levels.logged.tolist() == [False] * 5 + [True, False]
    assert np.array_equal(is_discrete[:, 6], np.abs(normal) >= 1)
    assert np.isfinite(log_determinant).all()
    np.testing.assert_allclose(decoded / unit, x / unit, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(rescaled - log_determinant, (~is_discrete).sum(1), atol=1e-4)
