"""The tables and figures of the latent benchmark."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure

from benchmarks.records import mean_and_error, table
from jaxsbi.diagnostics import sbc

Records = dict[str, list[dict[str, Any]]]


def _cell(
    seeds: list[dict[str, Any]], field: str, digits: int = 2, unit: float = 1.0, part: Any = ...
) -> str:
    if seeds[0].get(field) is None:
        return "–"
    mean, error = mean_and_error([np.asarray(seed[field])[part] / unit for seed in seeds])
    return f"{mean:.{digits}f}" + (f" ± {error:.{digits}f}" if len(seeds) > 1 else "")


def _accuracy(records: Records) -> str:
    def line(seeds: list[dict[str, Any]]) -> list[str]:
        both = [
            " / ".join(_cell(seeds, form, digits, unit, part) for form in ("ranks", "quantiles"))
            for part, digits, unit in ((0, 1, 0.01), (1, 2, 1), (2, 2, 1))
        ]
        small = [_cell(seeds, field, 2, 0.01) for field in ("nrmse", "crps", "ssim")]
        return [*small, *both, _cell(seeds, "c2st", 3), _cell(seeds, "without_residual", 3)]

    header = [
        "",
        "NRMSE",
        "CRPS",
        "SSIM",
        "calibration error",
        "cover 50",
        "cover 90",
        "C2ST",
        "C2ST, no residual",
    ]
    return table(header, [[row, *line(seeds)] for row, seeds in records.items()])


def _cost(records: Records) -> str:
    def speed_up(row: str, field: str) -> str:
        latent = "-".join([*row.split("-")[:2], "latent"])
        if row.split("-")[2] not in ("target", "plain") or latent not in records:
            return "–"
        pairs = zip(records[row], records[latent], strict=True)
        return f"{np.mean([slow[field] / fast[field] for slow, fast in pairs]):.1f}×"

    header = [
        "",
        "training, s",
        "steps",
        "weights",
        "solver steps",
        "s per 1,000",
        "latent's speed-up",
        "at 16 steps each",
    ]
    return table(
        header,
        [
            [
                row,
                *(_cell(seeds, field, 0) for field in ("seconds", "training_steps", "size", "steps")),
                _cell(seeds, "fewest_seconds", 3),
                speed_up(row, "fewest_seconds"),
                speed_up(row, "default_seconds"),
            ]
            for row, seeds in records.items()
            if "exact" not in row
        ],
    )


def _draws_figure(case: str, rows: list[str], place: Path, label: str) -> Figure:
    saved = {row.removeprefix(f"{case}-"): np.load(place / f"{row}.npz") for row in rows}
    first = next(iter(saved.values()))
    strips = ({"x": first["x"]} if first["x"].ndim > 2 else {}) | {"truth": first["truth"]}
    strips |= {name: arrays["draws"][:, 0] for name, arrays in saved.items()}
    figure = Figure(figsize=(9, 0.5 + len(strips)), layout="constrained")
    low, high = np.quantile(first["truth"], [0.002, 0.998])
    for panel, (name, pictures) in zip(figure.subplots(len(strips)), strips.items(), strict=True):
        limits = {} if name == "x" else {"vmin": low, "vmax": high}
        panel.imshow(np.concatenate(list(pictures), 1), cmap="gray", interpolation="nearest", **limits)
        panel.set(xticks=[], yticks=[])
        panel.set_ylabel(name, rotation=0, ha="right", va="center", fontsize=9)
    figure.suptitle(f"{case}: one draw at each of eight observations. {label}", fontsize=9)
    return figure


def _recovery_figure(rows: list[str], place: Path, label: str) -> Figure:
    figure = Figure(figsize=(2 * len(rows), 4.4), layout="constrained")
    for (top, bottom), row in zip(
        figure.subplots(2, len(rows), squeeze=False, sharey="row").T, rows, strict=True
    ):
        saved = np.load(place / f"{row}.npz")
        truth, draws = saved["truth"], saved["draws"]
        top.plot(truth[:, 0], draws[..., 0].mean(1), ".", markersize=2)
        top.axline((0, 0), slope=1, color="grey", linewidth=0.8)
        top.set(title=row.removeprefix("covariance-"), xlabel="true variance")
        ranks = sbc(jax.random.key(0), draws, truth)
        bottom.fill_between(ranks.levels, *(ranks.band - ranks.levels), color="lightgrey")
        bottom.plot(ranks.levels, (ranks.ecdf - ranks.levels).T, linewidth=0.7)
        bottom.set(xlabel="fractional rank")
    figure.axes[0].set_ylabel("posterior mean")
    figure.axes[len(rows)].set_ylabel("ECDF − uniform")
    figure.suptitle(f"The first variance's recovery, and the ranks of all eight. {label}", fontsize=9)
    return figure


def report(records: Records, preset: str, folder: Path) -> str:
    machines = "; ".join(sorted({seed["hardware"] for seeds in records.values() for seed in seeds}))
    label, place, links = f"Preset: {preset}. Hardware: {machines}.", folder / f"{preset}-0", []
    for case in dict.fromkeys(row.split("-")[0] for row in records):
        rows = [row for row in records if row.startswith(case)]
        figure = (
            _recovery_figure(rows, place, label)
            if case == "covariance"
            else _draws_figure(case, rows, place, label)
        )
        figure.savefig(folder / f"{case}.png", dpi=75, bbox_inches="tight")
        links.append(f"![{case}]({case}.png)")

    def listing(field: str, cells: Any) -> list[list[str]]:
        return [[row, *cells(seeds)] for row, seeds in records.items() if seeds[0].get(field) is not None]

    return "\n\n".join(
        [
            label,
            "NRMSE, CRPS, SSIM and calibration error are in hundredths. "
            "Pairs are by ranks / by the paper's quantiles.",
            _accuracy(records),
            _cost(records),
            "The codes, with the share of the variance that each misses:",
            table(
                ["", "code", "missed"],
                listing("code", lambda s: [f"`{s[0]['code'][0]}`", f"{s[0]['code'][1]:.3f}"]),
            ),
            "Power over the exact power, in eight bands of frequency:",
            table(
                ["", *range(1, 9)], listing("power", lambda s: [_cell(s, "power", part=i) for i in range(8)])
            ),
            "C2ST against the exact posterior of the eight variances, at single observations:",
            table(["", "mean of ten"], listing("local_c2st", lambda s: [_cell(s, "local_c2st", 3)])),
            *(
                f"Peak memory after training {row}, and drawing and scoring 10,000 fields: {peak} GB."
                for row, peak in listing("peak_gb", lambda s: [_cell(s, "peak_gb")])
            ),
            *links,
        ]
    )
