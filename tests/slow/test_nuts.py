import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY

from jaxsbi import nuts
from jaxsbi.tasks.references import nuts_reference


@pytest.mark.computes
def test_funnel_diverges_and_gives_no_reference():
    def log_likelihood(theta, x):
        return dist.Normal(x, jnp.exp(theta[0])).log_prob(theta[1:]).sum()

    prior = dist.Normal(np.zeros(4), 3.0)
    with pytest.warns(UserWarning, match="not converged"):
        _, info = nuts(
            KEY, lambda theta: prior.log_prob(theta).sum() + log_likelihood(theta, 0.0), np.zeros(4)
        )
    assert info.divergences > 0
    reference = nuts_reference(prior, log_likelihood)
    with pytest.raises(RuntimeError, match="did not converge"):
        reference(KEY, 0.0, 100)
    assert np.isnan(jax.jit(reference, static_argnums=2)(KEY, 0.0, 100)).all()
