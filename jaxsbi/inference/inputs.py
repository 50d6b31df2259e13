"""Reading and checking what `fit` is given, before anything is compiled."""

import dataclasses
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsbi.arrays import Tree, is_traced
from jaxsbi.layout import Layout
from jaxsbi.proposals import parts
from jaxsbi.proposals.laws import Law, as_law, factor_list, get_fixed_mask, map_factors, same_law
from jaxsbi.simulation import Simulations
from jaxsbi.training.decorrelation import decorrelate_columns
from jaxsbi.training.entries import MOST_VALUES, Entries
from jaxsbi.training.preconditioner import (
    MAX_RATIO,
    MAX_RESOLVED_RATIO,
    Preconditioner,
    apply_preconditioner,
    fit_columns,
)

MIN_SIMULATIONS = 10
_MAX_EXPLANATORY = 64  # columns of θ
_DISCRETE = "Discrete parameters are not supported."


def require_simulations(data: Any) -> None:
    if not isinstance(data, Simulations):
        raise TypeError(f"data must be Simulations(theta, x, proposal); got {type(data).__name__}.")


def require_enough(num_valid: int, total: int) -> None:
    if num_valid < MIN_SIMULATIONS:
        failed = f"{'All' if not num_valid else f'{total - num_valid} of'} {total} simulations failed. "
        raise ValueError(
            f"{failed if num_valid < total else ''}fit needs {MIN_SIMULATIONS} or more valid simulations."
        )


def require_sound(sound: jax.Array) -> None:
    if not sound:
        raise RuntimeError("The fit failed: its info.ok is false. Call fit outside jit to see why.")


def layouts(data: Simulations) -> tuple[Layout, Layout]:
    """The layouts of θ and x, if `fit` can take them."""
    require_enough(len(data), len(data))
    theta, x = map(Layout.of, data.roles, (data.theta, data.x), data.columns, strict=True)
    for layout in (theta, x):
        if layout.size > MOST_VALUES:
            raise ValueError(
                f"{layout.name} has {layout.size:,} values, but fit takes at most {MOST_VALUES:,}."
            )
    return theta, x


def require_floats(theta: Tree, name: str) -> None:
    """Integers are accepted only as constants."""
    for leaf in jax.tree.leaves(theta):
        if not jnp.issubdtype(leaf.dtype, jnp.inexact) and (is_traced(leaf) or (leaf != leaf[0]).any()):
            raise ValueError(f"{name} holds integers. {_DISCRETE} If it is continuous, pass it as floats.")


def find_constant_columns(flat: Any) -> tuple[int, ...]:
    return () if is_traced(flat) else tuple(np.flatnonzero(np.ptp(np.asarray(flat), axis=0) == 0).tolist())


def require_no_padding(x: Any, layout: Layout, set_leaves: Collection[int] = ()) -> None:
    """Refuse flat x whose NaN looks like padding. `fit` would discard those rows as failed runs."""
    for index, leaf in enumerate(layout.split(np.asarray(x))):
        if leaf.ndim < 2:
            continue
        is_nan = np.isnan(leaf).reshape(*leaf.shape[:2], -1).all(2)
        is_padded = is_nan[:, -1] & ~is_nan[:, 0] & (is_nan[:, 1:] >= is_nan[:, :-1]).all(1)
        # A simulator that diverges also ends in NaN, so only a set is refused for a minority of such rows.
        length_count = len(np.unique(is_nan[is_padded].sum(1)))
        if is_padded.mean() > (0.05 if index in set_leaves else 0.5 if length_count > 1 else 1):
            raise ValueError(
                f"{is_padded.sum()} of {len(leaf)} rows of {layout.name} end in NaN, which looks "
                "like padding but marks a failed run. For padding, pass {'trials': x, 'mask': is_present} "
                "with summary=SetSummary() or SeriesSummary(). For failed runs, set the whole row to NaN."
            )


def _law_over(law: Any, name: str, layout: Layout) -> Law:
    law = as_law(law, name, layout.columns)
    if jax.tree.structure(map_factors(lambda _: 0, law.factors)) != layout.structure:
        shapes = map_factors(lambda factor: factor.shape(), law.factors)
        raise ValueError(f"The {name} is over {shapes}, but theta is laid out as {layout.describe()}.")
    if any(factor.is_discrete for factor in factor_list(law.factors)):
        raise ValueError(f"The {name} is discrete. {_DISCRETE}")
    try:
        return law.expand(layout.structure.unflatten([np.empty(shape) for shape in layout.shapes]))
    except ValueError as error:
        raise ValueError(f"The {name} does not match the simulations: {error}.") from None


def resolve_laws(
    prior: Any, proposal: Any, layout: Layout, names: tuple[str, ...] | None = None
) -> tuple[Law | None, Law | None]:
    """The prior and the proposal over θ's layout: one object if they are the same, None if unknown.

    A dict may be keyed by the columns of a table, or else by the ``names`` of a vector's entries.
    """
    if layout.is_array and len(layout.shapes[0]) == 1:
        layout = dataclasses.replace(layout, columns=layout.columns or names)
    if prior is None and proposal is None:
        return None, None
    if prior is None or proposal is None or same_law(prior, proposal):
        law = _law_over(proposal, "proposal", layout) if prior is None else _law_over(prior, "prior", layout)
        if prior is None and not law.can_be_prior:
            raise ValueError(
                "A tailed or mixed proposal is not a prior. Say which prior the posterior is under, with "
                "fit(..., prior=...). To use the proposal itself, pass prior=data.proposal."
            )
        return law, law
    laws = _law_over(prior, "prior", layout), _law_over(proposal, "proposal", layout)
    for pair in zip(*(factor_list(law.factors) for law in laws), strict=True):
        if pair[0].shape() != pair[1].shape() or parts.has_box_support(pair[0]) < parts.has_box_support(
            pair[1]
        ):
            raise ValueError(
                "The prior and the proposal must have the same shape and the same kind of support."
            )
    if (differs := get_fixed_mask(laws[0]) != get_fixed_mask(laws[1])).any():
        raise ValueError(
            f"{layout.labels()[differs.argmax()]} must be fixed in both prior and proposal, or in neither."
        )
    return laws


def _select_finite_rows(flat: np.ndarray) -> np.ndarray:
    """Evenly spaced indices, since a table may be sorted."""
    valid = np.flatnonzero(np.isfinite(flat).all(1))
    count = min(len(valid), int(np.clip(2**22 // flat.shape[1], 16, 4096)))
    return valid[np.linspace(0, len(valid) - 1, count).astype(int)]


def fit_preconditioner(
    flat: Any,
    entries: Entries,
    theta: Any = None,
    *,
    max_ratio: float = MAX_RATIO,
    keep_integers: bool = False,
) -> Preconditioner | None:
    """The preconditioner of flat rows, or None if they need none or are traced.

    ``theta`` is flat, if the rows are x. With ``keep_integers``, columns of whole numbers are not mixed
    with others, and so stay discrete.
    """
    if is_traced(flat) or not (entries.plain or isinstance(flat, np.ndarray)):
        return None
    if not len(chosen := _select_finite_rows(flat := np.asarray(flat))):
        return None
    layout, rows = entries.layout, flat[chosen]
    has_theta = theta is not None and not is_traced(theta) and np.isfinite(theta := np.asarray(theta)).all()
    theta = theta[chosen, :_MAX_EXPLANATORY].astype(float) if has_theta else None
    leaves, indices = layout.split(rows), layout.split(np.arange(layout.size))
    offset, scale, is_log = np.zeros(layout.size), np.ones(layout.size), np.zeros(layout.size, bool)
    is_plain = np.zeros(layout.size, bool)
    for i in entries.plain:
        is_plain[indices[i]] = True
    plain = fit_columns(rows[:, is_plain], max_ratio)
    offset[is_plain], scale[is_plain], is_log[is_plain] = plain.offset, plain.scale, plain.is_log
    for entry in entries.entries if not np.can_cast(rows.dtype, jnp.result_type(float)) else ():
        for i, shape in zip(entry.leaves, entry.shapes, strict=True):
            # All positions share one offset and one scale, as they share one warp.
            cells = leaves[i].reshape(-1, shape[-1])
            cells = cells if entry.mask is None else cells[leaves[entry.mask].ravel() != 0]
            channels, columns = fit_columns(cells, max_ratio, allow_log=False), indices[i].reshape(shape)
            offset[columns], scale[columns] = channels.offset, channels.scale
    is_candidate = is_plain & ~(keep_integers & (rows == np.round(rows)).all(0))
    preconditioner = decorrelate_columns(Preconditioner(offset, scale, is_log), rows, is_candidate, theta)
    return None if preconditioner.is_identity else preconditioner


def fit_theta_preconditioner(theta: Any, layout: Layout) -> Preconditioner | None:
    """Only for a float64 θ that the cast would damage, since its samples then come back as NumPy float64."""
    dtype = jnp.result_type(float)
    if not isinstance(theta, np.ndarray) or np.can_cast(theta.dtype, dtype):
        return None
    return fit_preconditioner(theta, Entries.of(layout, None, False), max_ratio=MAX_RESOLVED_RATIO)


def precondition_rows(flat: Any, preconditioner: Preconditioner | None, name: str) -> Any:
    """`apply_preconditioner` for training data, where an overflow would pass for a failed run."""
    result = apply_preconditioner(preconditioner, flat)
    if isinstance(result, np.ndarray) and result is not flat and (np.isinf(result) & np.isfinite(flat)).any():
        raise ValueError(f"{name} holds outliers too large for {result.dtype}. Clip them, or enable x64.")
    return result


def observe(value: Any, entries: Entries, preconditioner: Preconditioner | None) -> Any:
    """Check new values, and flatten them to what an estimator reads."""
    flat = entries.flatten(value)
    if not is_traced(flat):
        flat = np.asarray(flat)
        if not np.isfinite(flat).all():
            *row, column = map(int, np.argwhere(~np.isfinite(flat))[0])
            where = f" of observation {', '.join(map(str, row))}" if row else ""
            raise ValueError(
                f"{entries.layout.labels()[column]}{where} is {flat[(*row, column)]}, but must be finite."
            )
    return precondition_rows(flat, preconditioner, entries.layout.name)
