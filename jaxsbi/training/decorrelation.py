"""Finding columns that are nearly linear functions of others, whose small differences hold the signal."""

import dataclasses

import numpy as np
import scipy  # loads linalg on first use

from jaxsbi.training.preconditioner import MAX_RATIO, MAX_RESOLVED_RATIO, Elimination, Preconditioner

_MAX_CROSSED, _MAX_TERMS = 6, 128
_MAX_ELIMINATIONS = 4
_MIN_ROWS = 20
_MIN_T_STATISTIC = 5.0


def decorrelate_columns(
    preconditioner: Preconditioner, rows: np.ndarray, is_candidate: np.ndarray, theta: np.ndarray | None
) -> Preconditioner:
    """Replace each column that is nearly a linear function of others by its residual.

    Columns that only follow the same θ closely are better left alone, so `MAX_RATIO` applies to what a
    polynomial of ``theta`` leaves of them. `MAX_RESOLVED_RATIO` applies in any case.
    """
    columns = np.flatnonzero(is_candidate & ~preconditioner.is_log)
    if len(rows) < _MIN_ROWS or len(columns) < 2:
        return preconditioner
    # A residual of this size is rounding error, as in fractions that sum to one, and must not be amplified.
    rounding = _estimate_rounding(rows[:256, columns].astype(float)) / preconditioner.scale[columns]
    tests = [(np.ones((len(rows), 1)), MAX_RESOLVED_RATIO)]
    if theta is not None:
        tests.insert(0, (_build_polynomials(theta), MAX_RATIO))
    for _ in range(_MAX_ELIMINATIONS):
        values = preconditioner.transform(rows)[:, columns]
        found = next(filter(None, (_find_elimination(values, rounding, *test) for test in tests)), None)
        if found is None:
            break
        sources, targets, coefficients = found
        rounding[targets] += rounding[sources] @ np.abs(coefficients)
        eliminations = (*preconditioner.eliminations, (columns[sources], columns[targets], coefficients))
        preconditioner = dataclasses.replace(preconditioner, eliminations=eliminations)
    if not preconditioner.eliminations:
        return preconditioner
    # The medians map to zero, so that no residual keeps a large offset.
    involved = np.concatenate([indices for each in preconditioner.eliminations for indices in each[:2]])
    medians = np.zeros(rows.shape[1])
    medians[involved] = np.median(preconditioner.transform(rows)[:, involved], 0)
    return dataclasses.replace(preconditioner, offset=preconditioner.invert(medians))


def _estimate_rounding(rows: np.ndarray) -> np.ndarray:
    """A bound on each column's rounding error. A float64 column may come from float32, or from text."""
    with np.errstate(over="ignore"):
        was_float32 = (rows == rows.astype(np.float32)).all(0)
    is_whole = (rows == np.round(rows)).all(0)
    rounding = np.where(was_float32 & ~is_whole, 5e-7, 1e-14) * np.abs(rows).mean(0)
    unit = 10 ** np.floor(np.log10(np.maximum(np.abs(rows), 1e-290)))
    for step in 10.0 ** np.arange(-11, -1):
        remainders = (rows / (step * unit) + 0.5) % 1 - 0.5
        is_decimal = (np.abs(remainders) < 0.2).all(0) & ~is_whole
        rounding = np.where(is_decimal, np.maximum(rounding, step * unit.max(0) / 2), rounding)
    return rounding


def _build_polynomials(theta: np.ndarray) -> np.ndarray:
    """A constant, θ, and products of its first columns, with at least four rows for each term."""
    centered = theta - np.median(theta, 0)
    standard = centered / np.maximum(np.abs(centered).max(0), np.finfo(float).tiny)
    first, second = np.triu_indices(min(theta.shape[1], _MAX_CROSSED))
    terms = np.column_stack([np.ones(len(theta)), standard, standard[:, first] * standard[:, second]])
    return terms[:, : min(len(theta) // 4, _MAX_TERMS)]


def _find_elimination(
    rows: np.ndarray, rounding: np.ndarray, design: np.ndarray, max_ratio: float
) -> Elimination | None:
    """Find columns that others predict to one part in ``max_ratio``, after a regression on ``design``."""
    low, median, high = np.percentile(rows, [16, 50, 84], axis=0)
    # A few extreme rows would make any two columns look proportional.
    is_typical = ((np.abs(rows - median) < 5 * (high - low)) | (high == low)).all(1)
    if is_typical.sum() < max(_MIN_ROWS, 2 * design.shape[1]):
        return None
    rows, design = rows[is_typical] - median, design[is_typical]
    residuals = rows - design @ np.linalg.lstsq(design, rows)[0]
    stds = residuals.std(0)
    if len(columns := np.flatnonzero((stds > rounding) & (high > low))) < 2:
        return None
    sources, targets, slopes = _select_sources(residuals[:, columns] / stds[columns], max_ratio)
    sources, targets = columns[sources], columns[targets]
    coefficients = slopes * stds[targets] / stds[sources, None]
    remainders = (rows[:, targets] - rows[:, sources] @ coefficients).std(0)
    is_resolved = remainders > rounding[targets] + rounding[sources] @ np.abs(coefficients)
    if not len(sources) or not is_resolved.any():
        return None
    return sources, targets[is_resolved], coefficients[:, is_resolved]


def _select_sources(standard: np.ndarray, max_ratio: float) -> Elimination:
    """Split standardized columns into sources and the targets that they predict, with the slopes."""
    gram = standard.T @ standard
    # The pivoted Cholesky factorization stops once every remaining column has a small residual.
    _, pivots, rank, _ = scipy.linalg.lapack.dpstrf(gram, tol=len(standard) / max_ratio**2)
    sources, targets = pivots[:rank] - 1, pivots[rank:] - 1
    if not len(targets) or rank > len(standard) // 2:
        return sources[:0], targets[:0], np.zeros((0, 0))
    slopes = np.linalg.lstsq(standard[:, sources], standard[:, targets])[0]
    noise = (standard[:, targets] - standard[:, sources] @ slopes).std(0) + 1e-14
    errors = np.sqrt(np.diag(np.linalg.inv(gram[np.ix_(sources, sources)])))[:, None] * noise
    # An irrelevant source would only add its noise to the residuals.
    sources = sources[(np.abs(slopes) > _MIN_T_STATISTIC * errors).any(1)]
    return sources, targets, np.linalg.lstsq(standard[:, sources], standard[:, targets])[0]
