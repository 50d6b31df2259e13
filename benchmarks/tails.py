"""The Gaussian experiments of "Don't Cut Corners", beside jaxsbi's corrected default and the prior itself."""

import argparse
import dataclasses
import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np
from joblib import Parallel, delayed

import jaxsbi
from benchmarks import arms, figures
from benchmarks.records import cells, hardware, remembered, table
from jaxsbi import boundary
from jaxsbi.diagnostics import logistic_error_rate

NORMAL, UNIFORM = "gaussian_linear_normal", "gaussian_linear_uniform"
SPHERES = (0.0, 0.25, 0.5, 0.75, 1.0, 1.155)
GRID_BINS = (0.2, 0.4, 0.6, 0.8, 1.0)
LOGISTIC, C2ST = "logistic error rate (0 is worst)", "C2ST (1 is worst)"
_ENSEMBLE = jaxsbi.Ensemble(
    [
        jaxsbi.MAF(layers=5, width=50, depth=2, activation=jax.nn.tanh),
        jaxsbi.MADE(width=50, depth=5, components=10, activation=jax.nn.relu, truncate=False),
    ]
)


@dataclasses.dataclass(frozen=True)
class Setting:
    task: str = NORMAL
    dim: int = 4
    simulations: int = 3000
    spline_width: int = 0  # none: the paper's ensemble
    fraction: float = 0.0  # none: the arm's own
    arm: str = ""
    tail: str = ""  # a shape for the corrected arm

    def for_arm(self, arm: str) -> Setting:
        """Without what the arm ignores, so that sweeps share their runs."""
        usual = arms.DEFENSIVE_FRACTION if (arm, self.task) == ("corrected", NORMAL) else 0.1
        fraction = usual if arm in ("uniform", "prior") else self.fraction or usual
        spline_width = 0 if arm in arms.OURS else self.spline_width
        return dataclasses.replace(self, arm=arm, fraction=fraction, spline_width=spline_width)

    @property
    def point_sets(self) -> tuple[str, ...]:
        if self.task == UNIFORM:
            return ("point", "grid") if self.dim == 2 else ("boxes",)
        is_base = self == Setting().for_arm(self.arm)
        return ("spheres", *(("point", "grid") if self.dim == 2 else ("boxes",) if is_base else ()))


SWEEPS = {
    "dimension": {f"d = {d}": Setting(dim=d) for d in (2, 4, 8, 12)},
    "width": {f"fraction = {f}": Setting(fraction=f) for f in (0.05, 0.1, 0.2, 0.4)},
    "budget": {f"N = {n}": Setting(simulations=n) for n in (500, 1000, 5000, 10_000)},
    "capacity": {f"spline width {w}": Setting(spline_width=w) for w in (16, 32, 64, 128)},
}
CHOICES = {
    "the prior": Setting(UNIFORM).for_arm("prior"),
    **{f"gaussian, {f}": Setting(UNIFORM, fraction=f, arm="corrected") for f in (0.05, 0.1, 0.2, 0.4)},
    **{f"{tail}, 0.1": Setting(UNIFORM, tail=tail).for_arm("corrected") for tail in arms.TAILS[1:]},
}
EXPERIMENTS = ("plane", *SWEEPS, "boxes", "choices")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arms.add_arguments(parser)
    parser.add_argument(
        "--experiments", nargs="+", choices=EXPERIMENTS, help="all, or with --quick only boxes"
    )
    parser.add_argument("--workers", type=int, default=1, help="processes")


@functools.cache
def _task(name: str, dim: int) -> jaxsbi.tasks.Task:
    return getattr(jaxsbi.tasks, name)(dim)


def _fit(setting: Setting, simulate_key: jax.Array, fit_key: jax.Array) -> jaxsbi.Posterior:
    task = _task(setting.task, setting.dim)
    proposal = arms.proposal(task, setting.tail or setting.arm, setting.fraction)
    data = jaxsbi.simulate(simulate_key, proposal, task.simulator, setting.simulations)
    if setting.arm in arms.OURS:
        return jaxsbi.fit(fit_key, data, prior=task.prior, progress=False)[0]
    estimator = jaxsbi.SplineFlow(layers=5, width=setting.spline_width) if setting.spline_width else _ENSEMBLE
    return arms.fit_as_paper(
        fit_key, data, estimator, 5e-5, 64, task.prior if setting.task == UNIFORM else None
    )


def measure(setting: Setting, seed: int, quick: bool) -> dict[str, Any]:
    """Fit one arm, and score it. A seed gives every arm the same points and observations."""
    task, keys = _task(setting.task, setting.dim), jax.random.split(jax.random.key(seed), 4)
    posterior, thinning = _fit(setting, keys[0], keys[1]), 4 if quick else 1
    spheres = functools.partial(
        boundary.shells, keys[2], *task.box, SPHERES, 40 // thinning, norm="euclidean"
    )
    plans = {
        "point": lambda: (np.full((8 // thinning, 2), 0.8), arms.both_scores),
        "grid": lambda: (boundary.grid(*task.box), logistic_error_rate),
        "spheres": lambda: (spheres(), logistic_error_rate),
        "boxes": lambda: (boundary.shells(keys[2], *task.box, n=12 // thinning), arms.c2st),
    }
    scores = {}
    for name in setting.point_sets:
        points, metric = plans[name]()
        scores[name] = boundary.evaluate(
            keys[3], posterior, task.simulator, task.reference, points, 2000 // thinning, metric=metric
        )
    return scores | {"hardware": hardware()}


class Study:
    """The runs of one invocation, read from disk where they have been done."""

    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.folder, self.quick, self.arms = folder, options.quick, options.arms
        self.seeds = range(1 if options.quick else options.seeds)

    def runs(self, setting: Setting) -> list[dict[str, Any]]:
        stem = "-".join(str(value) for value in dataclasses.astuple(setting) if value) + "-quick" * self.quick
        return [
            remembered(
                self.folder / f"{stem}-{seed}.json", functools.partial(measure, setting, seed, self.quick)
            )
            for seed in self.seeds
        ]

    def by_arm(self, setting: Setting, points: str) -> dict[str, Any]:
        return {arm: [run[points] for run in self.runs(setting.for_arm(arm))] for arm in self.arms}

    def needs(self, experiment: str) -> list[Setting]:
        others = {"plane": [Setting(NORMAL, 2), Setting(UNIFORM, 2)], "boxes": [Setting()]}
        if experiment == "choices":
            return list(CHOICES.values())
        settings = others.get(experiment) or SWEEPS[experiment].values()
        return [setting.for_arm(arm) for setting in settings for arm in self.arms]

    def complete(self, settings: list[Setting]) -> None:
        for setting in settings:
            self.runs(setting)
        jax.clear_caches()  # other settings have other shapes, and compiled programs add up

    def shell_section(self, name: str, radii: Any, panels: dict[str, Any], score: str) -> list[str]:
        means = {title: {arm: np.mean(v, -1) for arm, v in lines.items()} for title, lines in panels.items()}
        rows = [[title, arm, *cells(v)] for title, lines in means.items() for arm, v in lines.items()]
        figure = figures.curves(self.folder / f"{name}.png", radii, means, score)
        return [
            f"## {name.capitalize()}: {score}",
            figure,
            table(["", "", *(f"r = {r}" for r in radii)], rows),
        ]

    def plane_section(self) -> list[str]:
        radius = np.digitize(np.linalg.norm(boundary.grid([-1, -1], [1, 1]), axis=-1), GRID_BINS)
        grids = {task: self.by_arm(Setting(task, 2), "grid") for task in (NORMAL, UNIFORM)}
        at_point, on_grid = [], []
        for task, lines in grids.items():
            for arm, runs in self.by_arm(Setting(task, 2), "point").items():
                at_point.append(
                    [task, arm, *cells([[np.mean(r[s]) for s in ("logistic", "c2st")] for r in runs])]
                )
                binned = [[np.mean(grid, where=radius == i) for i in range(6)] for grid in lines[arm]]
                on_grid.append([task, arm, *cells(binned)])
        return [
            "## The point (0.8, 0.8)",
            table(["", "", LOGISTIC, C2ST], at_point),
            f"## The 10×10 grid: {LOGISTIC}",
            figures.maps(self.folder / "grid.png", grids, LOGISTIC),
            table(["", "", *(f"r < {edge}" for edge in GRID_BINS), "r ≥ 1"], on_grid),
        ]

    def section(self, experiment: str) -> list[str]:
        if experiment == "plane":
            return self.plane_section()
        if experiment in SWEEPS:
            panels = {title: self.by_arm(setting, "spheres") for title, setting in SWEEPS[experiment].items()}
            return self.shell_section(experiment, SPHERES, panels, LOGISTIC)
        if experiment == "boxes":
            panels = {"max-norm shells, d = 4": self.by_arm(Setting(), "boxes")}
        else:
            lines = {name: [run["boxes"] for run in self.runs(setting)] for name, setting in CHOICES.items()}
            panels = {"uniform prior, d = 4, default estimator": lines}
        return self.shell_section(experiment, boundary.RADII, panels, C2ST)


def run(options: argparse.Namespace, folder: Path) -> str:
    study = Study(options, folder)
    experiments = options.experiments or (["boxes"] if options.quick else EXPERIMENTS)
    settings = dict.fromkeys(setting for experiment in experiments for setting in study.needs(experiment))
    # Settings of one shape go to one process, which compiles once for all of them.
    groups: dict[tuple, list[Setting]] = {}
    for setting in settings:
        groups.setdefault((*dataclasses.astuple(setting)[:4], setting.arm in arms.OURS), []).append(setting)
    Parallel(options.workers, batch_size=1)(delayed(study.complete)(group) for group in groups.values())
    machines = sorted({run["hardware"] for setting in settings for run in study.runs(setting)})
    preface = f"{arms.LEGEND} Seeds: {len(study.seeds)}. Hardware: {'; '.join(machines)}."
    return "\n\n".join([preface, *(part for experiment in experiments for part in study.section(experiment))])
