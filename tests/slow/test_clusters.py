"""External simulators on a Dask cluster on the loopback interface."""

import concurrent.futures
import os
import time

import dask
import distributed
import joblib
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY

from jaxsbi import simulate_external

PRIOR = dist.Uniform()


@pytest.fixture
def cluster():
    """It starts with one core."""
    options = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "worker_dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        distributed.LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster,
        distributed.Client(cluster),
    ):
        yield cluster


def simulate_on_cluster(simulator, n):
    with joblib.parallel_config(backend="dask"):
        return simulate_external(KEY, PRIOR, simulator, n, workers=-1)


def test_a_cluster_of_one_core_does_the_runs_and_gives_the_same_result(cluster):
    def simulator(rng, theta):
        return {"y": theta + rng.normal(), "process_id": os.getpid()}

    data, expected = simulate_on_cluster(simulator, 40), simulate_external(KEY, PRIOR, simulator, 40)
    assert os.getpid() not in data.x["process_id"]
    np.testing.assert_array_equal((data.theta, data.x["y"]), (expected.theta, expected.x["y"]))


def test_concurrency_grows_with_the_cluster(cluster, tmp_path):
    def wait_for_three_workers(rng, theta):
        (tmp_path / str(os.getpid())).touch()
        deadline = time.monotonic() + 60
        while len(list(tmp_path.iterdir())) < 3 and time.monotonic() < deadline:
            time.sleep(0.05)
        return len(list(tmp_path.iterdir()))

    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        future = executor.submit(simulate_on_cluster, wait_for_three_workers, 8)
        while not any(tmp_path.iterdir()) and not future.done():
            time.sleep(0.05)
        cluster.scale(3)
        assert (future.result().x == 3).all()


def test_a_run_that_kills_its_worker_fails_alone(cluster):
    crashing_theta = simulate_external(KEY, PRIOR, lambda rng, theta: theta, 6).x[2]
    with pytest.warns(UserWarning, match="Run 2 killed its worker"):
        data = simulate_on_cluster(lambda rng, theta: os._exit(1) if theta == crashing_theta else theta, 6)
    assert np.flatnonzero(data.failed).tolist() == [2]
