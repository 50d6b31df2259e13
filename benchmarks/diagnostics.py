"""Each diagnostic's false alarms and power, and SBC and TARP beside sbi's."""

import argparse
import functools
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import ndtr, ndtri

import jaxsbi
from benchmarks.environments import run_module
from benchmarks.records import hardware, remembered, table
from benchmarks.sbibm import write_job
from jaxsbi import diagnostics

DIM, NOISE, PAIRS, DRAWS, ALPHA = 3, 0.15, 1000, 100, 0.05
PRIOR = dist.Uniform(np.full(DIM, -1.0), 1.0)
TAILED = jaxsbi.TailedUniform(np.full(DIM, -1.0), 1.0)
# The shift and the width of the posterior's Gaussian, in units of the noise, before it is cut to the prior.
FAULTS = {
    "exact": (0.0, 1.0),
    "exact, tailed pairs": (0.0, 1.0),
    "shifted": (0.3, 1.0),
    "too narrow": (0.0, 0.8),
    "too wide": (0.0, 1.25),
    "ignores the data": (0.0, 1000.0),
}
TIMED = "two_moons", "gaussian_linear"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--parts", nargs="+", choices=["power", "peer"], default=["power", "peer"])
    parser.add_argument("--repeats", type=int, default=400)


def simulator(key: jax.Array, theta: jax.Array) -> jax.Array:
    return theta + NOISE * jax.random.normal(key, theta.shape)


@functools.partial(jax.jit, static_argnums=3)
def sample(fault: Any, key: jax.Array, x: jax.Array, n: int) -> jax.Array:
    mean, sd = x[..., None, :] + fault[0] * NOISE, fault[1] * NOISE
    low, high = ndtr((-1 - mean) / sd), ndtr((1 - mean) / sd)
    return jnp.clip(
        mean + sd * ndtri(low + (high - low) * jax.random.uniform(key, (*x.shape[:-1], n, DIM))), -1, 1
    )


@jax.jit
def _beyond_validate(key: jax.Array, fault: Any, theta: jax.Array, x: jax.Array, observed: jax.Array) -> dict:
    """The p-values that need a density or a simulator, which a plain sampler does not give `validate`."""
    keys = jax.random.split(key, 6)
    draws = sample(fault, keys[0], x, DRAWS)
    heights = -jnp.sum((jnp.concatenate([draws, theta[:, None]], 1) - x[:, None] - fault[0] * NOISE) ** 2, -1)
    here = sample(fault, keys[1], observed, 1000)
    return {
        "expected coverage": diagnostics.expected_coverage(keys[2], heights[:, :-1], heights[:, -1]).p_value,
        "TARP, default references": diagnostics.tarp(keys[3], draws, theta).p_value,
        "predictive, one draw": diagnostics.typicality(
            keys[4], simulator(keys[5], here[:1].repeat(1000, 0)), observed
        ).p_value,
        "predictive, many draws": diagnostics.typicality(keys[4], simulator(keys[5], here), observed).p_value,
    }


def _repeat(key: jax.Array, name: str) -> dict[str, bool]:
    keys, fault, tailed = jax.random.split(key, 5), FAULTS[name], "tailed" in name
    held_out = jaxsbi.simulate(
        keys[0], TAILED if tailed else PRIOR, simulator, PAIRS * (1 + tailed), stratify=False
    )
    observed = jaxsbi.simulate(keys[1], PRIOR, simulator, 1).x[0]
    report = jaxsbi.validate(
        keys[2], functools.partial(sample, fault), held_out, observed=observed, prior=PRIOR
    )
    labels = {
        "sbc": "SBC",
        "tarp": "TARP, references from x",
        "edges": "near the edges",
        "local": "local C2ST",
        "typical": "typicality",
    }
    # Against a flat prior, thinning tailed pairs keeps exactly those inside it.
    rows = np.flatnonzero((np.abs(held_out.theta) < 1).all(1))[: 900 if tailed else PAIRS]
    p_values = {label: report.findings[name].p_value for name, label in labels.items()} | _beyond_validate(
        keys[3], fault, np.asarray(held_out.theta)[rows], np.asarray(held_out.x)[rows], observed
    )
    return {label: bool(p < ALPHA) for label, p in p_values.items()} | {"validate": not report.ok}


def alarms(name: str, repeats: int) -> dict[str, Any]:
    runs = [_repeat(key, name) for key in jax.random.split(jax.random.key(list(FAULTS).index(name)), repeats)]
    return {
        "rates": {label: np.mean([run[label] for run in runs]) for label in runs[0]},
        "hardware": hardware(),
    }


def misspecified(repeats: int) -> dict[str, Any]:
    """How often typicality flags an observation with a value five times the noise beyond the prior."""
    flagged = []
    for keys in jax.random.split(jax.random.key(0), (repeats, 2)):
        x = np.array(jaxsbi.simulate(keys[0], PRIOR, simulator, PAIRS + 1, stratify=False).x)
        x[0, 0] = 1 + 5 * NOISE
        flagged.append(diagnostics.typicality(keys[1], x[1:], x[0]).p_value < ALPHA)
    return {"rate": np.mean(flagged), "hardware": hardware()}


def agreement(folder: Path) -> dict[str, Any]:
    keys, found = jax.random.split(jax.random.key(0), 4), {}
    data = jaxsbi.simulate(keys[0], PRIOR, simulator, PAIRS, stratify=False)
    observed = np.array([0.2, -0.4, 0.1])
    for name, fault in {"exact": FAULTS["exact"], "shifted by 1 sd": (1.0, 1.0)}.items():
        draws, here = sample(fault, keys[1], data.x, DRAWS), sample(fault, keys[2], observed, 1000)
        references, path = diagnostics.references_from(data.x, data.theta), (folder / "arrays.npz").resolve()
        np.savez(
            path,
            draws=draws,
            truth=data.theta,
            x=data.x,
            references=references,
            observed=observed.astype(np.float32),
            here=here,
        )
        run_module("sbi", "benchmarks.contenders.sbi_diagnostics", "arrays", path, path, folder=folder)
        theirs, tarp = np.load(path), diagnostics.tarp(keys[3], draws, data.theta, references)
        ranks = np.floor(diagnostics.sbc(keys[3], draws, data.theta).ranks * (DRAWS + 1))
        found[name] = [
            f"{np.mean(ranks == theirs['ranks']):.1%}",
            f"{np.abs(tarp.ecdf - np.interp(tarp.levels, theirs['levels'], theirs['coverage'])).max():.3f}",
            f"{diagnostics.local_c2st(keys[3], draws, data.theta, data.x, observed, here).p_value:.3f}",
            f"{theirs['local']:.3f}",
        ]
    return {"rows": found, "hardware": hardware()}


def timing(library: str, name: str, folder: Path) -> dict[str, Any]:
    job, held_out = write_job(folder, name, 10_000, 0), write_job(folder, name, 1000, 1)
    output = (folder / "timing.json").resolve()
    run_module(
        library,
        f"benchmarks.contenders.{library}_diagnostics",
        "timing",
        job.resolve(),
        held_out.resolve(),
        output,
        folder=folder,
    )
    return json.loads(output.read_text()) | {"hardware": hardware()}


def run(options: argparse.Namespace, folder: Path) -> str:
    sections, records, repeats = [], [], options.repeats

    def kept(name: str, function: Any, *arguments: Any) -> dict[str, Any]:
        records.append(remembered(folder / f"{name}.json", functools.partial(function, *arguments)))
        return records[-1]

    if "power" in options.parts:
        rates = [
            kept(f"alarms-{i}-{repeats}", alarms, name, repeats)["rates"] for i, name in enumerate(FAULTS)
        ]
        flagged = kept(f"misspecified-{repeats}", misspecified, repeats)["rate"]
        sections += [
            f"Alarms at the {ALPHA:.0%} level, in {repeats} repeats. Chance keeps an exact test within "
            f"{200 * (ALPHA * (1 - ALPHA) / repeats) ** 0.5:.1f} points of that, 19 times in 20.",
            table(["", *FAULTS], [[label, *(f"{each[label]:.1%}" for each in rates)] for label in rates[0]]),
            f"Typicality flags {flagged:.1%} of misspecified observations.",
        ]
    if "peer" in options.parts:
        runs = {
            (name, library): kept(f"{library}-{name}", timing, library, name, folder)
            for name in TIMED
            for library in ("jaxsbi", "sbi")
        }
        sections += [
            "SBC and TARP for 1,000 observations × 1,000 draws, sampling included:",
            table(
                ["", "", "first call", "second call", "peak memory"],
                [
                    [
                        *who,
                        f"{r['cold']:.1f} s",
                        f"{r['warm']:.1f} s" if "warm" in r else "not run",
                        f"{r['peak_gb']:.2f} GB",
                    ]
                    for who, r in runs.items()
                ],
            ),
            "Beside sbi, on the same arrays:",
            table(
                [
                    "posterior",
                    "equal SBC ranks",
                    "largest gap between TARP curves",
                    "our local C2ST's p",
                    "sbi's",
                ],
                [[name, *row] for name, row in kept("agreement", agreement, folder)["rows"].items()],
            ),
        ]
    return "\n\n".join([f"Hardware: {'; '.join(sorted({each['hardware'] for each in records}))}.", *sections])
