import numpy as np
import pytest
from helpers import KEY
from hypothesis import given
from hypothesis import strategies as st

from jaxsbi import TailedUniform, proposals


def test_budgets_match_the_paper():
    np.testing.assert_allclose(proposals.tail_share([2, 4, 8, 12]), [0.361, 0.591, 0.833, 0.932], atol=1e-3)
    assert float(proposals.crossover_dimension()) == pytest.approx(3.10, abs=0.01)
    assert 2 * float(proposals.widest_fraction(4)) == pytest.approx(0.15097, abs=1e-5)


@pytest.mark.parametrize("tail", ["gaussian", "exponential", "linear", "flat"])
def test_budgets_match_samples(tail):
    max_norm = np.abs(TailedUniform(-np.ones(3), 1, tail=tail, fraction=0.2).sample(KEY, (50_000,))).max(1)
    tail_fraction, edge_fraction = np.mean(max_norm > 1), np.mean((max_norm > 0.8) & (max_norm <= 1))
    assert tail_fraction == pytest.approx(float(proposals.tail_share(3, 0.2)), abs=0.01)
    assert edge_fraction == pytest.approx(float(proposals.edge_share(3, 0.1, 0.2)), abs=0.01)


@given(st.integers(1, 100), st.floats(0.01, 0.99))
def test_widest_fraction_inverts_tail_share(dimension, tail_fraction):
    actual = proposals.tail_share(dimension, proposals.widest_fraction(dimension, tail_fraction))
    assert float(actual) == pytest.approx(tail_fraction, abs=1e-5)
