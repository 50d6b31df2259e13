"""Draws as ArviZ data."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxsbi.arrays import as_arrays, as_count
from jaxsbi.layout import Layout, by_path


def _escape_name(name: Any) -> Any:
    """A ``DataTree`` reads "/" as a path separator."""
    return name.replace("/", "\N{DIVISION SLASH}") if isinstance(name, str) else name


def _escape_keys(mapping: Mapping[str, Any]) -> dict[str, Any]:
    return {_escape_name(name): value for name, value in mapping.items()}


def _require_distinct_escapes(names: Iterable[Any]) -> None:
    originals: dict[Any, Any] = {}
    for name in names:
        if (other := originals.setdefault(_escape_name(name), name)) != name:
            raise ValueError(
                f"The names {other!r} and {name!r} collide, since ArviZ needs each '/' replaced by U+2215. "
                "Rename one."
            )


def _name_variables(value: Any, parameter: str, default_name: str) -> dict[str, Any]:
    arrays = as_arrays(value, parameter)
    variables = by_path(arrays, default_name)
    if len(variables) < len(jax.tree.leaves(arrays)):
        raise ValueError(
            f"The keys of {parameter} collide once nested ones are joined by dots: "
            f"{jax.tree.map(np.shape, arrays)}. Rename one."
        )
    return variables


def to_arviz(
    draws: Any,
    *,
    names: Sequence[str] | None = None,
    observed: Any = None,
    predicted: Any = None,
    dims: Mapping[str, Sequence[str]] | None = None,
    coords: Mapping[str, Any] | None = None,
    chains: int = 1,
) -> Any:
    """The ``DataTree`` that ArviZ reads. Needs the ``arviz`` extra.

    ArviZ refuses "/" in the name of a variable or an axis, so it becomes the division slash "∕" (U+2215).

    Args:
        draws: Draws at one observation along the first axis, as an array or a dict.
        names: One name for each scalar of an array, such as ``posterior.names``. Each becomes a variable.
        observed: The observation.
        predicted: Simulated data, one row for each draw.
        dims: For a variable, the names of its leading axes, such as ``problem.dims``.
        coords: For an axis, its labels.
        chains: How many chains lie end to end in the draws, as `nuts` leaves them.
    """
    import arviz

    draws, chains = as_arrays(draws, "draws"), as_count(chains, "chains")
    if names is not None and not isinstance(draws, Mapping):
        layout = Layout.of("theta", draws)
        draws = dict(zip(layout.named(names), np.asarray(layout.flatten(draws)).T, strict=True))
        if len(draws) < layout.size:
            raise ValueError(f"names must differ from each other; got {list(names)}.")
    groups: dict[str, Any] = {"posterior": _name_variables(draws, "draws", "theta")}
    if predicted is not None:
        groups["posterior_predictive"] = _name_variables(predicted, "predicted", "x")
    counts = {leaf.shape[:1] for leaf in jax.tree.leaves(groups)}
    if len(counts) != 1 or not (count := counts.pop()) or count[0] % chains:
        raise ValueError(
            f"Every array needs one row a draw, in {chains} equal chain(s); "
            f"got {jax.tree.map(np.shape, groups)}."
        )
    groups = jax.tree.map(lambda leaf: np.asarray(leaf).reshape(chains, -1, *leaf.shape[1:]), groups)
    if observed is not None:
        groups["observed_data"] = jax.tree.map(np.asarray, _name_variables(observed, "observed", "x"))
    dims, coords = dims or {}, coords or {}
    _require_distinct_escapes(itertools.chain(*groups.values(), dims, *dims.values(), coords))
    return arviz.from_dict(
        {group: _escape_keys(variables) for group, variables in groups.items()},
        dims={name: list(map(_escape_name, axes)) for name, axes in _escape_keys(dims).items()},
        coords=_escape_keys(coords),
    )
