"""Simulators for workers are closures: they are pickled by value, so workers need not import this file."""

import io
import os
import sys
import time

import jax
import joblib
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY

from jaxsbi import simulate_external

PRIOR = dist.Uniform(np.zeros(2, np.float32), 1.0)


def test_runs_differ_from_each_other_and_depend_on_the_key_alone():
    def get_outputs(key, workers):
        return simulate_external(key, PRIOR, lambda rng, theta: rng.normal(), 64, workers=workers).x

    serial = get_outputs(KEY, 1)
    assert len(set(serial)) == 64
    assert np.array_equal(serial, get_outputs(jax.random.PRNGKey(0), 2))
    assert not set(serial) & set(get_outputs(jax.random.key(1), 1))
    with joblib.parallel_config(backend="threading"):
        assert np.array_equal(serial, get_outputs(KEY, 2))


@pytest.mark.parametrize(
    "failure",
    [None, np.nan, np.array(np.nan), np.ma.masked, [1, np.nan, 3], np.ma.masked_equal([1, -9, 3], -9)],
    ids=["None", "NaN", "NaN array", "masked", "NaN entry", "masked entry"],
)
def test_failures_are_kept(failure):
    with pytest.warns(UserWarning, match="simulations failed"):
        data = simulate_external(KEY, PRIOR, lambda rng, theta: failure if theta[0] < 0.5 else [1, 2, 3], 20)
    assert np.array_equal(data.failed, data.theta[:, 0] < 0.5)


def test_none_in_a_dict_is_a_failure():
    with pytest.warns(UserWarning, match="simulations failed"):
        data = simulate_external(KEY, PRIOR, lambda rng, theta: {"y": None if theta[0] < 0.5 else theta}, 20)
    assert np.array_equal(data.failed, data.theta[:, 0] < 0.5)


def test_a_reused_output_buffer_is_copied():
    buffer = np.zeros(2)
    data = simulate_external(KEY, PRIOR, lambda rng, theta: np.multiply(theta, 2, out=buffer), 5)
    np.testing.assert_array_equal(data.x, 2 * data.theta)


def test_a_crash_is_retried_then_stored_as_failed_and_named(tmp_path):
    theta = simulate_external(KEY, PRIOR, lambda rng, theta: theta, 12).theta
    log = tmp_path / "crashes"

    def crash(rng, row):
        if row[0] == theta[3, 0]:
            with log.open("a") as file:
                file.write("x")
            os._exit(7)
        return row

    for workers in (2, 1):  # the second call would end this process if it repeated the run
        with pytest.warns(UserWarning, match=r"Run 3 killed its worker \(exit code 7\)") as caught:
            data = simulate_external(KEY, PRIOR, crash, 12, workers=workers, store=tmp_path)
        assert str(theta[3]) in str(caught[0].message)
        assert np.flatnonzero(data.failed).tolist() == [3]
        assert log.read_text() == "xx"


def test_a_timeout_stops_the_process_of_a_single_worker(tmp_path):
    theta = simulate_external(KEY, PRIOR, lambda rng, theta: theta, 4).theta

    def hang(rng, row):
        if row[0] == theta[1, 0]:
            (tmp_path / "pid").write_text(str(os.getpid()))
            time.sleep(60)
        return row

    with pytest.warns(UserWarning, match="Run 1 exceeded timeout=1, at theta"):
        data = simulate_external(KEY, PRIOR, hang, 4, timeout=1)
    assert np.flatnonzero(data.failed).tolist() == [1]
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


def test_an_interrupt_holds_the_finished_runs():
    calls = []

    def interrupt(rng, theta):
        calls.append(theta)
        if len(calls) > 3:
            raise KeyboardInterrupt
        return theta

    with pytest.raises(KeyboardInterrupt) as failure:
        simulate_external(KEY, PRIOR, interrupt, 10)
    assert len(failure.value.simulations) == 3


@pytest.mark.parametrize(("is_terminal", "progress"), [(True, True), (True, False), (False, True)])
def test_progress_is_shown_only_on_a_terminal(monkeypatch, is_terminal, progress):
    class Stream(io.StringIO):
        def isatty(self):
            return is_terminal

    monkeypatch.setattr(sys, "stderr", stream := Stream())
    simulate_external(KEY, PRIOR, lambda rng, theta: theta, 3, progress=progress)
    assert "Simulating" in stream.getvalue() if is_terminal and progress else not stream.getvalue()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"simulator": lambda rng, theta: np.zeros(rng.integers(1, 3))}, ValueError, "gave the shape"),
        ({"simulator": lambda rng, theta: "text"}, TypeError, "simulator's output"),
        ({"simulator": 3}, TypeError, "simulator must be a function"),
        ({"timeout": 0}, ValueError, "timeout must be .* got 0"),
        ({"timeout": "1"}, ValueError, "timeout must be .* got '1'"),
        ({"workers": 0}, ValueError, "workers must be at least 1"),
    ],
)
def test_bad_input(options, error, message):
    with pytest.raises(error, match=message):
        simulate_external(KEY, PRIOR, n=20, **{"simulator": lambda rng, theta: theta} | options)


def test_a_timeout_is_refused_where_it_cannot_stop_a_run():
    with joblib.parallel_config(backend="threading"), pytest.raises(ValueError, match="timeout=5 needs"):
        simulate_external(KEY, PRIOR, lambda rng, theta: theta, 3, timeout=5)
