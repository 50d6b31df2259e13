"""Figures of training and of calibration."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxsbi.diagnostics import Calibration
from jaxsbi.inference import FitInfo
from jaxsbi.layout import Layout
from jaxsbi.plots import canvas


def losses(info: FitInfo) -> Any:
    """Each member's training and validation loss, with a dot on the weights that were kept."""
    figure, handles = canvas.figure(5.5, 3.4), {}
    panel = figure.subplots()
    training = np.asarray(info.training_loss)
    validation = np.asarray(info.validation_loss)
    checks = np.arange(1, training.shape[1] + 1)
    for trained, validated in zip(training, validation, strict=True):
        handles["training"] = panel.plot(checks, trained, color=canvas.colour(0), linewidth=1)[0]
        handles["validation"] = panel.plot(checks, validated, color=canvas.colour(1), linewidth=1)[0]
        best = np.argmin(np.nan_to_num(validated, nan=np.inf))
        handles["kept"] = panel.plot(checks[best], validated[best], "o", color="black", markersize=4)[0]
    panel.set(xlabel="validations so far", ylabel="loss")
    canvas.legend(panel, handles)
    return figure


def ecdf(calibration: Calibration, names: Sequence[str] | None = None) -> Any:
    """For each parameter, the ECDF of `sbc`'s ranks less the uniform one, in its simultaneous 95% band."""
    levels, curves = np.asarray(calibration.levels), np.asarray(calibration.ecdf)
    figure, panels = canvas.panels(
        Layout.of("theta", np.asarray(calibration.ranks)).named(names), sharey=True
    )
    for panel, curve in zip(panels, curves.reshape(-1, len(levels)), strict=True):
        panel.fill_between(levels, *(np.asarray(calibration.band) - levels), color=canvas.BAND)
        panel.plot(levels, curve - levels, color=canvas.colour(0))
        panel.set(xlim=(0, 1))
    figure.supxlabel("rank of the truth", fontsize=10)
    figure.supylabel("ECDF − uniform", fontsize=10)
    return figure


def coverage(curves: Calibration | Mapping[str, Calibration]) -> Any:
    """The curve of `tarp` or `expected_coverage`, or a dict of them. The band is that of the first."""
    named = curves if isinstance(curves, Mapping) else {"coverage": curves}
    if not named or any(np.ndim(each.ecdf) != 1 for each in named.values()):
        raise ValueError("coverage draws results with one curve each. For those of sbc, use plots.ecdf.")
    figure, first = canvas.figure(4.2, 4), next(iter(named.values()))
    panel = figure.subplots()
    band = panel.fill_between(first.levels, *first.band, color=canvas.BAND)
    handles = {
        label: panel.plot(each.levels, each.ecdf, color=canvas.colour(i))[0]
        for i, (label, each) in enumerate(named.items())
    }
    panel.set(
        xlim=(0, 1),
        ylim=(0, 1),
        xlabel="credibility",
        ylabel="share of regions that hold the truth",
        aspect=1,
    )
    canvas.legend(panel, handles | {"95% band": band}, loc="upper left")
    return figure


def recovery(draws: Any, truth: Any, names: Sequence[str] | None = None) -> Any:
    """Each case's median and 90% interval against its truth. Shapes are as for `sbc`."""
    truth, layout = canvas.flat(truth, "theta")
    draws = canvas.flat(draws, "draws", layout)[0]
    if draws.ndim != 3 or len(draws) != len(truth):
        raise ValueError(
            f"draws must be (cases, n, ...) for {len(truth)} cases; its batch shape is {draws.shape[:-1]}."
        )
    figure, panels = canvas.panels(layout.named(names))
    for panel, true, (low, median, high) in zip(
        panels, truth.T, np.quantile(draws, [0.05, 0.5, 0.95], 1).transpose(2, 0, 1), strict=True
    ):
        panel.vlines(true, low, high, color=canvas.colour(0), alpha=min(0.5, 60 / len(true)), linewidth=1)
        panel.plot(true, median, ".", color=canvas.colour(0), markersize=3)
        panel.plot(*[[true.min(), true.max()]] * 2, color="black", linewidth=0.8, linestyle="--")
    figure.supxlabel("truth", fontsize=10)
    figure.supylabel("median and 90% interval", fontsize=10)
    return figure


def boundary_map(points: Any, scores: Any, names: Sequence[str] | None = None, *, label: str = "C2ST") -> Any:
    """The scores of `boundary.evaluate` on a `boundary.grid`, or a dict of them, on one colour scale.

    Beyond two parameters, it shows the first two, and averages over the rest. Failures are grey.
    """
    points, named = np.asarray(points), scores if isinstance(scores, Mapping) else {"": scores}
    if (
        points.ndim < 3
        or points.shape[-1] != points.ndim - 1
        or any(np.shape(s) != points.shape[:-1] for s in named.values())
    ):
        raise ValueError(
            "Expected a grid of two or more parameters, and one score a point; "
            f"the points are {points.shape}."
        )
    names = Layout.of("theta", points.reshape(-1, points.shape[-1])).named(names)
    plane = points.reshape(*points.shape[:2], -1, points.shape[-1])[:, :, 0]
    maps = np.ma.masked_invalid(
        [np.reshape(each, (*points.shape[:2], -1)).mean(2) for each in named.values()]
    )
    figure, panels = canvas.panels(list(map(str, named)), 3.1, 2.7, sharey=True)
    for panel, values in zip(panels, maps, strict=True):
        mesh = panel.pcolormesh(
            plane[..., 0], plane[..., 1], values, vmin=maps.min(), vmax=maps.max(), shading="nearest"
        )
        panel.set_facecolor(canvas.BAND)
        panel.set_xlabel(names[0], **canvas.PLAIN)
    panels[0].set_ylabel(names[1], **canvas.PLAIN)
    figure.colorbar(mesh, ax=panels).set_label(label, **canvas.PLAIN)
    return figure
