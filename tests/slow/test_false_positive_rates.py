"""Each calibration test rejects an exact posterior at its nominal rate."""

import jax
import numpy as np
import pytest
from helpers import KEY

from benchmarks.diagnostics import FAULTS, PRIOR, sample, simulator
from jaxsbi import diagnostics


def test_false_positive_rates_are_nominal_under_jit():
    def compute_p_values(key):
        prior_key, simulator_key, sample_key, test_key = jax.random.split(key, 4)
        theta = PRIOR.sample(prior_key, (101,))
        x = simulator(simulator_key, theta)
        samples = sample(FAULTS["exact"], sample_key, x, 5)
        observed, observed_samples = x[0], samples[0]
        samples, theta, x = samples[1:], theta[1:], x[1:]
        return {
            "sbc": diagnostics.sbc(test_key, samples, theta).p_value,
            "tarp": diagnostics.tarp(test_key, samples, theta, diagnostics.references_from(x, theta)).p_value,
            "local": diagnostics.local_c2st(test_key, samples, theta, x, observed, observed_samples).p_value,
            "typicality": diagnostics.typicality(test_key, x, observed).p_value,
        }

    results = jax.jit(lambda keys: jax.lax.map(compute_p_values, keys))(jax.random.split(KEY, 300))
    for name, p_values in jax.device_get(results).items():
        assert np.mean(p_values < 0.1) == pytest.approx(0.1, abs=0.05), name
