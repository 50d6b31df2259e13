"""One default likelihood of a count, a clipped value and failed runs."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, assert_moments, record_compilations
from likelihood_problem import GRID, PRIOR, compute_log_likelihood, simulate_trial, sum_probabilities
from numpyro.infer import Predictive
from scipy import stats

import jaxsbi
from jaxsbi.inference.distil import _imagine


@pytest.fixture(scope="module")
def data():
    with pytest.warns(UserWarning, match="failed"):
        return jaxsbi.simulate(KEY, PRIOR, simulate_trial, 10_000)


@pytest.fixture(scope="module")
def likelihood(data):
    fitted, info = jaxsbi.fit_likelihood(KEY, data)
    assert info.num_failed == data.num_failed
    return fitted


def test_probabilities_and_densities_are_exact_and_sum_to_the_chance_of_success(likelihood):
    x = {"count": np.array([0, 1, 3, 2]), "reading": np.array([0.3, 0.2, 0.5, 0.0])}
    for theta in (-0.6, 0.7):
        np.testing.assert_allclose(likelihood.log_prob(x, theta), compute_log_likelihood(x, theta), atol=0.2)
        assert likelihood.failure_rate(theta) == pytest.approx(0.3 + theta / 5, abs=0.025)
        assert sum_probabilities(likelihood, theta) == pytest.approx(
            1 - float(likelihood.failure_rate(theta)), abs=0.002
        )
    impossible = {"count": np.array([-1, 1.5, 1, 1]), "reading": np.array([0.1, 0.1, -0.1, 0.1])}
    assert np.isfinite(likelihood.log_prob(impossible, 0.0)).tolist() == [False, False, False, True]


def test_samples_are_counts_and_hit_the_clipped_end_exactly(likelihood):
    samples = likelihood.sample(KEY, [0.3, 0.8], 4000)
    assert np.array_equal(samples["count"], np.round(samples["count"]))
    np.testing.assert_allclose(samples["count"].mean(1), [0.86, 3.06], rtol=0.1)
    np.testing.assert_allclose((samples["reading"] == 0).mean(1), stats.norm.cdf([0, -5 / 3]), atol=0.03)


def test_synthetic_runs_fail_and_count_as_the_simulators_do(likelihood):
    theta = np.resize(np.array([-0.6, 0.7], np.float32), (8000, 1))
    x = np.asarray(jax.jit(_imagine)(KEY, likelihood, theta)).reshape(-1, 2, 2)
    np.testing.assert_allclose(np.isnan(x).any(2).mean(0), [0.18, 0.44], atol=0.04)
    np.testing.assert_allclose(np.nanmean(x[..., 0], 0), [1.94, 2.46], atol=0.15)
    np.testing.assert_array_equal(x[..., 0], np.round(x[..., 0]))


@pytest.mark.computes
def test_trials_give_both_modes_with_the_weights_that_failures_imply(likelihood):
    x = {"count": np.array([2, 1, 3]), "reading": np.array([0.5, 0.1, 0.4])}
    samples, info = likelihood.sample_posterior(KEY, x, 4000)
    joint = np.exp(compute_log_likelihood(x, GRID[:, None]).sum(1))
    assert info.converged
    assert info.log_evidence == pytest.approx(np.log(joint.mean()), abs=0.2)
    assert np.mean(samples < 0) == pytest.approx(
        joint[GRID < 0].sum() / joint.sum(), abs=0.08
    )  # 0.75, not 0.5
    mean = np.average(np.abs(GRID), weights=joint)
    assert_moments(np.abs(samples), mean, np.average((np.abs(GRID) - mean) ** 2, weights=joint) ** 0.5)
    with record_compilations() as events, pytest.raises(ValueError, match="cannot occur"):
        likelihood.sample_posterior(KEY, x | {"count": np.array([2, -1, 3])}, 4000)
    assert not events
    with pytest.raises(ValueError, match="do not cover the prior"):
        likelihood.sample_posterior(KEY, x, 4000, prior=dist.Uniform(0.0, 2.0))


def test_it_is_a_numpyro_site_in_plates_observed_or_not(likelihood):
    def model(x=None):
        with numpyro.plate("group", 2, dim=-1):
            theta = numpyro.sample("theta", PRIOR)
            with numpyro.plate("trial", 3, dim=-2):
                likelihood.sites("x", theta, obs=x)

    predictive = Predictive(model, num_samples=5)(KEY)
    assert predictive["count"].shape == (5, 3, 2)
    x, theta = {name: predictive[name][0] for name in ("count", "reading")}, predictive["theta"][0]
    total = jax.jit(
        jax.value_and_grad(lambda t: numpyro.infer.util.log_density(model, (x,), {}, {"theta": t})[0])
    )
    value, gradient = total(theta)
    each = likelihood.log_prob(jax.tree.map(np.transpose, x), theta)
    assert value == pytest.approx(float(each.sum()) + 2 * np.log(0.5), rel=1e-4)
    step = np.array([1e-2, 0])
    assert gradient[0] == pytest.approx(
        float(total(theta + step)[0] - total(theta - step)[0]) / 2e-2, abs=0.05, rel=0.03
    )


def test_bad_input_is_named(likelihood):
    with pytest.raises(ValueError, match=r"x\['reading'\] is nan"):
        likelihood.log_prob({"count": 1, "reading": np.nan}, 0.0)
    with pytest.warns(UserWarning, match="theta lies outside"):
        likelihood.failure_rate(40.0)
