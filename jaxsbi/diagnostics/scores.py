"""Scores of draws against the truth, over many test cases.

``draws`` has the shape ``(cases, n, *theta)``, and ``truth`` has ``(cases, *theta)``. Coordinates that
are the same in every case are left out: any model is right about them.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsbi.arrays import as_arrays, as_float, is_traced, map_in_chunks, require_key
from jaxsbi.compiling import jit
from jaxsbi.diagnostics.draws import read_cases
from jaxsbi.diagnostics.uniformity import rank_span, ranks_in
from jaxsbi.estimators.grids import along_sides

_LEVELS = np.linspace(0.005, 0.995, 20)
_WINDOW = 11


def _case_mean(function: Callable, draws: jax.Array, truth: jax.Array, *rest: jax.Array) -> jax.Array:
    """The mean over cases of ``function(draws, truth, ...)``, without keeping each case's result."""

    def add(total: jax.Array, case: tuple) -> tuple[jax.Array, None]:
        is_finite = jnp.isfinite(case[0]).all() & jnp.isfinite(case[1]).all()
        return total + jnp.where(is_finite, function(*case), jnp.nan), None

    cases = as_float(draws), as_float(truth), *rest
    shape = jax.eval_shape(function, *(each[0] for each in cases)).shape
    return jax.lax.scan(add, jnp.zeros(shape), cases)[0] / len(truth)


def _varies(truth: jax.Array) -> jax.Array:
    return (truth.max(0) > truth.min(0)) | (len(truth) == 1)


def _range(truth: jax.Array, value_range: float | None) -> Any:
    return as_float(truth).max() - as_float(truth).min() if value_range is None else value_range


def nrmse(draws: Any, truth: Any, value_range: float | None = None) -> jax.Array:
    """The root mean squared error of the draws' mean, over ``value_range``: by default, the truth's."""
    draws, truth, units = read_cases(draws, truth, rescale=False)
    if value_range is None and units is not None:
        value_range = float(np.ptp(truth.reshape(len(truth), -1) + units.offset))
    return _nrmse(draws, truth, value_range)


@jit
def _nrmse(draws: jax.Array, truth: jax.Array, value_range: float | None) -> jax.Array:
    unit = _range(truth, value_range)
    squares = _case_mean(lambda draws, truth: ((draws - truth).mean(0) / unit) ** 2, draws, truth)
    return jnp.sqrt(jnp.mean(squares, where=_varies(truth)))


def crps(draws: Any, truth: Any) -> jax.Array:
    """The continuous ranked probability score in θ's units, unbiased in n. The true posterior's is least."""
    return _crps(*read_cases(draws, truth, rescale=False)[:2])


@jit
def _crps(draws: jax.Array, truth: jax.Array) -> jax.Array:
    n = draws.shape[1]

    def score(draws: jax.Array, truth: jax.Array) -> jax.Array:
        errors = jnp.sort(jnp.moveaxis(draws - truth, 0, -1), stable=False)
        return jnp.abs(errors).mean(-1) - (errors * as_float((2 * np.arange(n) + 1 - n) / (n * (n - 1)))).sum(
            -1
        )

    return jnp.mean(_case_mean(score, draws, truth), where=_varies(truth))


def ssim(draws: Any, truth: Any, value_range: float | None = None) -> jax.Array:
    """The mean structural similarity of single draws to the truth (Wang et al. 2004). One is identical."""
    draws, truth, _ = read_cases(draws, truth, recentre=False)
    if truth.ndim not in (3, 4) or min(truth.shape[1:3]) < _WINDOW:
        raise ValueError(f"SSIM needs pictures of at least {_WINDOW} pixels a side; truth is {truth.shape}.")
    return _ssim(draws, truth, value_range)


@jit
def _ssim(draws: jax.Array, truth: jax.Array, value_range: float | None) -> jax.Array:
    def windows(side: int) -> jax.Array:
        offsets = np.arange(side) - np.arange(_WINDOW // 2, side - _WINDOW // 2)[:, None]
        weights = np.exp(-(offsets**2) / (2 * 1.5**2)) * (np.abs(offsets) <= _WINDOW // 2)
        return as_float(weights / weights.sum(1, keepdims=True))

    def similarity(a: jax.Array, b: jax.Array) -> jax.Array:
        a, b = (picture.reshape(*truth.shape[1:3], -1) / _range(truth, value_range) for picture in (a, b))
        moments = along_sides(jnp.stack([a, b, a * a + b * b, a * b]), *map(windows, truth.shape[1:3]))
        product, squares = moments[0] * moments[1], moments[0] ** 2 + moments[1] ** 2
        structure = (2 * (moments[3] - product) + 0.03**2) / (moments[2] - squares + 0.03**2)
        return jnp.mean((2 * product + 0.01**2) / (squares + 0.01**2) * structure)

    chunk = max(2**18 // math.prod(truth.shape[1:]), 1)
    return _case_mean(
        lambda draws, b: map_in_chunks(lambda a: similarity(a, b), draws, chunk).mean(), draws, truth
    )


def coverage(
    key: jax.Array, draws: Any, truth: Any, levels: Any = (0.5, 0.9), *, ranks: bool = True
) -> jax.Array:
    """The share of true values inside the central interval of each level.

    It goes by the truth's rank among the draws, with ties broken at random, so an exact posterior scores
    the level itself. ``ranks=False`` is the usual form, between sample quantiles with the ends included.
    That is too low with few draws, and too high where values repeat, as black pixels do.
    """
    require_key(key)
    if not is_traced(levels) and not np.all((np.asarray(levels) >= 0) & (np.asarray(levels) <= 1)):
        raise ValueError(f"levels must lie between 0 and 1; got {levels}.")
    shares, varies = _coverage(key, *read_cases(draws, truth)[:2], as_float(levels).ravel(), ranks)
    return jnp.mean(shares, 1, where=varies).reshape(np.shape(levels))


def calibration_error(key: jax.Array, draws: Any, truth: Any, *, ranks: bool = True) -> jax.Array:
    """The median gap between `coverage` and 20 levels, then its median over coordinates.

    An exact posterior scores about 0.22/√cases.
    """
    require_key(key)
    shares, varies = _coverage(key, *read_cases(draws, truth)[:2], as_float(_LEVELS), ranks)
    return jnp.nanmedian(jnp.where(varies, jnp.median(jnp.abs(shares - _LEVELS[:, None]), 0), jnp.nan))


@functools.partial(jit, static_argnames="ranks")
def _coverage(
    key: jax.Array, draws: jax.Array, truth: jax.Array, levels: jax.Array, ranks: bool
) -> tuple[jax.Array, jax.Array]:
    def covered(draws: jax.Array, truth: jax.Array, key: jax.Array) -> jax.Array:
        if not ranks:
            low, high = jnp.split(jnp.quantile(draws, jnp.concatenate([1 - levels, 1 + levels]) / 2, 0), 2)
            return as_float((low <= truth) & (truth <= high))
        return as_float(jnp.abs(2 * ranks_in(key, rank_span(draws, truth)) - 1) <= levels[:, None])

    draws, truth = draws.reshape(*draws.shape[:2], -1), truth.reshape(len(truth), -1)
    return _case_mean(covered, draws, truth, jax.random.split(key, len(truth))), _varies(truth)


def band_power(fields: Any, bands: int = 8) -> jax.Array:
    """The mean power of ``(..., rows, columns)`` in equal rings of frequency, lowest first.

    The mean is left out, and the last ring takes in the corners beyond half a cycle a pixel.
    """
    fields = as_float(as_arrays(fields, "fields"))
    if fields.ndim < 2 or not 1 <= bands <= max(fields.shape[-2:]) // 2:
        raise ValueError(f"fields of shape {fields.shape} do not have {bands} bands.")
    radius = np.hypot(np.fft.fftfreq(fields.shape[-2])[:, None], np.fft.fftfreq(fields.shape[-1]))
    rings = np.minimum(np.ceil(2 * bands * radius - 1e-9), bands) == np.arange(1, bands + 1)[:, None, None]
    power = jnp.abs(jnp.fft.fft2(fields, norm="ortho")) ** 2
    return jnp.einsum("...ij,bij->...b", power, rings / rings.sum((1, 2), keepdims=True), precision="highest")
