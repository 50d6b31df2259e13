"""Figures of fields and images."""

from typing import Any

import numpy as np

from jaxsbi.plots import canvas

MOST_CASES = 16


def images(draws: Any, *, truth: Any = None, x: Any = None, shown: int = 3) -> Any:
    """One row a case: its x and truth, a few draws, and the mean and sd of all of them.

    Args:
        draws: ``(cases, n, rows, columns)``, with or without a last axis of channels. Three channels are
            shown as colour, and any other number as their mean.
        truth: One picture for each case.
        x: Likewise, at any size.
        shown: How many draws to show.
    """
    draws = np.asarray(draws, float)
    if draws.ndim not in (4, 5) or not draws.size or len(draws) > MOST_CASES or not np.isfinite(draws).all():
        raise ValueError(
            "draws must be finite, as (cases, n, rows, columns[, "
            f"channels]) with at most {MOST_CASES} cases; "
            f"got {draws.shape}. For one observation, pass draws[None]."
        )
    given = {
        name: np.asarray(value, float)
        for name, value in {"x": x, "truth": truth}.items()
        if value is not None
    }
    for name, value in given.items():
        if value.ndim not in (3, 4) or len(value) != len(draws):
            raise ValueError(f"{name} needs one picture for each of {len(draws)} cases; got {value.shape}.")
    spread = draws.std(1).reshape(*draws.shape[:1], *draws.shape[2:4], -1).mean(-1)
    columns = [
        *given.items(),
        *(("draw", each) for each in draws.swapaxes(0, 1)[: min(shown, 8)]),
        ("mean", draws.mean(1)),
    ]
    figure = canvas.figure(1.25 * len(columns) + 2, 1.25 * len(draws) + 0.4)
    panels = figure.subplots(
        len(draws), len(columns) + 1, squeeze=False, subplot_kw={"xticks": [], "yticks": []}
    )
    for column, (title, pictures) in zip(panels.T, columns, strict=False):
        column[0].set_title(title, fontsize=10)
        low, high = np.nanquantile(pictures if title == "x" else draws[:, :8], [0.002, 0.998])
        for panel, picture in zip(column, pictures, strict=True):
            picture = picture if picture.ndim == 2 or picture.shape[2] == 3 else picture.mean(2)
            panel.imshow(
                np.clip((picture - low) / (high - low or 1), 0, 1),
                cmap="gray",
                vmin=0,
                vmax=1,
                interpolation="nearest",
            )
    panels[0, -1].set_title("sd", fontsize=10)
    for panel, picture in zip(panels[:, -1], spread, strict=True):
        shading = panel.imshow(picture, cmap="magma", vmin=0, vmax=spread.max(), interpolation="nearest")
    figure.colorbar(shading, ax=panels[:, -1], aspect=8 * len(draws), fraction=0.12)
    return figure
