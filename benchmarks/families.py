"""Flow matching and diffusion: on sbibm beside sbi and BayesFlow, and as U-Nets on a small field."""

import argparse
import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxsbi
from benchmarks import sbibm
from benchmarks.records import hardware, remembered, table
from jaxsbi.diagnostics import band_power

FAMILIES = ("FlowMatching", "Diffusion")
PEER = "bayesflow-FlowMatching"
# The prior's centre, and one sd from it along each diagonal.
OBSERVATIONS = np.array([[0.0, 3.0], [0.3, 2.5], [-0.3, 3.5], [0.3, 3.5], [-0.3, 2.5]])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tasks", nargs="+", choices=sbibm.TASKS, default=sbibm.TASKS)
    parser.add_argument(
        "--peer-tasks", nargs="+", choices=sbibm.TASKS, default=["two_moons", "slcp", "gaussian_linear"]
    )


def spectrum(family: str) -> dict[str, Any]:
    study, keys = jaxsbi.tasks.random_field(16), jax.random.split(jax.random.key(0), 4)
    posterior, _ = jaxsbi.fit(
        keys[0], study.pairs(keys[1], 5000), estimator=getattr(jaxsbi, family)(), progress=False
    )
    exact = np.stack([band_power(study.reference(keys[2], x, 20_000)).mean(0) for x in OBSERVATIONS])
    return {
        "ratios": band_power(posterior.sample(keys[3], OBSERVATIONS, 2000)).mean(1) / exact,
        "hardware": hardware(),
    }


def run(options: argparse.Namespace, folder: Path) -> str:
    shared = folder.parent / "sbibm"  # the same pairs, and the same runs of sbi
    shared.mkdir(exist_ok=True)
    measure = functools.partial(sbibm.measure, shared, simulations=10_000, seed=0)
    ours = [f"jaxsbi-{family}" for family in FAMILIES]
    runs = {library: [[measure(library, task)] for task in options.tasks] for library in [*ours, "sbi"]}
    speeds = []
    for task in options.peer_tasks:
        peer, *own = (measure(library, task) for library in [PEER, *ours])
        cells = [
            f"{run['warm_sample']:.3f} s ({peer['warm_sample'] / run['warm_sample']:.0f}×)" for run in own
        ]
        speeds.append([task, f"{peer['warm_sample']:.1f} s", *cells, f"{peer['c2st']:.3f}"])
    spectra = {f: remembered(folder / f"{f}.json", functools.partial(spectrum, f)) for f in FAMILIES}
    worst = [
        [family, *(f"{band[np.abs(band - 1).argmax()]:.2f}" for band in np.transpose(found["ratios"]))]
        for family, found in spectra.items()
    ]
    return "\n\n".join(
        [
            sbibm.report(runs, options.tasks, 10_000),
            "10,000 draws, warm, beside BayesFlow's flow matching at its defaults:",
            table(["", "BayesFlow", *FAMILIES, "BayesFlow's C2ST"], speeds),
            "A 16×16 Gaussian field, from 5,000 pairs. Power over the exact power, in eight bands, "
            "at the worst of five observations. "
            f"Hardware: {spectra[FAMILIES[0]]['hardware']}.",
            table(["", *range(1, 9)], worst),
        ]
    )
