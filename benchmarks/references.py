"""Effective draws a second on the cosmology likelihood: NUTS beside emcee."""

import argparse
import functools
import importlib.util
import time
import types
from pathlib import Path
from typing import Any

import emcee
import jax
import numpy as np
from numpyro.diagnostics import effective_sample_size

import jaxsbi
from benchmarks.records import hardware, remembered, table
from jaxsbi.tasks import spectrum, syren

TASK = jaxsbi.tasks.cosmology()
WALKERS, BURN_IN, STEPS = 32, 300, 3000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--observations", type=int, default=100)
    parser.add_argument("--emcee-observations", type=int, default=3)


def _on_numpy(module: types.ModuleType, **others: Any) -> Any:
    """A second copy of a module that calls NumPy in place of jax.numpy: the very same formulas."""
    spec = importlib.util.find_spec(module.__name__)
    copy = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(copy)
    vars(copy).update(jnp=np, as_float=np.asarray, **others)
    return copy


def numpy_log_posterior() -> Any:
    """``log_posterior(theta, x)`` in NumPy, for one θ or for rows of them."""
    likelihood = _on_numpy(spectrum, syren=_on_numpy(syren)).log_likelihood
    low, high = TASK.box

    def log_posterior(theta: np.ndarray, x: np.ndarray) -> np.ndarray:
        inside, theta = np.all((low < theta) & (theta < high), -1), np.clip(theta, low, high)
        logs = np.log(theta)
        log_prior = -(((logs - spectrum.LOG_MEDIAN) / spectrum.LOG_SD) ** 2 / 2 + logs)[..., :2].sum(-1)
        return np.where(inside, log_prior + likelihood(theta, x), -np.inf)

    return log_posterior


def time_emcee(observations: np.ndarray, vectorize: bool) -> dict[str, Any]:
    log_posterior, generator, sizes = numpy_log_posterior(), np.random.default_rng(0), []
    start = time.perf_counter()
    for x in observations.astype(float):
        sampler = emcee.EnsembleSampler(WALKERS, 4, log_posterior, args=[x], vectorize=vectorize)
        sampler.run_mcmc(generator.uniform(*TASK.box, (WALKERS, 4)), BURN_IN + STEPS)
        sizes.append(effective_sample_size(sampler.get_chain(discard=BURN_IN).swapaxes(0, 1)).min())
    return {"seconds": time.perf_counter() - start, "ess": sizes}


def time_nuts(observations: np.ndarray) -> dict[str, Any]:
    def log_density(theta: jax.Array, x: jax.Array) -> jax.Array:
        return TASK.prior.log_prob(theta).sum() + TASK.log_likelihood(theta, x)

    records = {}
    for name in ("cold", "warm"):
        start = time.perf_counter()
        _, info = jax.device_get(
            jaxsbi.nuts(
                jax.random.key(0),
                log_density,
                np.mean(TASK.box, 0),
                support=TASK.prior,
                observations=observations,
            )
        )
        records[name] = {
            "seconds": time.perf_counter() - start,
            "ess": info.ess.min(1),
            "rhat": info.rhat.max(),
        }
    return records


def measure(count: int, emcee_count: int) -> dict[str, Any]:
    x = np.asarray(jaxsbi.simulate(jax.random.key(0), TASK.prior, TASK.simulator, count).x)
    ours = time_nuts(x)
    runs = {
        "nuts, compilation included": ours["cold"],
        "nuts, compiled": ours["warm"],
        "emcee, walkers vectorised": time_emcee(x[:emcee_count], True),
        "emcee, one walker a call": time_emcee(x[:1], False),
    }
    return {"runs": runs, "hardware": hardware()}


def run(options: argparse.Namespace, folder: Path) -> str:
    counts = options.observations, options.emcee_observations
    record = remembered(folder / f"speed-{counts[0]}-{counts[1]}.json", functools.partial(measure, *counts))
    rows = [
        [
            name,
            len(run["ess"]),
            f"{run['seconds']:.1f}",
            f"{min(run['ess']):,.0f}",
            f"{run['rhat']:.4f}" if "rhat" in run else "",
            f"{sum(run['ess']) / run['seconds']:,.0f}",
        ]
        for name, run in record["runs"].items()
    ]
    header = [
        "",
        "observations",
        "seconds",
        "least effective draws",
        "largest R-hat",
        "effective draws a second",
    ]
    note = f"Each observation counts its worst parameter. Warm-up is timed. Hardware: {record['hardware']}."
    return f"{note}\n\n{table(header, rows)}"
