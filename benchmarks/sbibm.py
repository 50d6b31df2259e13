"""Accuracy, time and memory on seven sbibm tasks, beside sbi, BayesFlow and sbijax on the same pairs."""

import argparse
import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from joblib import Parallel, delayed

import jaxsbi
from benchmarks import problems, sbibm_data
from benchmarks.environments import PEERS, run_contender
from benchmarks.exact_problems import PROBLEMS
from benchmarks.records import hardware, remembered, table
from jaxsbi.proposals.laws import as_law

TASKS = ("two_moons", "slcp", "lotka_volterra", "bernoulli_glm", "gaussian_linear", "sir", "gaussian_mixture")
LIBRARIES = ("jaxsbi", "jaxsbi-low", "jaxsbi-high", *PEERS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tasks", nargs="+", choices=[*TASKS, *PROBLEMS], default=TASKS)
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=LIBRARIES)
    parser.add_argument("--simulations", type=int, default=10_000)
    parser.add_argument("--seeds", type=int, default=3, help="runs of jaxsbi's default on each task")
    parser.add_argument("--other-seeds", type=int, default=1, help="runs of each of the others")


def _source(task: str) -> Any:
    return problems if task in PROBLEMS else sbibm_data


def write_job(folder: Path, name: str, simulations: int, seed: int) -> Path:
    """The pairs and observations that every library gets."""
    path = folder / f"pairs-{name}-{simulations}-{seed}.npz"
    if not path.exists():
        task, free = problems.task(name), problems.free_columns(name)
        data = jaxsbi.simulate(jax.random.key(seed), task.prior, task.simulator, simulations)
        low, high = as_law(task.prior, "prior").bounds()
        partial = path.with_suffix(".partial.npz")
        np.savez(
            partial,
            task=name,
            whole_theta=data.theta,
            theta=data.theta[:, :free],
            x=data.x,
            low=low[:free],
            high=high[:free],
            observations=_source(name).observations(name),
        )
        partial.replace(path)
    return path


def time_library(library: str, job: Path, output: Path, seed: int) -> dict[str, Any]:
    run_contender(library, job, output, seed)
    return json.loads(str(np.load(output)["record"])) | {"hardware": hardware()}


def score(task: str, draws: np.ndarray) -> list[float]:
    pairs = zip(_source(task).references(task), draws, strict=True)
    return Parallel(n_jobs=-1)(delayed(sbibm_data.judge)(*pair) for pair in pairs)


def measure(folder: Path, library: str, task: str, simulations: int, seed: int) -> dict[str, Any]:
    stem = f"{library}-{task}-{simulations}-{seed}"
    job, output = write_job(folder, task, simulations, seed), folder / f"{stem}.npz"
    record = remembered(folder / f"{stem}.json", functools.partial(time_library, library, job, output, seed))
    scores = remembered(folder / f"{stem}-c2st.json", lambda: score(task, np.load(output)["draws"]))
    return record | {"c2st": float(np.mean(scores))}


def report(runs: dict[str, list[list[dict[str, Any]]]], tasks: Sequence[str], simulations: int) -> str:
    """Tables from ``runs[library][task][seed]``."""
    accuracy, cost = [], []
    for library, by_task in runs.items():
        values = {
            field: np.array([[run[field] for run in seeds] for seeds in by_task], float)
            for field in ("c2st", "cold_fit", "cold_sample", "warm_sample", "warm_batch", "peak_gb")
        }
        c2st, draws = values["c2st"], [values[f].mean() for f in ("cold_sample", "warm_sample", "warm_batch")]
        accuracy.append([library, c2st.shape[1], *(f"{v:.3f}" for v in [*c2st.mean(1), c2st.mean() - 0.5])])
        cost.append(
            [
                ", ".join([by_task[0][0]["library"], *library.split("-")[1:]]),
                f"{values['cold_fit'].mean(1).sum():.0f} s",
                *("not run" if np.isnan(seconds) else f"{1e3 * seconds:.0f} ms" for seconds in draws),
                f"{values['peak_gb'].max():.2f} GB",
            ]
        )
    machines = {run["hardware"] for by_task in runs.values() for seeds in by_task for run in seeds}
    cost_header = [
        "",
        "cold fits, summed",
        "first 10,000 draws",
        "later 10,000",
        "100 at each of 1,000 observations",
        "peak memory",
    ]
    return "\n\n".join(
        [
            f"{simulations:,} simulations. Hardware: {'; '.join(sorted(machines))}.",
            "C2ST against the reference posterior, averaged over five observations (0.5 is ideal):",
            table(["", "seeds", *tasks, "mean − 0.5"], accuracy),
            table(cost_header, cost),
        ]
    )


def run(options: argparse.Namespace, folder: Path) -> str:
    runs = {}
    for library in options.libraries:
        seeds = range(options.seeds if library == "jaxsbi" else options.other_seeds)
        runs[library] = [
            [measure(folder, library, task, options.simulations, seed) for seed in seeds]
            for task in options.tasks
        ]
    return report(runs, options.tasks, options.simulations)
