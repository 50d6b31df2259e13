"""What the figures share."""

import functools
import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxsbi.layout import Layout

MOST_PANELS = 64
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
"""For users' text, which is shown as it is written."""
# Okabe and Ito's, which the colour-blind can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
BAND = "0.88"


@functools.cache
def _figure_class() -> type:
    from matplotlib.figure import Figure

    class ShownFigure(Figure):
        def _repr_png_(self) -> bytes:  # a notebook shows it without pyplot
            self.savefig(picture := io.BytesIO(), format="png")
            return picture.getvalue()

    return ShownFigure


def figure(width: float, height: float) -> Any:
    return _figure_class()(figsize=(width, height), layout="constrained")


def panels(
    titles: Sequence[str], width: float = 2.7, height: float = 2.5, **sharing: Any
) -> tuple[Any, list[Any]]:
    """One titled panel for each, in rows."""
    if not 0 < len(titles) <= MOST_PANELS:
        raise ValueError(f"A figure holds 1 to {MOST_PANELS} panels, not {len(titles)}. Choose some to draw.")
    rows = math.ceil(len(titles) / max(5, math.ceil(len(titles) ** 0.5)))
    columns = math.ceil(len(titles) / rows)
    canvas = figure(0.6 + width * columns, 0.4 + height * rows)
    axes = canvas.subplots(rows, columns, squeeze=False, **sharing).ravel()
    for panel, title in zip(axes, titles, strict=False):
        panel.set_title(title, fontsize=10, **PLAIN)
    for spare in axes[len(titles) :]:
        spare.remove()
    return canvas, list(axes[: len(titles)])


def legend(parent: Any, handles: Mapping[str, Any], **options: Any) -> None:
    # Matplotlib would hide a label that starts with an underscore, so the texts are set afterwards.
    made = parent.legend(list(handles.values()), ["-"] * len(handles), frameon=False, **options)
    for text, label in zip(made.get_texts(), handles, strict=True):
        text.set(text=str(label), **PLAIN)


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def flat(value: Any, name: str, layout: Layout | None = None) -> tuple[np.ndarray, Layout]:
    """Host float64 with θ along the last axis. With no layout, the first axis counts the rows."""
    layout = layout or Layout.of_rows(name, value)
    values = np.asarray(layout.flatten(value), float)
    if not values.size or not np.isfinite(values).all():
        raise ValueError(f"{name} is empty, or holds NaN or infinity.")
    return values, layout
