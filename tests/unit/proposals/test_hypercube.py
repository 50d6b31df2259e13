import distrax
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY
from scipy import stats

from jaxsbi import TailedUniform, latin_hypercube


@pytest.mark.parametrize(
    ("distribution", "cdf"),
    [
        (TailedUniform([0, 0], [1, 1]), TailedUniform(0, 1).cdf),
        (dist.Normal(0, 1).expand([2]).to_event(), stats.norm.cdf),
        (dist.MultivariateNormal(np.zeros(2), np.eye(2)), stats.norm.cdf),
        (dist.Beta(np.full(2, 2.0), 5.0), stats.beta(2, 5).cdf),
        (distrax.Uniform(np.zeros(2), np.full(2, 2.0)), stats.uniform(0, 2).cdf),
    ],
    ids=["tailed", "normal", "multivariate_normal", "beta", "distrax_uniform"],
)
def test_latin_hypercube_fills_every_stratum(distribution, cdf):
    probabilities = np.asarray(cdf(latin_hypercube(KEY, distribution, 200)))
    assert np.abs(200 * np.sort(probabilities, axis=0) - np.arange(200)[:, None] - 0.5).max() < 0.501
    assert abs(np.corrcoef(probabilities.T)[0, 1]) < 0.25


def test_distribution_without_quantiles_gives_independent_samples():
    samples = np.asarray(latin_hypercube(KEY, {"weights": dist.Dirichlet(np.ones(3))}, 2000)["weights"])
    assert stats.kstest(samples[:, 0], stats.beta(1, 2).cdf).pvalue > 0.001
