import jax
import numpy as np
import pytest
from helpers import KEY

from jaxsbi.__main__ import TASKS


@pytest.mark.computes
@pytest.mark.parametrize("name", ["sir", "lotka_volterra"])
def test_likelihood_matches_the_simulator(name):
    """At the true θ, the score has mean zero."""
    task = TASKS[name]()

    @jax.jit
    def compute_scores(key):
        theta = task.prior.sample(key)
        x = jax.vmap(task.simulator, (0, None))(jax.random.split(key, 2000), theta)
        return jax.vmap(jax.grad(task.log_likelihood), (None, 0))(theta, x)

    scores = np.asarray(compute_scores(KEY))
    assert np.all(np.abs(scores.mean(0)) < 4 * scores.std(0) / 2000**0.5)
