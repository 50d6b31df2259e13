"""The cast to float32 must keep what float64 data says about the signal."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxsbi import SetSummary
from jaxsbi.inference.inputs import fit_preconditioner, precondition_rows
from jaxsbi.layout import Layout
from jaxsbi.training.entries import Entries
from jaxsbi.training.preconditioner import apply_preconditioner
from jaxsbi.training.warps import choose_warp, quantiles

SIGNAL, SHARED, OTHER, *NOISE = np.random.default_rng(0).normal(size=(203, 1000))


def fit_rows(*columns, **options):
    rows = np.column_stack(columns)
    return rows, fit_preconditioner(
        rows, Entries.of(Layout.of("x", rows), None, False), SIGNAL[:, None], **options
    )


def assert_keeps_signal(rows, preconditioner):
    """A mildly regularized regression on the cast rows recovers it."""
    cast = apply_preconditioner(preconditioner, rows).astype(float)
    standard = (cast - cast.mean(0)) / cast.std(0)
    slopes = np.linalg.lstsq(standard, SIGNAL - SIGNAL.mean(), rcond=1e-3)[0]
    assert np.std(standard @ slopes - SIGNAL) < 0.02


@given(st.integers(-300, 290), st.sampled_from([0, 1e3, 1e13]))
def test_any_units_and_offset_survive_the_cast(exponent, offset):
    assert_keeps_signal(*fit_rows((SIGNAL + offset) * 10.0**exponent, OTHER))


@given(st.floats(2.5, 12), st.floats(0.1, 10), st.sampled_from([1e-45, 1.0]))
def test_a_shared_offset_is_eliminated(exponent, slope, unit):
    shared = 10**exponent * SHARED
    rows, preconditioner = fit_rows(unit * (slope * shared + SIGNAL), OTHER, shared + 7e3)
    assert_keeps_signal(rows, preconditioner)
    np.testing.assert_allclose(preconditioner.invert(preconditioner.transform(rows)), rows, rtol=1e-9)


def test_nested_offsets_and_float32_data_are_decorrelated():
    assert_keeps_signal(
        *fit_rows(1e9 * SHARED + 1e4 * OTHER + SIGNAL, 1e9 * SHARED + 1e4 * OTHER, 1e9 * SHARED)
    )
    assert_keeps_signal(*fit_rows(*np.float32([3e3 * SHARED + SIGNAL, 3e3 * SHARED])))


def test_outliers_and_irrelevant_columns_do_not_enter_an_elimination():
    first = np.where(np.arange(1000) < 5, 1e12, 1e5 * SHARED + SIGNAL)
    (sources, targets, coefficients), *others = fit_rows(first, 1e5 * SHARED, *NOISE)[1].eliminations
    assert (sorted([*sources, *targets]), others) == ([0, 1], [])
    assert coefficients.item() == pytest.approx(1, abs=1e-5)


def test_ordinary_data_needs_no_preconditioner():
    fractions = np.random.default_rng(0).dirichlet(np.ones(3), 1000)
    shared_outliers = np.where(np.arange(1000) < 10, 1e8, [SIGNAL, OTHER]).T
    rounded = [
        np.float32(fractions).astype(float),
        fractions.round(4),
        np.char.mod("%.6g", fractions).astype(float),
    ]
    counts = np.random.default_rng(0).multinomial(3000, fractions)
    for columns in (
        fractions,
        np.float32(fractions),
        *rounded,
        counts,
        fractions > 0.3,
        shared_outliers,
        np.exp(5 * np.c_[SIGNAL, OTHER]),
    ):
        assert fit_rows(columns)[1] is None
    assert fit_rows(SIGNAL, SIGNAL, np.full(1000, 7.0), np.zeros(1000))[1] is None


def test_columns_that_only_follow_theta_are_mixed_only_beyond_float32s_resolution():
    curves = np.outer(SIGNAL, np.arange(1, 9)) + np.outer(SIGNAL**2, np.arange(8)) / 3
    assert fit_rows(curves + 3e-3 * np.transpose(NOISE[:8]))[1] is None
    assert fit_rows(curves + 1e-7 * np.transpose(NOISE[:8]))[1].eliminations


def test_counts_stay_whole_for_a_likelihood():
    total = np.round(1e4 * np.abs(SHARED))
    assert fit_rows(total, total + (SIGNAL > 0))[1].eliminations
    assert fit_rows(total, total + (SIGNAL > 0), keep_integers=True)[1] is None


def test_a_range_beyond_float32_is_logged():
    rows, preconditioner = fit_rows(10 ** (30 * SIGNAL - 100))
    assert_keeps_signal(rows, preconditioner)
    np.testing.assert_allclose(preconditioner.invert(preconditioner.transform(rows)), rows, rtol=1e-9)


def test_the_traced_map_matches_the_host_and_has_the_stated_determinant():
    rows, preconditioner = fit_rows(10 ** (np.clip(9 * OTHER, -25, 25)), 300 * SHARED + SIGNAL, 300 * SHARED)
    assert preconditioner.is_log[0]
    assert preconditioner.eliminations

    @jax.jit
    def transform_row(row):
        result = preconditioner.transform(row)
        log_slope = preconditioner.compute_log_slopes(result).sum()
        return result, preconditioner.invert(result), log_slope, jax.jacobian(preconditioner.transform)(row)

    result, inverse, log_slope, jacobian = transform_row(rows[0])
    np.testing.assert_allclose(result, preconditioner.transform(rows[0]), atol=1e-3)
    np.testing.assert_allclose(inverse, rows[0], rtol=1e-4)
    assert log_slope == pytest.approx(np.linalg.slogdet(np.asarray(jacobian, float))[1], abs=1e-3)


def test_all_trials_of_a_set_share_one_offset_and_scale():
    x = {"trials": 1e-50 * (1e9 + np.array(NOISE[:4]).T), "mask": np.tri(1000, 4) > 0}
    entries = Entries.of(Layout.of("x", x), SetSummary(), False)
    flat = entries.flatten(x)
    cast = entries.layout.unflatten(apply_preconditioner(fit_preconditioner(flat, entries), flat))
    assert np.corrcoef(cast["trials"][x["mask"]], np.array(NOISE[:4]).T[x["mask"]])[0, 1] > 0.9999
    np.testing.assert_array_equal(cast["mask"], x["mask"])


def test_an_overflow_is_not_taken_for_a_failed_run():
    rows, preconditioner = fit_rows(np.append(SIGNAL[1:], 1e300))
    with pytest.raises(ValueError, match="x holds outliers too large for float32"):
        precondition_rows(rows, preconditioner, "x")


@jax.jit
def apply_warp(values, low):
    warp = choose_warp(quantiles(values, len(values)), low, np.inf, True)
    slopes = jax.grad(lambda values: warp(values).sum())(values)
    return warp(values), warp.inverse(warp(values)), warp.log_slope(values), slopes


@given(st.integers(5, 34))
def test_a_warp_resolves_every_decade(decade_count):
    exponents = np.linspace(-decade_count, 0, 1000)[:, None] + 10
    values = np.float32(10**exponents)
    warped, inverse, log_slopes, slopes = apply_warp(values, values[0])
    assert np.corrcoef(warped[20:, 0], exponents[20:, 0])[0, 1] > 0.99
    assert np.all(np.diff(warped[:, 0]) > 0)
    np.testing.assert_allclose(inverse, values, rtol=1e-3)
    np.testing.assert_allclose(log_slopes, np.log(slopes), atol=1e-3)
