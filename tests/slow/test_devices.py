"""Several devices, and two processes on the loopback address."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import KEY, ROOT, assert_moments
from problems import compute_divergence

import jaxsbi

SCRIPT = Path(__file__).with_name("on_devices.py")


def run_together(directory, *argument_lists):
    settings = {
        "PYTHONPATH": str(ROOT),
        "JAX_PLATFORMS": "cpu",
        "JAX_COMPILATION_CACHE_DIR": jax.config.jax_compilation_cache_dir,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.1",
    }
    processes = [
        subprocess.Popen([sys.executable, SCRIPT, directory, *arguments], env=os.environ | settings)
        for arguments in argument_lists
    ]
    try:
        assert [process.wait(600) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()


@pytest.fixture(scope="module")
def on_one_host(tmp_path_factory):
    run_together(directory := tmp_path_factory.mktemp("devices"), [])
    return jaxsbi.load(directory / "devices")


def assert_agree(actual, reference):
    for name, values in actual["found"].items():
        np.testing.assert_allclose(values, reference["found"][name], atol=1e-3, err_msg=name)
    reopened = actual["posterior"].sample(KEY, reference["found"]["x"][:3], 5)
    np.testing.assert_allclose(reopened, reference["found"]["samples"], atol=1e-3)


def test_four_devices_give_the_results_of_one_with_counts_that_do_not_divide(on_one_host):
    assert_agree(on_one_host["four"], on_one_host["one"])
    assert_moments(on_one_host["nuts"], 3, 1)


def test_two_processes_give_them_too(on_one_host, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    run_together(tmp_path, ["0", port], ["1", port])
    for process in range(2):
        assert_agree(jaxsbi.load(tmp_path / f"process{process}"), on_one_host["one"])


@pytest.mark.computes
def test_distillation_on_two_devices(tmp_path):
    code = """if True:
        import sys, jax, jaxsbi, problems
        key = jax.random.key(0)
        data = jaxsbi.simulate(key, problems.PROPOSAL, problems.simulate_signal, 1200)
        jaxsbi.save(sys.argv[1], jaxsbi.fit(key, data, prior=problems.PRIOR, devices=2))
    """
    settings = {
        "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}",
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "2",
    }
    subprocess.run([sys.executable, "-c", code, tmp_path / "file"], env=os.environ | settings, check=True)
    posterior, info = jaxsbi.load(tmp_path / "file")
    assert len(set(info.best_loss.tolist())) < 3  # the student has several slots
    assert -0.05 < compute_divergence(posterior) < 0.3
