"""Distillation under a trace, at high effort, and on awkward data."""

import importlib

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, add_noise, assert_moments, record_compilations
from problems import PRIOR, PROPOSAL, compute_divergence, simulate_signal
from scipy import stats

import jaxsbi
from jaxsbi import AutoregressiveMixture, Simulations, fit, simulate
from jaxsbi.proposals.conversion import as_numpyro

distil = importlib.import_module("jaxsbi.inference.distil")
pytestmark = pytest.mark.computes


@pytest.fixture(scope="module")
def data():
    return simulate(KEY, PROPOSAL, simulate_signal, 1200)


def test_a_traced_fit_distils_and_corrects(data):
    prior = as_numpyro(PRIOR, "prior")
    posterior, info = jax.jit(lambda key, data: fit(key, data, prior=prior))(KEY, data)
    assert info.ok
    assert len(set(info.best_loss.tolist())) < 3  # the student has several slots
    assert -0.05 < compute_divergence(posterior) < 0.3


def test_high_effort_is_close_to_the_exact_posterior(data):
    assert -0.05 < compute_divergence(fit(KEY, data, prior=PRIOR, effort="high")[0]) < 0.2


def test_repeated_runs_at_few_parameters_give_a_smooth_density():
    """Validation rows that share their θ with training rows would reward a spike at each θ."""
    rng = np.random.default_rng(3)
    theta = np.repeat(rng.normal(size=100), 20)
    posterior, _ = fit(KEY, Simulations(theta, theta + 0.5 * rng.normal(size=2000)), prior=dist.Normal())
    new_theta = rng.normal(size=512)
    x = np.clip(new_theta + 0.5 * rng.normal(size=512), -2.5, 2.5)
    assert np.mean(stats.norm(0.8 * x, 0.2**0.5).logpdf(new_theta) - posterior.log_prob(new_theta, x)) < 0.1


def test_a_network_that_could_memorise_its_rows_ends_near_the_exact_posterior():
    theta, noise = np.random.default_rng(0).normal(size=(2, 3000, 10)).astype(np.float32)
    x = theta + noise
    posterior, _ = fit(KEY, Simulations(theta[:2000], x[:2000]), estimator=AutoregressiveMixture())
    exact = dist.Normal(x[2000:] / 2, 0.5**0.5).log_prob(theta[2000:]).sum(1)
    assert np.mean(exact - jax.jit(posterior.log_prob)(theta[2000:], x[2000:])) < 0.1


def test_few_pairs_of_many_parameters_give_joint_regions_of_the_right_size():
    theta, noise = np.random.default_rng(0).normal(size=(2, 6000, 10)).astype(np.float32)
    x = theta + noise
    posterior, _ = fit(KEY, Simulations(theta[:2000], x[:2000]), estimator=AutoregressiveMixture())
    samples = np.asarray(jax.jit(lambda x: posterior.sample(KEY, x, 20))(x[2000:]))
    error = ((theta[2000:] - samples.mean(1)) ** 2).mean() / (1 + 1 / 20)
    assert error / samples.var(1, ddof=1).mean() == pytest.approx(1, abs=0.025)


def test_a_solved_problem_needs_no_teacher_but_few_pairs_still_get_an_ensemble(monkeypatch):
    monkeypatch.delattr(distil, "_teacher")
    theta, noise = np.random.default_rng(0).normal(size=(2, 1000, 2)).astype(np.float32)
    posterior, info = fit(KEY, Simulations(theta, theta + noise, dist.Normal(np.zeros(2))))
    assert len(set(info.best_loss.tolist())) == 3
    assert posterior.sample(KEY, [1.0, 1.0], 2000).mean() == pytest.approx(0.5, abs=0.1)


def test_awkward_pairs_can_be_distilled_and_the_fit_resumes(tmp_path):
    """Named parameters with a simplex; and counts, a constant, failures and corrupt rows in x."""
    rng, prior = (
        np.random.default_rng(0),
        {"rate": dist.Gamma(4.0, 4.0), "simplex": dist.Dirichlet(np.ones(3))},
    )
    theta = {"rate": rng.gamma(4, 0.25, 3000), "simplex": rng.dirichlet(np.ones(3), 3000)}
    reading = np.where(rng.random(3000) < 0.2, np.nan, 1e9 + rng.normal(size=3000))
    reading[:3] = 1e15
    x = {
        "counts": rng.multinomial(30, theta["simplex"]),
        "events": rng.poisson(20 * theta["rate"]),
        "other": np.column_stack([reading, np.full(3000, 7.0)]),
    }
    options = {"steps": 400, "checkpoint": tmp_path}
    (posterior, info), (resumed, _) = (fit(KEY, Simulations(theta, x, prior), **options) for _ in range(2))
    assert (tmp_path / "student").exists()
    assert info.num_failed == np.isnan(reading).sum()
    jax.tree.map(np.testing.assert_array_equal, posterior, resumed)
    samples = posterior.sample(KEY, {"counts": [15, 10, 5], "events": 25, "other": [1e9, 7]}, 4000)
    simplex = dist.Dirichlet(np.array([16.0, 11, 6]))
    assert_moments(samples["rate"], 29 / 24, 29**0.5 / 24)
    assert_moments(samples["simplex"], simplex.mean, simplex.variance**0.5)


def test_the_main_job_lowers_for_gpus_and_tpus():
    def job(key):
        data = jaxsbi.simulate(key, jaxsbi.TailedUniform([0, 0], [1, 1]), add_noise, 500)
        return jaxsbi.fit(key, data, prior=dist.Uniform(0.0, 1.0))[0].sample(key, data.x[0], 10)

    assert jax.export.export(jax.jit(job), platforms=["cuda", "tpu"])(KEY).out_avals[0].shape == (10, 2)


def test_another_step_count_compiles_nothing(data):
    fit(KEY, data, prior=PRIOR, check_every=2, steps=80)
    with record_compilations() as events:
        fit(KEY, data, prior=PRIOR, check_every=3, steps=120)
    assert not events
