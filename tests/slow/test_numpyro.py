"""Posteriors of NumPyro models."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, assert_moments
from numpyro.infer import SVI, Predictive, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal

import jaxsbi


def run_nested_model(y=None):
    """A range that depends on a parameter whose name sorts after it, a simplex, and a plate."""
    top = numpyro.sample("top", dist.Uniform(1.0, 2.0))
    level = numpyro.sample("level", dist.Uniform(0.0, top))
    simplex = numpyro.sample("simplex", dist.Dirichlet(jnp.full(3, 4.0)))
    with numpyro.plate("part", 3):
        numpyro.sample("y", dist.Normal(level * simplex, 0.1), obs=y)


PROBLEM = jaxsbi.from_numpyro(run_nested_model, np.array([0.6, 0.3, 0.4]))


@pytest.fixture(scope="module")
def posterior():
    proposal = PROBLEM.proposal({"top": jaxsbi.TailedUniform(1.0, 2.0, limits=(0.5, None))})
    return jaxsbi.fit(KEY, jaxsbi.simulate(KEY, proposal, PROBLEM.simulator, 6000), prior=PROBLEM.prior)[0]


def test_the_posterior_matches_importance_sampling_and_feeds_predictive(posterior):
    theta = PROBLEM.prior.sample(KEY, (300_000,))
    weights = jax.nn.softmax(jax.vmap(PROBLEM.log_likelihood, (0, None))(theta, PROBLEM.observed))
    samples = posterior.sample(KEY, PROBLEM.observed, 2000)
    for name, values in theta.items():
        mean = np.average(values, 0, weights)
        assert_moments(samples[name], mean, np.sqrt(np.average((values - mean) ** 2, 0, weights)))
    assert (samples["level"] < samples["top"]).all()
    assert Predictive(run_nested_model, samples)(KEY)["y"].shape == (2000, 3)


def test_named_sites_with_constraints_work_under_svi(posterior):
    def model():
        posterior.sites("theta", PROBLEM.observed)

    guide = AutoNormal(model)
    fitted = SVI(model, guide, numpyro.optim.Adam(0.02), Trace_ELBO()).run(KEY, 500, progress_bar=False)
    samples = guide.sample_posterior(KEY, fitted.params, sample_shape=(500,))
    np.testing.assert_allclose(samples["simplex"].sum(1), 1, rtol=1e-5)
    assert np.mean(samples["level"]) == pytest.approx(1.25, abs=0.12)


def test_a_correlation_matrix_may_hold_constants():
    def model(y):
        factor = numpyro.sample("factor", dist.LKJCholesky(2))
        numpyro.sample("y", dist.Normal(factor[1, 0], 0.1), obs=y)

    problem = jaxsbi.from_numpyro(model, 0.5)
    data = jaxsbi.simulate(KEY, problem.prior, problem.simulator, 2000)
    fitted, _ = jaxsbi.fit(KEY, data, estimator=jaxsbi.Gaussian(width=16), steps=300)
    factors = fitted.sample(KEY, problem.observed, 1000)["factor"]
    np.testing.assert_allclose((factors**2).sum(-1), 1, rtol=1e-5)
    assert_moments(factors[:, 1, 0], 0.5, 0.1)
