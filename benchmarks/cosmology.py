"""The cosmology experiments of "Don't Cut Corners", and accuracy over the prior and near its corners."""

import argparse
import functools
import itertools
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxsbi
from benchmarks import arms, figures
from benchmarks.records import cells, hardware, remembered, table
from benchmarks.tails import C2ST, LOGISTIC
from jaxsbi import boundary

TASK = jaxsbi.tasks.cosmology()
POINT = (0.359, 0.661, 0.966, 2.203)
PHI = {"φ₁": (0.36346, 0.93161, 0, 0), "φ₂": (-0.93161, 0.36346, 0, 0)}
RADII = (0.25, 0.5, 0.75, 1.0, 1.155)
CORNER = 0.9  # of the way from the centre
SIMULATIONS = 3000
_NETWORK = jaxsbi.MAF(layers=4, width=36, depth=2, activation=jax.nn.tanh)
_scores = jax.jit(lambda keys, a, b: jax.lax.map(lambda each: arms.both_scores(*each), (keys, a, b)))

add_arguments = arms.add_arguments


def point_sets(key: jax.Array, quick: bool) -> dict[str, np.ndarray]:
    """Test points. Along the sweeps, each radius has one on either side of the centre."""
    low, high = TASK.box
    corners = (low + high) / 2 + CORNER * (high - low) / 2 * np.array([*itertools.product((-1, 1), repeat=4)])
    sets = {"point": np.tile(POINT, (5, 1)), "prior": TASK.prior.sample(key, (20,)), "corners": corners}
    sweeps = {
        name: boundary.sweep(low, high, way, np.outer(RADII, [-1, 1]), log=True) for name, way in PHI.items()
    }
    return {name: np.asarray(points)[:: 4 if quick else 1] for name, points in sets.items()} | sweeps


@functools.cache
def cases(seed: int, quick: bool) -> tuple[dict[str, slice], np.ndarray, np.ndarray]:
    """Where each point set lies, the observations, and the references that all arms share."""
    keys = jax.random.split(jax.random.key(1000 + seed), 3)
    sets = point_sets(keys[0], quick)
    points, ends = np.concatenate(list(sets.values())), np.cumsum([0, *map(len, sets.values())])
    x = jax.vmap(TASK.simulator)(jax.random.split(keys[1], len(points)), points)
    draw = functools.partial(TASK.reference, n=500 if quick else 2000)
    references = jax.lax.map(lambda each: draw(*each), (jax.random.split(keys[2], len(x)), x))
    parts = map(slice, ends[:-1], ends[1:], strict=True)
    return dict(zip(sets, parts, strict=True)), np.asarray(x), np.asarray(references)


def measure(arm: str, seed: int, quick: bool) -> dict[str, Any]:
    keys, (places, x, references) = jax.random.split(jax.random.key(seed), 4), cases(seed, quick)
    data = jaxsbi.simulate(
        keys[0],
        TASK.proposal if arm == "corrected" else arms.proposal(TASK, arm),
        TASK.simulator,
        SIMULATIONS,
    )
    if arm in arms.OURS:
        posterior = jaxsbi.fit(keys[1], data, prior=TASK.prior, progress=False)[0]
    else:
        posterior = arms.fit_as_paper(keys[1], data, _NETWORK, 1.34e-4, 32)
    # Under jit, an observation that fails gives NaN and spares the others.
    draws = jax.jit(jaxsbi.Posterior.sample, static_argnums=3)(posterior, keys[2], x, references.shape[1])
    scores = jax.device_get(_scores(jax.random.split(keys[3], len(x)), references, draws))
    failures = {
        name: np.isnan(values).any((1, 2)).sum() for name, values in (("nuts", references), ("arm", draws))
    }
    by_set = {
        name: {score: values[place] for score, values in scores.items()} for name, place in places.items()
    }
    return by_set | {"failures": failures, "observations": len(x), "hardware": hardware()}


def run(options: argparse.Namespace, folder: Path) -> str:
    def recall(arm: str, seed: int) -> dict[str, Any]:
        path = folder / f"{arm}{'-quick' * options.quick}-{seed}.json"
        return remembered(path, functools.partial(measure, arm, seed, options.quick))

    runs = {
        arm: [recall(arm, seed) for seed in range(1 if options.quick else options.seeds)]
        for arm in options.arms
    }

    def means(arm: str, points: str, score: str, groups: int = 1) -> np.ndarray:
        return np.array([np.nanmean(np.reshape(run[points][score], (groups, -1)), 1) for run in runs[arm]])

    first = runs[options.arms[0]]
    failed = sum(run["failures"]["arm"] for seeds in runs.values() for run in seeds)
    parts = [
        f"{arms.LEGEND} Seeds: {len(first)}. Hardware: {first[0]['hardware']}. Left out: "
        f"{sum(run['failures']['nuts'] for run in first)} of {len(first) * first[0]['observations']} "
        f"observations, where NUTS did not converge, and {failed} where an arm gave no draws."
    ]
    for score, label in (("c2st", C2ST), ("logistic", LOGISTIC)):
        rows = [
            [arm, *(cells(means(arm, s, score))[0] for s in ("point", "prior", "corners"))] for arm in runs
        ]
        panels = {name: {arm: means(arm, name, score, len(RADII)) for arm in runs} for name in PHI}
        sweeps = [
            [name, arm, *cells(values)] for name, lines in panels.items() for arm, values in lines.items()
        ]
        parts += [
            f"## {label} against NUTS",
            table(["", "the paper's point", "draws of the prior", f"corners, at {CORNER}"], rows),
            figures.curves(folder / f"{score}.png", RADII, panels, label),
            table(["", "", *(f"r = {r}" for r in RADII)], sweeps),
        ]
    return "\n\n".join(parts)
