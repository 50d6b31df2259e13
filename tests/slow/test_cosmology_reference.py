import numpy as np
import pytest
from helpers import KEY

from benchmarks.references import numpy_log_posterior
from jaxsbi import tasks
from jaxsbi.tasks import spectrum


@pytest.mark.computes
def test_cosmology_reference_matches_importance_sampling():
    task, generator = tasks.cosmology(), np.random.default_rng(0)
    x = np.exp(np.asarray(spectrum.log_power(np.array([0.359, 0.661, 0.966, 2.203])), float))
    candidates = generator.uniform([0.335, 0.64, 0.94, 2.0], [0.37, 0.69, 0.98, 2.3], (200_000, 4))
    log_posterior = numpy_log_posterior()
    log_weights = np.concatenate([log_posterior(batch, x) for batch in np.split(candidates, 100)])
    weights = np.exp(log_weights - log_weights.max())
    mean = np.average(candidates, 0, weights)
    std = np.average((candidates - mean) ** 2, 0, weights) ** 0.5
    samples = np.asarray(task.reference(KEY, x, 2000))
    assert np.all(np.abs(samples.mean(0) - mean) < 0.12 * std)
    np.testing.assert_allclose(samples.std(0), std, rtol=0.1)
