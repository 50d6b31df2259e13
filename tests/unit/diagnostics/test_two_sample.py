import jax
import numpy as np
import pytest
from helpers import KEY
from scipy import stats
from sklearn.linear_model import LogisticRegression

from jaxsbi.diagnostics import c2st, logistic_error_rate

A, B = np.random.default_rng(0).normal(size=(2, 3000, 2))


@pytest.mark.computes
def test_c2st_balances_its_classes_and_accepts_dicts():
    assert float(c2st(KEY, {"t": A[:600, 0]}, {"t": np.sort(B[:, 0])})) == pytest.approx(0.5, abs=0.04)


def test_logistic_error_rate_detects_a_shift_but_not_a_scale():
    scores = logistic_error_rate(KEY, A, np.stack([B, 3 * B, B + np.array([1, 0]), B + 100]))
    np.testing.assert_allclose(scores, [0.5, 0.5, stats.norm.cdf(-0.5), 0], atol=0.05)


def test_logistic_error_rate_matches_scikit_learn():
    points, labels = np.concatenate([A, B + 0.5]), np.repeat([0, 1], 3000)
    expected = 1 - LogisticRegression().fit(points, labels).score(points, labels)
    assert float(logistic_error_rate(KEY, A, B + 0.5)) == pytest.approx(expected, abs=0.025)


@pytest.mark.parametrize("score", [c2st, logistic_error_rate])
def test_invalid_samples_raise_or_give_nan_under_jit(score):
    with_nan = np.where(A > 3, np.nan, A)[:300]
    for samples, message in ((with_nan, "NaN"), (A[:5], "20 or more"), (A[:, :1], "must match")):
        with pytest.raises(ValueError, match=message):
            score(KEY, A, samples)
    assert np.isnan(jax.jit(score)(KEY, A[:300], with_nan * np.nan))
