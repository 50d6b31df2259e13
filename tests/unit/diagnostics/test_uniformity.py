import numpy as np
import pytest
from scipy import stats

from jaxsbi.diagnostics.uniformity import uniformity


def test_p_values_of_uniform_ranks_are_uniform_and_agree_with_the_band():
    result = uniformity(np.random.default_rng(1).uniform(size=(200, 3000)))
    ecdf, band, p_values = (np.asarray(array) for array in (result.ecdf, result.band, result.p_values))
    assert stats.kstest(p_values, "uniform").statistic < 0.04
    is_outside = ((ecdf < band[0]) | (ecdf > band[1])).any(1)
    assert is_outside.mean() == pytest.approx(0.05, abs=0.012)
    assert np.mean(is_outside == (p_values < 0.05)) > 0.995
