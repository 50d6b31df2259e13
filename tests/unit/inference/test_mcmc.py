import jax.numpy as jnp
import pytest
from helpers import KEY
from numpyro.distributions import constraints

from jaxsbi import nuts


@pytest.mark.parametrize(
    ("log_density", "options", "message"),
    [
        (jnp.sum, {"support": constraints.positive}, "inside the support"),
        (lambda theta: jnp.log(theta).sum(), {}, "nan at position"),
        (jnp.square, {}, "scalar"),
        (jnp.sum, {"num_chains": 1}, "2 or more chains"),
        (jnp.sum, {"observations": 1.0}, "one row"),
    ],
)
def test_invalid_input_raises(log_density, options, message):
    with pytest.raises(ValueError, match=message):
        nuts(KEY, log_density, [-1.0, 1.0], **options)
