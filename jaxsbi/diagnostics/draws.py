"""Reading the draws that a diagnostic is given."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsbi.arrays import as_arrays, is_traced, soft_clip
from jaxsbi.layout import Layout
from jaxsbi.training.preconditioner import Preconditioner, fit_columns
from jaxsbi.training.warps import median_and_spread, quantiles
from jaxsbi.training.wide import require_resolved

MIN_DRAWS = 20


def as_draws(value: Any, name: str) -> Any:
    """Convert to ``(*batch, n, d)``. A vector is n scalars, and a dict has its draws on the first axis."""
    draws = as_arrays(value, name)
    if isinstance(draws, Mapping):
        draws = Layout.of(name, draws).flatten(draws)
    draws = draws[:, None] if draws.ndim == 1 else draws
    if draws.ndim == 0 or draws.shape[-2] < MIN_DRAWS or not math.prod(draws.shape):
        raise ValueError(
            f"{name} needs {MIN_DRAWS} or more draws, as (..., n, d); its shape is {draws.shape}."
        )
    _require_finite(draws, name)
    return draws


def standardise(draws: jax.Array) -> jax.Array:
    """Columns with median 0 and a robust sd of 1, and outliers pulled in."""
    median, spread = median_and_spread(quantiles(draws, jnp.asarray(len(draws))))
    return soft_clip((draws - median) / jnp.where(spread > 0, spread, 1.0), 6.0)


def _require_finite(values: Any, name: str) -> None:
    if not is_traced(values) and not np.isfinite(values).all():
        raise ValueError(f"{name} holds NaN or infinity.")


def fit_units(rows: Any, *others: Any) -> Preconditioner | None:
    """The offsets and scales that host rows need to survive the cast to JAX's precision, if any."""
    if (
        not isinstance(rows, np.ndarray)
        or np.can_cast(rows.dtype, jnp.result_type(float))
        or is_traced(others)
    ):
        return None
    units = fit_columns(rows[:256].reshape(-1, rows[0].size), allow_log=False)
    return None if units.is_identity else units


def apply_units(values: Any, units: Preconditioner | None) -> Any:
    if units is None:
        return values
    return units.transform(np.reshape(values, (-1, len(units.offset)))).reshape(values.shape)


def read_cases(
    draws: Any, truth: Any, recentre: bool = True, rescale: bool = True
) -> tuple[Any, Any, Preconditioner | None]:
    """Draws as ``(cases, n, ...)`` and truths as ``(cases, ...)``, in the units that are also returned."""
    draws, truth = as_arrays(draws, "draws"), as_arrays(truth, "truth")
    if isinstance(truth, Mapping):
        layout = Layout.of("draws", truth)
        draws, truth = layout.flatten(draws), layout.flatten(truth)
    if isinstance(draws, Mapping):
        raise ValueError("draws is a dict, so truth must be one too.")
    if (
        draws.ndim < 2
        or (len(draws), *draws.shape[2:]) != truth.shape
        or draws.shape[1] < 2
        or not truth.size
    ):
        raise ValueError(
            "draws must be (cases, n, ...) with n ≥ 2, and truth (cases, ...); "
            f"got {draws.shape} and {truth.shape}."
        )
    _require_finite(draws, "draws")
    _require_finite(truth, "truth")
    units = fit_units(truth, draws) if recentre else None
    if units is not None and not rescale:
        units = dataclasses.replace(units, scale=np.ones_like(units.scale))
    draws, truth = apply_units(draws, units), apply_units(truth, units)
    if not rescale:
        require_resolved(truth.reshape(len(truth), -1), "truth")
    return draws, truth, units


def flatten_rows(value: Any, name: str) -> Any:
    """Convert to finite ``(rows, columns)``."""
    rows = Layout.of_rows(name, value).flatten(value)
    _require_finite(rows, name)
    return rows


def as_rows(value: Any, name: str) -> Any:
    """`flatten_rows`, in units that survive the cast."""
    rows = flatten_rows(value, name)
    return apply_units(rows, fit_units(rows))


def as_observations(rows: Any, observed: Any, name: str, drop_failed: bool = False) -> tuple[Any, Any]:
    """Rows of x, and observations with any batch axes, flat and in the same units."""
    layout = Layout.of_rows(name, rows)
    rows, observed = layout.flatten(rows), dataclasses.replace(layout, name="observed").flatten(observed)
    if drop_failed and not is_traced(rows) and not (valid := np.isfinite(rows).all(1)).all():
        rows = np.asarray(rows)[valid]
    _require_finite(rows, name)
    _require_finite(observed, "observed")
    units = fit_units(rows, observed)
    return apply_units(rows, units), apply_units(observed, units)
