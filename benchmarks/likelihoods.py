"""Sequential rounds and learnt likelihoods on the hardest sbibm tasks, and sampling speed beside sbi's."""

import argparse
import functools
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
from blackjax.diagnostics import ess_bulk

import jaxsbi
from benchmarks import sbibm_data
from benchmarks.environments import run_module
from benchmarks.records import hardware, remembered, table
from benchmarks.sbibm import write_job

SIMULATIONS, DRAWS = 10_000, 10_000
PUBLISHED = {"slcp": 0.713, "lotka_volterra": 0.738}  # the best sequential results of Lueckmann et al. 2021
METHODS = ("likelihood, one round", "posterior, four rounds", "likelihood, four rounds")
TIMED = ("two_moons", "slcp")
TIMED_DRAWS, REPEATS = 4000, 24


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--parts", nargs="+", choices=["accuracy", "speed"], default=["accuracy", "speed"])


@functools.cache
def _amortised(name: str) -> jaxsbi.Likelihood:
    task, keys = getattr(jaxsbi.tasks, name)(), jax.random.split(jax.random.key(0))
    data = jaxsbi.simulate(keys[0], task.prior, task.simulator, SIMULATIONS)
    return jaxsbi.fit_likelihood(keys[1], data, progress=False)[0]


def accuracy(name: str, task: Any, index: int) -> dict[str, Any]:
    x, keys = sbibm_data.observations(name)[index], jax.random.split(jax.random.key(index), 3)
    posterior, info = jaxsbi.fit_rounds(keys[0], task.prior, task.simulator, x, SIMULATIONS, progress=False)
    focused, _ = jaxsbi.fit_likelihood(keys[1], info.data, prior=task.prior, progress=False)
    draws = [
        _amortised(name).sample_posterior(keys[2], x, DRAWS)[0],
        posterior.sample(keys[2], x, DRAWS),
        focused.sample_posterior(keys[2], x, DRAWS)[0],
    ]
    reference = sbibm_data.references(name)[index]
    return {"c2st": [sbibm_data.judge(reference, np.asarray(each)) for each in draws], "hardware": hardware()}


def speed(name: str, folder: Path) -> dict[str, Any]:
    """Ours has no chains, so its effective size comes from how much the means of independent calls differ."""
    job, output = write_job(folder, name, SIMULATIONS, 0), folder / f"sbi-{name}.npz"
    run_module("sbi", "benchmarks.contenders.sbi_likelihood", job.resolve(), output.resolve(), folder=folder)
    theirs, pairs = np.load(output), np.load(job)
    data = jaxsbi.Simulations(pairs["theta"], pairs["x"], getattr(jaxsbi.tasks, name)().prior)
    likelihood, _ = jaxsbi.fit_likelihood(jax.random.key(0), data, progress=False)
    draws, seconds = [], []
    for key in jax.random.split(jax.random.key(1), REPEATS):
        start = time.perf_counter()
        draws.append(np.asarray(likelihood.sample_posterior(key, pairs["observations"][0], TIMED_DRAWS)[0]))
        seconds.append(time.perf_counter() - start)
    ratios = np.var(np.mean(draws, 1), 0, ddof=1) / np.var(draws, (0, 1))
    ours = min(1 / ratios.max(), TIMED_DRAWS)
    return {
        "jaxsbi, first call": [ours, seconds[0]],
        "jaxsbi, later calls": [ours, np.mean(seconds[1:])],
        "sbi": [ess_bulk(theirs["chains"]).min(), theirs["seconds"]],
        # Chains that each stay in one mode have almost no effective size. This forgives that.
        "sbi, if every draw were independent": [TIMED_DRAWS, theirs["seconds"]],
        "hardware": hardware(),
    }


def run(options: argparse.Namespace, folder: Path) -> str:
    sections, machines = [], set()
    if "accuracy" in options.parts:
        rows = []
        for name, published in PUBLISHED.items():
            task = getattr(jaxsbi.tasks, name)()
            runs = [
                remembered(folder / f"{name}-{i}.json", functools.partial(accuracy, name, task, i))
                for i in range(5)
            ]
            machines |= {each["hardware"] for each in runs}
            rows.append([name, *(f"{v:.3f}" for v in np.mean([each["c2st"] for each in runs], 0)), published])
            jax.clear_caches()
        sections += [
            f"C2ST at {SIMULATIONS:,} simulations in all, averaged over five observations:",
            table(["", *METHODS, "best published sequential"], rows),
        ]
    if "speed" in options.parts:
        rows = []
        for name in TIMED:
            found = remembered(folder / f"speed-{name}.json", functools.partial(speed, name, folder))
            machines.add(found.pop("hardware"))
            rows += [
                [name, who, f"{ess:.0f}", f"{seconds:.2f} s", f"{ess / seconds:,.1f}"]
                for who, (ess, seconds) in found.items()
            ]
        sections += [
            f"{TIMED_DRAWS:,} posterior draws from a learnt likelihood, by each library's default sampler:",
            table(["", "", "effective size, worst parameter", "time", "effective draws a second"], rows),
        ]
    return "\n\n".join([f"Hardware: {'; '.join(sorted(machines))}.", *sections])
