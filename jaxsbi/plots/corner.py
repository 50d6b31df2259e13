"""Corner plots."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy  # loads ndimage, which is slow to import, on first use

from jaxsbi.arrays import as_columns
from jaxsbi.inference.inputs import resolve_laws
from jaxsbi.plots import canvas

MOST_PARAMETERS = 16
_BINS = 72
_WIDTHS = (0.5, 0.8, 1.2, 1.7, 2.3, 3.0, 4.0, 5.5)  # in bins
_MASSES = (0.95, 0.68)


def corner(
    *draws: Any,
    labels: Sequence[str] | None = None,
    names: Sequence[str] | None = None,
    truth: Any = None,
    prior: Any = None,
    weights: Any = None,
) -> Any:
    """Marginals, and the regions that hold 68% and 95% of each pair.

    Args:
        *draws: One or more sets of draws at one observation, as arrays or dicts.
        labels: One for each set.
        names: One for each scalar parameter, such as ``posterior.names``.
        truth: One θ to mark.
        prior: Its bounds are drawn, with the outside shaded, where the draws come near them.
        weights: One nonnegative weight for each draw. For several sets, a list with an entry for each,
            which is ``None`` for an unweighted set.
    """
    if not draws or (labels is not None and len(labels) != len(draws)):
        raise ValueError(
            f"corner needs one or more sets of draws, and one label for each; got {len(draws)} sets."
        )
    layout = canvas.flat(draws[0], "theta")[1]
    if layout.size > MOST_PARAMETERS:
        raise ValueError(
            f"A corner plot holds at most {MOST_PARAMETERS} parameters, not {layout.size}. Choose some, "
            "at one observation."
        )
    sets = [canvas.flat(each, "draws", layout)[0].reshape(-1, layout.size) for each in draws]
    weights = _resolve_weights(weights, [len(each) for each in sets])
    samples = [_merge_duplicates(*pair) for pair in zip(sets, weights, strict=True)]
    names = layout.named(names)
    point = None if truth is None else canvas.flat(truth, "truth", layout)[0].reshape(layout.size)
    law = resolve_laws(prior, None, layout, names)[0]
    bounds = np.outer([-np.inf, np.inf], np.ones(layout.size))
    bounds = bounds if law is None else np.array([as_columns(ends, 0) for ends in law.bounds()])
    limits = _limits(
        [np.quantile(each, [0.002, 0.998], 0, method="inverted_cdf", weights=mass) for each, mass in samples]
        + ([] if point is None else [point[None]])
    )
    # Smoothing reflects at the ends of the bins, so those stop at any edge that the draws keep to.
    pooled = np.concatenate([each for each, _ in samples])
    spans = np.clip(limits, np.minimum(bounds[0], pooled.min(0)), np.maximum(bounds[1], pooled.max(0)))

    size = max(1.7 * layout.size, 3.2)
    figure = canvas.figure(size + 0.6, size + 0.4)
    grid = figure.add_gridspec(layout.size, layout.size)
    handles: dict[str, Any] = {}
    for row, column in zip(*np.tril_indices(layout.size), strict=True):
        panel, shown = figure.add_subplot(grid[row, column]), [column] if row == column else [column, row]
        for index, (each, mass) in enumerate(samples):
            line = _draw(panel, each[:, shown], mass, spans[:, shown], canvas.colour(index), index == 0)
            handles |= {labels[index]: line} if labels is not None and line is not None else {}
        for axis, i, mark, shade in zip(
            "xy", shown, (panel.axvline, panel.axhline), (panel.axvspan, panel.axhspan), strict=False
        ):
            if point is not None:
                handles["truth"] = mark(point[i], color="black", linewidth=0.8, linestyle="--")
            for side, end in enumerate(bounds[:, i]):
                if limits[0, i] < end < limits[1, i]:
                    handles["outside the prior"] = shade(
                        end, limits[side, i], color=canvas.BAND, linewidth=0, zorder=0
                    )
            panel.set(**{f"{axis}lim": limits[:, i]})
        _label(
            panel,
            names[column] if row == layout.size - 1 else None,
            names[row] if column == 0 < row else None,
            row == column,
        )
    if handles:
        order = sorted(handles, key=lambda label: label in ("truth", "outside the prior"))
        canvas.legend(
            figure,
            {label: handles[label] for label in order},
            loc="upper right" if layout.size > 1 else "outside upper right",
        )
    return figure


def _resolve_weights(weights: Any, counts: list[int]) -> list[np.ndarray]:
    """Return the normalized weights of each set, given its number of draws in ``counts``."""
    is_per_set = isinstance(weights, list | tuple) and any(each is None or np.ndim(each) for each in weights)
    entries = weights if is_per_set else [weights] * len(counts)
    if len(entries) != len(counts):
        raise ValueError(f"weights needs an entry for each of {len(counts)} sets; got {len(entries)}.")
    resolved = []
    for index, (entry, count) in enumerate(zip(entries, counts, strict=True)):
        name = f"weights[{index}]" if is_per_set else "weights"
        values = np.ones(count) if entry is None else np.asarray(entry, float).ravel()
        if len(values) != count:
            raise ValueError(f"{name} has {len(values)} values, but set {index} has {count} draws.")
        if not (values.min() >= 0 and 0 < values.max() < np.inf):
            raise ValueError(
                f"{name} must be finite, nonnegative and not all zero; got values from {values.min()} to "
                f"{values.max()}. Exponentiate log-weights first."
            )
        resolved.append(values / values.max() / np.sum(values / values.max()))
    return resolved


def _merge_duplicates(points: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct rows in their original order, and the positive total weight of each.

    Cross-validation would otherwise predict a point from its own copy, and choose no smoothing.
    """
    _, first, inverse = np.unique(points, axis=0, return_index=True, return_inverse=True)
    totals = np.bincount(first[inverse], weights, len(points))
    return points[totals > 0], totals[totals > 0]


def _limits(extents: list[np.ndarray]) -> np.ndarray:
    low, high = np.concatenate(extents).min(0), np.concatenate(extents).max(0)
    margin = 0.1 * np.where(high > low, high - low, np.where(low == 0, 1.0, np.abs(low)))
    return np.stack([low - margin, high + margin])


def _compute_histogram(points: np.ndarray, weights: np.ndarray, spans: np.ndarray) -> np.ndarray:
    return np.histogramdd(points, _BINS, spans.T.tolist(), weights=weights)[0]


def _select_bandwidth(points: np.ndarray, weights: np.ndarray, spans: np.ndarray) -> float:
    """Return the width at which each half of the points best predicts the other. Thin ridges stay thin."""
    is_first = np.cumsum(weights) - weights / 2 < 0.5
    first, second = (
        _compute_histogram(points[half], weights[half] / weights[half].sum(), spans)
        for half in (is_first, ~is_first)
    )

    def compute_risk(width: float) -> float:
        blurred = [scipy.ndimage.gaussian_filter(half, width) for half in (first, second)]
        return np.sum(blurred[0] * (blurred[0] - 2 * second) + blurred[1] * (blurred[1] - 2 * first))

    return min(_WIDTHS, key=compute_risk)


def _draw(
    panel: Any, points: np.ndarray, weights: np.ndarray, spans: np.ndarray, colour: str, filled: bool
) -> Any:
    """A smoothed histogram: a line for one column, which is returned, and contours for two."""
    histogram, places = _compute_histogram(points, weights, spans), np.linspace(spans[0], spans[1], _BINS).T
    density = scipy.ndimage.gaussian_filter(histogram, _select_bandwidth(points, weights, spans))
    if len(places) == 1:
        panel.fill_between(places[0], density, color=colour, alpha=0.15 * filled, linewidth=0)
        return panel.plot(places[0], density, color=colour)[0]
    # By the draws themselves, since smoothing spreads their mass.
    order = np.argsort(-density, None)
    inside = np.cumsum(histogram.ravel()[order])
    levels = np.unique(density.ravel()[order[np.searchsorted(inside, _MASSES)]])
    if filled:
        panel.contourf(
            *places, density.T, [*levels, np.inf], colors=[(colour, 0.15), (colour, 0.35)][-len(levels) :]
        )
    panel.contour(*places, density.T, levels, colors=colour, linewidths=1)
    return None


def _label(panel: Any, below: str | None, beside: str | None, is_diagonal: bool) -> None:
    panel.locator_params(nbins=3)
    panel.tick_params(labelsize=8, labelbottom=below is not None, labelleft=beside is not None)
    panel.set_xlabel(below or "", **canvas.PLAIN)
    panel.set_ylabel(beside or "", **canvas.PLAIN)
    panel.xaxis.offsetText.set(visible=below is not None, fontsize=8)
    panel.yaxis.offsetText.set(visible=beside is not None, fontsize=8)
    if is_diagonal:
        panel.set(yticks=[], ylim=(0, None))
        panel.spines[["left", "top", "right"]].set_visible(False)
