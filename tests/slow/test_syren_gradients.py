import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import DATA_DIRECTORY

from jaxsbi.tasks import syren

GOLDEN = json.loads((DATA_DIRECTORY / "syren_new.json").read_text())
K, ROWS = np.array(GOLDEN["k"]), GOLDEN["rows"]


def sum_outputs(cosmology):
    return jnp.log(syren.nonlinear_power(K, **cosmology)).sum() + syren.sigma8(**cosmology)


def test_gradients_are_finite_for_massless_neutrinos():
    gradients = jax.jit(jax.grad(sum_outputs))(ROWS[0]["cosmology"])
    assert np.isfinite(list(gradients.values())).all()


def test_gradients_match_finite_differences_in_all_nine_parameters():
    cosmology = ROWS[-1]["cosmology"]
    with jax.enable_x64():
        for name, gradient in jax.jit(jax.grad(sum_outputs))(cosmology).items():
            above, below = (
                float(sum_outputs(cosmology | {name: cosmology[name] + step})) for step in (1e-6, -1e-6)
            )
            assert float(gradient) == pytest.approx((above - below) / 2e-6, rel=1e-5)
