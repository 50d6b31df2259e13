"""Whether a small budget gives wide posteriors, and not confident wrong ones, on the sbibm tasks."""

import argparse
import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxsbi
from benchmarks import problems, sbibm, sbibm_data
from benchmarks.records import hardware, remembered, table

LEVELS = np.array([0.5, 0.9, 0.99])
CASES, DRAWS = 1000, 199


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tasks", nargs="+", choices=sbibm.TASKS, default=sbibm.TASKS)
    parser.add_argument("--simulations", type=int, default=1000)


def measure(name: str, simulations: int) -> dict[str, Any]:
    task, keys = problems.task(name), jax.random.split(jax.random.key(0), 4)
    data = jaxsbi.simulate(keys[0], task.prior, task.simulator, simulations)
    posterior, _ = jaxsbi.fit(keys[1], data, progress=False)
    cases = jaxsbi.simulate(keys[2], task.prior, task.simulator, CASES)
    draws = posterior.sample(keys[3], cases.x, DRAWS)
    densities = np.asarray(
        posterior.log_prob(np.concatenate([cases.theta[:, None], draws], 1), cases.x, normalize=False)
    )
    denser = (densities[:, 1:] > densities[:, :1]).mean(1)
    below = np.asarray(draws < cases.theta[:, None]).mean(1)
    at_observations = np.asarray(posterior.sample(keys[3], sbibm_data.observations(name), 10_000))
    return {
        "c2st": np.mean(sbibm.score(name, at_observations)),
        "regions": (denser[:, None] < LEVELS).mean(0),
        "intervals": (np.abs(2 * below.reshape(-1, 1) - 1) < LEVELS).mean(0),
        "hardware": hardware(),
    }


def run(options: argparse.Namespace, folder: Path) -> str:
    n = options.simulations
    found = {t: remembered(folder / f"{t}-{n}.json", functools.partial(measure, t, n)) for t in options.tasks}
    header = [f"{level:.0%} {kind}" for kind in ("interval", "region") for level in LEVELS]
    rows = [
        [task, *(f"{value:.3f}" for value in [run["c2st"], *run["intervals"], *run["regions"]])]
        for task, run in found.items()
    ]
    return "\n\n".join(
        [
            f"{n:,} simulations. Hardware: {found[options.tasks[0]]['hardware']}.",
            f"The C2ST is as in `sbibm`. The rest is the share of {CASES:,} new cases whose truth lies in "
            "one parameter's central interval, and in the joint region of highest density:",
            table(["", "C2ST", *header], rows),
        ]
    )
