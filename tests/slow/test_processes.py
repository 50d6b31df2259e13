"""External simulators in worker processes that crash, hang or are killed."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
import numpyro.distributions as dist
import psutil
import pytest
from helpers import KEY, ROOT

from jaxsbi import simulate_external

PRIOR = dist.Uniform()


def test_runs_at_one_theta_differ_and_do_not_depend_on_the_worker_count():
    serial, parallel = (
        simulate_external(KEY, dist.Delta(1.0), lambda rng, theta: theta + rng.normal(), 64, workers=count).x
        for count in (1, 4)
    )
    assert len(set(serial)) == 64
    assert np.array_equal(serial, parallel)


def test_workers_do_not_import_jax_and_run_the_replay(tmp_path):
    parent_id = os.getpid()

    def inspect_process(rng, theta):
        return ["jax" in sys.modules, os.getpid() == parent_id]

    for n in (4, 6):
        assert not simulate_external(KEY, PRIOR, inspect_process, n, workers=2, store=tmp_path).x.any()


def test_a_fatal_signal_fails_its_run_and_restarts_no_other(tmp_path):
    def crash(rng, theta):
        if theta > 0.8:
            os.kill(os.getpid(), signal.SIGKILL)
        (tmp_path / str(theta)).touch(exist_ok=False)
        time.sleep(0.05)
        return theta

    with pytest.warns(UserWarning, match=r"killed its worker \(exit code -9\)"):
        data = simulate_external(KEY, PRIOR, crash, 16, workers=3)
    assert np.array_equal(data.failed, data.theta > 0.8)


def test_a_transient_crash_succeeds_on_retry(tmp_path):
    def crash_once(rng, theta):
        if theta > 0.8 and not (marker := tmp_path / str(theta)).exists():
            marker.touch()
            os._exit(1)
        return theta

    data = simulate_external(KEY, PRIOR, crash_once, 16, workers=2)
    assert any(tmp_path.iterdir())
    np.testing.assert_array_equal(data.x, data.theta)


def test_a_timeout_kills_subprocesses_and_a_store_of_timeouts_is_run_again(tmp_path):
    def wait_for_subprocess(rng, theta):
        with subprocess.Popen(["sleep", "60"]) as process:
            (tmp_path / f"{process.pid}.pid").touch()

    with pytest.warns(UserWarning, match="2 of 2 simulations failed"):
        simulate_external(KEY, PRIOR, wait_for_subprocess, 2, workers=2, timeout=2, store=tmp_path)
    process_ids = [int(path.stem) for path in tmp_path.glob("*.pid")]
    assert len(process_ids) == 2
    for process_id in filter(psutil.pid_exists, process_ids):
        assert psutil.Process(process_id).status() == psutil.STATUS_ZOMBIE
    assert simulate_external(KEY, PRIOR, lambda rng, theta: theta, 2, store=tmp_path).num_failed == 0


def test_start_up_does_not_count_towards_the_timeout():
    class SlowToLoad:
        def __call__(self, rng, theta):
            return theta

        def __reduce__(self):
            return (lambda: time.sleep(2) or (lambda rng, theta: theta)), ()

    assert simulate_external(KEY, PRIOR, SlowToLoad(), 2, timeout=1).num_failed == 0


def test_a_simulator_that_workers_cannot_load_is_an_error():
    class Unloadable:
        def __call__(self, rng, theta):
            return theta

        def __reduce__(self):
            return int, ("not a number",)

    with pytest.raises(RuntimeError, match="before it began run"):
        simulate_external(KEY, PRIOR, Unloadable(), 4, workers=2)


def test_a_killed_job_resumes(tmp_path):
    """Uniform samples, unlike normal ones, round alike however each process compiles them."""
    code = """if True:
        import sys, time, jax, numpyro.distributions as dist, jaxsbi
        def simulate_slowly(rng, theta):
            print(flush=True)
            time.sleep(0.01)
            return theta + rng.normal()
        jaxsbi.simulate_external(jax.random.key(0), dist.Uniform(), simulate_slowly, 1000, store=sys.argv[1])
    """
    with subprocess.Popen(
        [sys.executable, "-c", code, tmp_path], cwd=ROOT, stdout=subprocess.PIPE
    ) as process:
        process.stdout.read(20)
        time.sleep(0.005)
        process.kill()
    calls = []
    data = simulate_external(
        KEY, PRIOR, lambda rng, theta: calls.append(0) or theta + rng.normal(), 1000, store=tmp_path
    )
    assert 1 < len(calls) <= 982  # one is the replay
    expected = simulate_external(KEY, PRIOR, lambda rng, theta: theta + rng.normal(), 1000)
    np.testing.assert_array_equal((data.theta, data.x), (expected.theta, expected.x))
