"""Interrupting, resuming and refusing a fit. Every test trains the same tiny model."""

import io
import sys

import jax
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
from helpers import KEY, add_noise, record_compilations

import jaxsbi
from jaxsbi.training import loop

PRIOR = dist.Normal(np.zeros(1), 1.0)
THETA, NOISE = np.random.default_rng(0).normal(size=(2, 200, 1))
OPTIMIZER = optax.noisy_sgd(1e-2, key=0)  # its state holds a typed key


def fit_tiny_model(key=KEY, x=THETA + 0.1 * NOISE, **options):
    defaults = {"optimizer": OPTIMIZER, "simulator": add_noise, "steps": 12, "check_every": 4}
    data = jaxsbi.Simulations(THETA, x, PRIOR)
    return jaxsbi.fit(key, data, estimator=jaxsbi.Gaussian(width=4), checkpoint_every=0, **defaults | options)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    fit_tiny_model(checkpoint=(directory := tmp_path_factory.mktemp("checkpoint")))
    return directory


def test_a_resumed_fit_equals_an_uninterrupted_one(tmp_path, monkeypatch):
    expected, advance, calls = fit_tiny_model(), loop._advance, []

    def interrupt_every_second_call(*arguments, **settings):
        calls.append(None)
        if len(calls) % 2 == 0:
            raise KeyboardInterrupt
        return advance(*arguments, **settings)

    monkeypatch.setattr(loop, "_advance", interrupt_every_second_call)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            fit_tiny_model(checkpoint=tmp_path)
    with record_compilations() as compilations:
        resumed, finished = (fit_tiny_model(checkpoint=tmp_path) for _ in range(2))
    assert not compilations
    assert len(calls) == 3 + 2
    for actual in (resumed, finished):
        jax.tree.map(np.testing.assert_array_equal, actual, expected)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("key", {"key": jax.random.key(1)}),
        ("data", {"x": THETA + 0.1 * NOISE[::-1]}),
        (r"averaging \(from 0.99 to 0.9\)", {"averaging": 0.9}),
        ("optimizer", {"optimizer": optax.noisy_sgd(2e-2, key=0)}),
        ("simulator", {"simulator": lambda key, theta: add_noise(key, 1.05 * theta)}),
    ],
)
def test_another_fit_is_refused_and_the_change_is_named(checkpoint, name, change):
    with pytest.raises(ValueError, match=f"another fit. Changed: {name}"):
        fit_tiny_model(checkpoint=checkpoint, **change)


def test_a_fit_without_a_checkpoint_computes_no_fingerprint(monkeypatch):
    monkeypatch.setattr(loop, "compute_fingerprint", lambda *_: pytest.fail("A fingerprint was computed."))
    fit_tiny_model()


def test_the_progress_bar_says_compiling_only_during_the_first_call(monkeypatch):
    terminal, advance, lines = io.StringIO(), loop._advance, []
    terminal.isatty = lambda: True

    def record_line(*arguments, **settings):
        lines.append(terminal.getvalue().split("\r")[-1])
        return advance(*arguments, **settings)

    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(loop, "_advance", record_line)
    fit_tiny_model()
    assert all(line.startswith("member 1 (Gaussian)") for line in lines)
    assert ["compiling" in line for line in lines] == [True, False, False]
