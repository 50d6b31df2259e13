"""The README's job at the shipped defaults: a tailed proposal, distillation and the prior correction."""

import importlib
import json

import jax
import numpy as np
import pytest
from helpers import KEY, assert_round_trip, record_compilations
from problems import (
    GRID,
    PRIOR,
    PROPOSAL,
    compute_divergence,
    compute_log_joint,
    compute_signal,
    simulate_signal,
)
from scipy import special

import jaxsbi
from jaxsbi import Simulations, files, fit, simulate

distil = importlib.import_module("jaxsbi.inference.distil")
pytestmark = pytest.mark.computes


@pytest.fixture(scope="module")
def data():
    return simulate(KEY, PROPOSAL, simulate_signal, 1200)


@pytest.fixture(scope="module")
def posterior(data):
    return fit(KEY, data, prior=PRIOR)[0]


def test_the_posterior_is_close_to_the_exact_one(posterior):
    assert -0.05 < compute_divergence(posterior) < 0.3


@pytest.mark.parametrize("theta", [(0.0, 0.5), (0.95, 1.0)], ids=["interior", "corner"])
def test_samples_weigh_the_modes_by_the_prior_and_stay_inside_it(posterior, theta):
    x = compute_signal(np.array(theta))
    samples, masses = np.asarray(posterior.sample(KEY, x, 4000)), special.softmax(compute_log_joint(GRID, x))
    assert np.abs(samples).max() < 1
    assert len(np.unique(samples, axis=0)) == 4000
    edges = [np.linspace(-1, 1, 5), [-1, 0, 1]]
    actual, expected = (
        np.histogramdd(samples, edges)[0] / 4000,
        np.histogramdd(GRID, edges, weights=masses)[0],
    )
    assert np.abs(actual - expected).sum() / 2 < 0.12


def test_distillation_helps_a_wrong_surrogate_is_ignored_and_a_second_fit_compiles_nothing(
    data, posterior, monkeypatch
):
    fit_teacher, train, arguments = distil._teacher, distil.train, {}

    def fit_biased_teacher(key, effort, learner, pairs):
        arguments["pairs"] = pairs
        return fit_teacher(
            key, effort, learner, Simulations(pairs.theta, jax.device_put(np.asarray(pairs.x) + 1))
        )

    def record_rows(key, estimator, rows, *others, **options):
        arguments.setdefault("rows", rows)
        return train(key, estimator, rows, *others, **options)

    monkeypatch.setattr(distil, "_teacher", fit_biased_teacher)
    monkeypatch.setattr(distil, "train", record_rows)
    key = jax.random.key(1)
    with record_compilations() as events:
        direct, info = fit(key, data, prior=PRIOR)
    assert not events
    assert len(set(info.best_loss.tolist())) == 3  # no member is the student
    assert compute_divergence(posterior) < compute_divergence(direct) / 2
    # The surrogate never sees the validation rows, which come first.
    features = jax.jit(jax.vmap(direct.conditional.model.scaling.read))([arguments["pairs"].x])[0]
    distances = np.abs(np.asarray(arguments["rows"].x)[:, None] - np.asarray(features)).sum(2).min(1)
    assert distances[:120].min() > 1e-4 > distances[120:].max()


def test_sampling_ends_far_from_the_data(posterior):
    assert posterior.check(KEY, [[40, -40], [0.9, 0.5]]).unfamiliar.tolist() == [True, False]
    # Whether any mass stays in the box depends on the network's extrapolation, which varies by processor.
    with pytest.raises((RuntimeError, UserWarning), match="outside the simulations"):
        posterior.sample(KEY, [40, -40], 4000)


def test_it_can_be_saved_with_every_setting(posterior, tmp_path):
    assert_round_trip(posterior)
    jaxsbi.save(tmp_path / "file", posterior)
    assert '"head_depth": 1' in json.dumps(files.read(tmp_path / "file")[0])
    x = [0.5, 0.25]
    np.testing.assert_array_equal(
        jaxsbi.load(tmp_path / "file").sample(KEY, x, 4000), posterior.sample(KEY, x, 4000)
    )
