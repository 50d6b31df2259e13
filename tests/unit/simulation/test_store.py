import functools
import shutil

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import DATA_DIRECTORY, KEY

from jaxsbi import simulate_external

PRIOR = dist.Uniform(np.zeros(2, np.float32), 1.0)


@pytest.fixture
def run_with_store(tmp_path):
    return functools.partial(simulate_external, KEY, PRIOR, store=tmp_path)


def make_simulator(calls=None, shift=0.0):
    def simulator(rng, theta):
        if calls is not None:
            calls.append(theta)
        return {"y": 1e9 + shift + theta + rng.normal(size=2), "count": rng.poisson(3)}

    return simulator


def assert_same(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, (actual.theta, actual.x), (expected.theta, expected.x))


def test_a_later_call_runs_what_is_missing_and_one_replay(run_with_store):
    for n, expected_count in [(10, 10), (25, 16), (20, 1)]:
        data = run_with_store(make_simulator(calls := []), n)
        assert len(calls) == expected_count
    assert_same(data, simulate_external(KEY, PRIOR, make_simulator(), 20))


@pytest.mark.parametrize(
    ("name", "value"),
    [("key", jax.random.key(1)), ("proposal", dist.Uniform(np.zeros(2, np.float32), 1.01)), ("tag", "v2")],
)
def test_another_identity_is_refused(run_with_store, tmp_path, name, value):
    run_with_store(make_simulator(), 5)
    with pytest.raises(ValueError, match=f"another {name}"):
        simulate_external(
            **{"key": KEY, "proposal": PRIOR, name: value}, simulator=make_simulator(), n=5, store=tmp_path
        )


@pytest.mark.parametrize("n", [5, 15], ids=["no new run", "new runs"])
@pytest.mark.parametrize(
    ("simulator", "message"),
    [
        (make_simulator(shift=0.01), r"gave x\['y'\]\[0\] = .* stored value"),
        (lambda rng, theta: {"y": np.zeros(3), "count": 1}, r"shape .*\(3,\)"),
        (lambda rng, theta: theta, "shape"),
        (lambda rng, theta: None, "failed, but the stored run succeeded"),
        (lambda rng, theta: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_another_simulator_is_refused(run_with_store, simulator, message, n):
    run_with_store(make_simulator(), 10)
    with pytest.raises(ValueError, match=f"another simulator.*{message}.*verify_store=False"):
        run_with_store(simulator, n)
    assert_same(run_with_store(make_simulator(), 15), simulate_external(KEY, PRIOR, make_simulator(), 15))


@pytest.mark.parametrize("n", [1, 10])
@pytest.mark.parametrize(("scale", "rounding"), [(np.float64(1e-30), 1e-9), (np.float32(1e9), 3e-7)])
def test_rounding_is_accepted_at_any_scale(run_with_store, scale, rounding, n):
    def make_scaled(factor):
        return lambda rng, theta: (theta * scale * factor).astype(scale.dtype)

    run_with_store(make_scaled(1), n)
    run_with_store(make_scaled(1 + rounding), n)
    with pytest.raises(ValueError, match="another simulator"):
        run_with_store(make_scaled(1.01), n)


def test_the_replay_avoids_failed_runs_and_outputs_of_zero(run_with_store):
    theta = simulate_external(KEY, PRIOR, lambda rng, theta: theta, 3).theta[:, 0].tolist()

    def make_lookup(last_output):
        return lambda rng, row: [None, 0, last_output][theta.index(row[0])]

    with pytest.warns(UserWarning, match="1 of 3"):
        run_with_store(make_lookup(1), 3)
    with pytest.raises(ValueError, match="another simulator: run 2"):
        run_with_store(make_lookup(2), 1)


@pytest.mark.filterwarnings("ignore:.*simulations failed")
@pytest.mark.parametrize("failure", [None, [np.nan, np.nan]])
def test_a_store_of_failed_runs_is_verified(run_with_store, failure):
    run_with_store(lambda rng, theta: failure, 10)
    assert run_with_store(lambda rng, theta: failure, 12).num_failed == 12
    with pytest.raises(ValueError, match=r"another simulator.*the stored run failed"):
        run_with_store(lambda rng, theta: theta if theta[0] > 0.5 else failure, 12)


def test_an_irreproducible_simulator_can_skip_the_replay(run_with_store):
    calls = []

    def count_calls(rng, theta):
        calls.append(theta)
        return len(calls)

    run_with_store(count_calls, 3)
    assert run_with_store(count_calls, 5, verify_store=False).x.tolist() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("workers", [1, 2])
def test_an_exception_has_its_theta_and_the_mended_simulator_resumes(run_with_store, workers):
    simulator = make_simulator()

    def raise_if_large(rng, theta):
        if theta[0] > 0.9:
            raise ZeroDivisionError("too large")
        return simulator(rng, theta)

    with pytest.raises(ZeroDivisionError, match="at theta") as failure:
        run_with_store(raise_if_large, 200, workers=workers)
    assert failure.value.theta[0] > 0.9
    data = run_with_store(make_simulator(calls := []), 200)
    assert len(calls) == 200 - len(failure.value.simulations) + 1
    assert_same(data, simulate_external(KEY, PRIOR, simulator, 200))


def test_complex_and_boolean_outputs_survive(run_with_store):
    def simulator(rng, theta):
        return {"visibility": theta[0] + 1j * theta, "is_detected": theta[0] > 0.5}

    run_with_store(simulator, 5)
    data = run_with_store(simulator, 8)
    assert_same(data, simulate_external(KEY, PRIOR, simulator, 8))
    np.testing.assert_array_equal(data.x["visibility"].imag, data.theta)
    with pytest.raises(ValueError, match="another simulator"):
        run_with_store(lambda rng, theta: jax.tree.map(np.conj, simulator(rng, theta)), 8)


def test_a_store_of_format_1_still_opens(run_with_store, tmp_path):
    shutil.copy(DATA_DIRECTORY / "store-1.sqlite", tmp_path / "runs.sqlite")
    calls = []
    data = run_with_store(lambda rng, theta: calls.append(theta) or 2 * theta, 3)
    assert len(calls) == 1
    np.testing.assert_allclose(data.x, 2 * data.theta)


def test_a_damaged_store_is_refused(run_with_store, tmp_path):
    (tmp_path / "runs.sqlite").write_bytes(b"not a database" * 100)
    with pytest.raises(ValueError, match="damaged"):
        run_with_store(make_simulator(), 3)
