"""Assertions and small simulators that every test tier shares."""

import contextlib
import tempfile
from pathlib import Path

import jax
import numpy as np

import jaxsbi

KEY = jax.random.key(0)
ROOT = Path(__file__).parent.parent
DATA_DIRECTORY = ROOT / "tests" / "data"


def add_noise(key, theta):
    return theta + 0.1 * jax.random.normal(key, theta.shape)


def assert_moments(samples, mean, std):
    """The sample mean is within 0.2 std of ``mean``, and the sample std within 20% of ``std``."""
    samples = np.asarray(samples, float)
    assert np.all(np.abs(samples.mean(0) - mean) < 0.2 * np.asarray(std)), (samples.mean(0), mean)
    np.testing.assert_allclose(samples.std(0), std, rtol=0.2)


def save_and_load(value, own=()):
    with tempfile.TemporaryDirectory() as directory:
        jaxsbi.save(f"{directory}/file", value)
        return jaxsbi.load(f"{directory}/file", own)


def assert_round_trip(fitted, own=()):
    """A loaded copy has the same static fields and the same arrays, and so is the same model."""
    loaded = save_and_load(fitted, own)
    assert jax.tree.structure(loaded) == jax.tree.structure(fitted)
    for actual, expected in zip(jax.tree.leaves(loaded), jax.tree.leaves(fitted), strict=True):
        np.testing.assert_array_equal(actual, expected)


@contextlib.contextmanager
def record_compilations():
    """Yield a list that gets one entry for each program that XLA compiles."""
    events = []

    def record_event(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)
