"""Summary networks on a set and on a series, beside reading the same data as a plain vector."""

import argparse
import functools
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxsbi
from benchmarks.records import hardware, remembered, table

SUMMARIES = {name: getattr(jaxsbi.tasks, name)().summary for name in ("normal_trials", "autoregression")}
COUNTS = (1, 10, 100)
OBSERVATIONS, DRAWS = 10, 3000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--simulations", type=int, default=20_000)


def scattered(x: dict[str, Any], count: int) -> dict[str, np.ndarray]:
    """That many of the trials, at random places among the padding."""
    return x | {
        "mask": np.random.default_rng(0).permuted(np.tile(np.arange(100) < count, (OBSERVATIONS, 1)), axis=1)
    }


def measure(name: str, summary: Any, simulations: int) -> dict[str, Any]:
    task, keys = getattr(jaxsbi.tasks, name)(), jax.random.split(jax.random.key(0), 6)
    data, start = jaxsbi.simulate(keys[0], task.prior, task.simulator, simulations), time.perf_counter()
    posterior, _ = jaxsbi.fit(keys[1], data, summary=summary, progress=False)
    seconds, x = (
        time.perf_counter() - start,
        jaxsbi.simulate(keys[2], task.prior, task.simulator, OBSERVATIONS).x,
    )
    scores = {}
    for label, observed in (
        {f"{n} of 100": scattered(x, n) for n in COUNTS} if isinstance(x, dict) else {"200 steps": x}
    ).items():
        exact = jax.vmap(lambda key, x: task.reference(key, x, DRAWS))(
            jax.random.split(keys[3], OBSERVATIONS), observed
        )
        draws = jax.jit(lambda x: posterior.sample(keys[4], x, DRAWS))(observed)
        scores[label] = jax.jit(jaxsbi.diagnostics.c2st)(keys[5], exact, draws)
    return {"scores": scores, "seconds": seconds, "hardware": hardware()}


def run(options: argparse.Namespace, folder: Path) -> str:
    rows, machines = [], set()
    for name, network in SUMMARIES.items():
        for label, summary in {type(network).__name__: network, "none": None}.items():
            path = folder / f"{name}-{label}-{options.simulations}.json"
            found = remembered(path, functools.partial(measure, name, summary, options.simulations))
            machines.add(found["hardware"])
            rows += [
                [
                    name,
                    data,
                    label,
                    f"{np.mean(scores):.3f}",
                    f"{np.max(scores):.3f}",
                    f"{found['seconds']:.0f} s",
                ]
                for data, scores in found["scores"].items()
            ]
    return (
        f"{options.simulations:,} simulations. Hardware: {'; '.join(sorted(machines))}.\n\n"
        f"C2ST against the exact posterior, at {OBSERVATIONS} observations:\n\n"
        + table(["task", "data", "summary", "mean", "worst", "cold fit"], rows)
    )
