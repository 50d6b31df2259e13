import jax
import numpy as np
import pytest
from helpers import KEY
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.sbibm_data import judge
from jaxsbi import tasks
from jaxsbi.diagnostics import c2st

pytestmark = pytest.mark.computes

A, B = np.random.default_rng(0).normal(size=(2, 3000, 2))


def test_c2st_matches_scikit_learn():
    reference = tasks.two_moons().reference
    first, second = (np.asarray(reference(key, [0.0, 0.0], 3000)) for key in jax.random.split(KEY))
    for samples in (second, second + 0.01 * B, second + 0.05 * B):
        assert float(c2st(KEY, first, samples)) == pytest.approx(judge(first, samples), abs=0.04)


@pytest.fixture(scope="module")
def unscaled_score():
    return float(c2st(KEY, A[:300], 2 * B[:300]))


@given(exponent=st.floats(-60, 60), offset=st.floats(-1e6, 1e6))
def test_c2st_is_invariant_to_units_and_offsets(unscaled_score, exponent, offset):
    unit = np.array([10.0**exponent, 1.0])
    actual = c2st(KEY, (A[:300] + offset) * unit, (2 * B[:300] + offset) * unit)
    assert float(actual) == pytest.approx(unscaled_score, abs=0.03)
