"""`validate` passes an exact posterior and names the fault of a miscalibrated one."""

import functools

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from helpers import KEY
from scipy import stats

import jaxsbi
from benchmarks.diagnostics import FAULTS, PRIOR, TAILED, sample, simulator

sample_exact = functools.partial(sample, FAULTS["exact"])


def simulate_examples(proposal, count):
    return jax.device_get(jaxsbi.simulate(jax.random.key(2), proposal, simulator, count, stratify=False))


@pytest.fixture(scope="module")
def tailed_simulations():
    return simulate_examples(TAILED, 2000)


@pytest.mark.parametrize(
    ("fault_name", "message"),
    [
        ("shifted", "shifted high"),
        ("too narrow", "too narrow"),
        ("too wide", "too wide"),
        ("ignores the data", "ignores some of the data"),
    ],
)
def test_report_names_each_fault(tailed_simulations, fault_name, message):
    sampler = functools.partial(sample, FAULTS[fault_name])
    report = jaxsbi.validate(KEY, sampler, tailed_simulations, prior=PRIOR)
    assert not report.ok
    assert message in " ".join(str(report).split())


def test_exact_posterior_passes_and_only_simulations_inside_the_prior_count(tailed_simulations):
    observed = np.array([0.2, -0.4, 0.1])
    report = jaxsbi.validate(KEY, sample_exact, tailed_simulations, prior=PRIOR, observed=observed)
    assert report.ok, report
    assert report.effective == (np.abs(tailed_simulations.theta) <= 1).all(1).sum()


def test_edge_test_detects_a_boundary_fault_that_global_tests_dilute(tailed_simulations):
    def sample_clipped(key, x, n):
        return sample_exact(key, x, n).clip(-0.975, 0.975)

    findings = jaxsbi.validate(KEY, sample_clipped, tailed_simulations, prior=PRIOR).findings
    assert findings["edges"].p_value < min(1e-3, findings["sbc"].p_value, findings["tarp"].p_value)


def test_sorted_simulations_cause_no_false_positive():
    data = simulate_examples(PRIOR, 1000)
    order = np.argsort(data.theta[:, 0])
    sorted_data = jaxsbi.Simulations(data.theta[order], data.x[order], PRIOR)
    assert jaxsbi.validate(KEY, sample_exact, sorted_data, most_cases=100).ok


def test_tailed_simulations_require_a_prior(tailed_simulations):
    with pytest.raises(ValueError, match="not a prior"):
        jaxsbi.validate(KEY, sample_exact, tailed_simulations)


def test_too_few_simulations_raise():
    theta, x = np.random.default_rng(0).uniform(-1, 1, (2, 20, 3))
    with pytest.raises(ValueError, match="Only 20 of 20"):
        jaxsbi.validate(KEY, print, jaxsbi.Simulations(theta, x))


def test_a_table_with_a_fixed_parameter_and_complex_data_in_tiny_units():
    theta, noise = np.random.default_rng(0).normal(size=(2, 500, 2))
    table = pd.DataFrame({"a": theta[:, 0], "fixed": 3.0, "b": theta[:, 1]})
    data = jaxsbi.Simulations(table, 1e-42 * (theta + noise) @ [1, 1j])

    def sample_posterior(key, x, n):
        mean = 1e42 * np.stack([x.real, x.imag], -1)[:, None] / 2
        return np.insert(mean + np.asarray(jax.random.normal(key, (len(x), n, 2))) / 2**0.5, 1, 3.0, -1)

    prior = {"a": stats.norm(), "b": stats.norm(), "fixed": dist.Delta(3.0)}
    report = jaxsbi.validate(KEY, sample_posterior, data, prior=prior, observed=1e-42j)
    assert report.ok, report
    assert report.names == ("a", "b")
    assert "typical" in jaxsbi.validate(KEY, sample_posterior, data, prior=prior, observed=9e-42j).failed
