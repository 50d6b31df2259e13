import jax
import numpy as np
import pytest
from helpers import KEY
from scipy import stats

from benchmarks import correction, references
from benchmarks.__main__ import main


@pytest.mark.computes
def test_quick_study_shows_the_missing_correction(tmp_path):
    main(["tails", "--quick", "--arms", "uniform", "prior", "--runs", str(tmp_path)])
    lines = (tmp_path / "tails" / "report.md").read_text(encoding="utf-8").splitlines()
    uniform_score, prior_score = (float(line.split("|")[-2]) for line in lines[-2:])
    assert prior_score < 0.56 < 0.65 < uniform_score
    assert (tmp_path / "tails" / "boxes.png").stat().st_size > 1000


def test_grid_posterior_matches_scipy():
    samples = correction.exact_draws(KEY, correction.PRIORS["Uniform(0, 1)"], np.zeros(3), 3000)
    assert stats.kstest(np.ravel(samples), stats.halfnorm(0, 0.1).cdf).pvalue > 0.001


def test_numpy_log_posterior_for_emcee_matches_the_task():
    task = references.TASK

    @jax.jit
    def compute_log_posterior(key):
        theta = task.prior.sample(key, (5,))
        x = task.simulator(key, theta[0])
        log_likelihood = jax.vmap(task.log_likelihood, (0, None))(theta, x)
        return theta, x, task.prior.log_prob(theta).sum(1) + log_likelihood

    theta, x, expected = compute_log_posterior(KEY)
    actual = references.numpy_log_posterior()(np.asarray(theta, float), np.asarray(x, float))
    assert actual.dtype == np.float64
    np.testing.assert_allclose(np.diff(actual), np.diff(expected), rtol=1e-3, atol=0.01)
