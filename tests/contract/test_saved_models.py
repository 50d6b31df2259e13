"""Models that an earlier release saved give the samples and densities that it recorded."""

import jax
import numpy as np
import pytest
from helpers import DATA_DIRECTORY, KEY, assert_round_trip

import jaxsbi

FIRST = jaxsbi.load(DATA_DIRECTORY / "format-1.jaxsbi")
SECOND = jaxsbi.load(DATA_DIRECTORY / "format-1-models.jaxsbi")
RECORDS = SECOND["conditionals"] | {
    name: {
        "model": model,
        "x": FIRST["given"][name],
        "samples": FIRST["draws"][name],
        "log_probs": FIRST["densities"].get(name),
    }
    for name, model in FIRST["fitted"].items()
}


def assert_close(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=0, atol=2e-3), actual, expected)


@pytest.mark.parametrize("name", RECORDS)
def test_samples_and_densities_are_unchanged(name):
    model, x, samples, log_probs = (RECORDS[name][field] for field in ("model", "x", "samples", "log_probs"))
    assert_close(model.sample(KEY, x, 4), samples)
    if log_probs is not None:
        assert_close(model.log_prob(samples, x), log_probs)


@pytest.mark.parametrize("name", SECOND["codes"])
def test_codes_are_unchanged(name):
    record = SECOND["codes"][name]
    assert_close(record["model"].encode(record["theta"], KEY), record["codes"])
    assert_close(record["model"].decode(record["codes"]), record["decoded"])


def test_simulations_and_records_open_whole_and_everything_can_be_saved_again():
    rounds = SECOND["rounds"]
    assert (len(FIRST["simulations"]), len(rounds.data), bool(rounds.fit.ok)) == (3, 400, True)
    assert_round_trip([SECOND["conditionals"], SECOND["codes"], FIRST["fitted"], rounds.fit])
