"""Figures of the tailed-proposal study."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.records import mean_and_error


def curves(path: Path, radii: Sequence[float], panels: Mapping[str, Mapping[str, Any]], score: str) -> str:
    """One line an arm, from ``panels[title][arm][seed][radius]``. Returns Markdown."""
    figure = Figure(figsize=(1.6 + 3 * len(panels), 3.2), layout="constrained")
    axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for panel, (title, lines) in zip(axes, panels.items(), strict=True):
        for arm, values in lines.items():
            panel.errorbar(radii, *mean_and_error(values), label=arm, marker=".", capsize=2, linewidth=1.2)
        panel.axhline(0.5, color="grey", linestyle=":")
        panel.set(title=title, xlabel="distance from the centre")
    axes[0].set_ylabel(score)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=90)
    return f"![{score} against distance]({path.name})"


def maps(path: Path, rows: Mapping[str, Mapping[str, Any]], score: str) -> str:
    """Grids over [-1, 1]², from ``rows[task][arm][seed][i][j]``. Returns Markdown."""
    columns = len(next(iter(rows.values())))
    figure = Figure(figsize=(1.2 + 1.8 * columns, 2.1 * len(rows)), layout="constrained")
    axes = figure.subplots(len(rows), columns, sharex=True, sharey=True, squeeze=False)
    for panels, (task, arms) in zip(axes, rows.items(), strict=True):
        for panel, (arm, values) in zip(panels, arms.items(), strict=True):
            image = panel.imshow(
                np.mean(values, 0).T, origin="lower", extent=(-1, 1, -1, 1), vmin=0.25, vmax=0.5
            )
            panel.set_title(arm, fontsize=10)
        panels[0].set_ylabel(task, fontsize=8)
    figure.colorbar(image, ax=axes, label=score, extend="both")
    figure.savefig(path, dpi=90)
    return f"![{score} on a grid]({path.name})"
