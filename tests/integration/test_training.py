"""The training loop's options, on one small estimator."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
from helpers import KEY, add_noise

from jaxsbi import MADE, fit, simulate

UNIT = dist.Uniform(0.0, 1.0)


SMALL = {"estimator": MADE(width=16, depth=1), "steps": 200}


@pytest.fixture(scope="module")
def data():
    return simulate(KEY, UNIT, add_noise, 2000)


def test_eager_jitted_and_vmapped_fits_agree(data):
    def log_density(key):
        return fit(key, data, **SMALL)[0].log_prob(jnp.array([0.4, 0.5]), 0.5)

    keys = jax.random.split(KEY)
    traced = jax.jit(jax.vmap(log_density))(keys)
    np.testing.assert_allclose(traced, [log_density(key) for key in keys], atol=0.01)
    assert not np.array_equal(*traced)


def test_early_stopping_keeps_the_best_weights(data):
    options = SMALL | {"optimizer": optax.sgd(0.3), "steps": 4000, "check_every": 10, "patience": 3}
    _, info = fit(KEY, data, **options)
    losses = np.asarray(info.validation_loss[0])
    assert np.isfinite(losses).sum() == np.nanargmin(losses) + 4
    assert info.best_loss[0] == np.nanmin(losses)


def test_divergence_is_an_error(data):
    with pytest.raises(RuntimeError, match="diverged"):
        fit(KEY, data, optimizer=optax.sgd(1e30), **SMALL)
