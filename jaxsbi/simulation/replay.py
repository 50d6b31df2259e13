"""Detecting that a store holds another simulator's runs, by running one of them again."""

from typing import Any

import jax
import numpy as np

from jaxsbi.arrays import Tree
from jaxsbi.simulation.store import Store
from jaxsbi.simulation.workers import MapJobs, Termination

_SAMPLE_COUNT = 32  # stored outputs that set the scale of the tolerance
_MAX_FAILED_REPLAYS = 8  # a failure says little about the simulator, so one is not enough


def require_same_simulator(store: Store, run_jobs: MapJobs, name: str) -> None:
    """Replay one stored run that has output, or if there is none, a few that returned a failure."""
    samples = store.find_runs(lambda run: _has_output(run["x"]), _SAMPLE_COUNT)
    if samples:
        # Unrelated simulators can agree on an output of zeros.
        runs = dict([max(samples.items(), key=lambda item: _count_informative_values(item[1]["x"]))])
    else:
        runs = store.find_runs(lambda run: "termination" not in run, _MAX_FAILED_REPLAYS)
    if not runs:
        store.delete_runs()  # only crashes and timeouts, which cannot be attributed to this simulator
    outputs = [run["x"] for run in samples.values()]
    for index, result in list(run_jobs((index, run["theta"]) for index, run in runs.items())):
        if difference := _describe_difference(result, runs[index]["x"], outputs):
            raise ValueError(
                f"store={name!r} was made with another simulator: run {index}, replayed at "
                f"theta = {runs[index]['theta']}, {difference}. Use a new directory. If the simulator is "
                "the same but not reproducible from its rng, pass verify_store=False."
            ) from (result if isinstance(result, Exception) else None)


def _has_output(x: Tree) -> bool:
    return any(np.isfinite(leaf).any() for leaf in jax.tree.leaves(x))


def _count_informative_values(x: Tree) -> int:
    return sum(int(np.count_nonzero(np.isfinite(leaf) & (leaf != 0))) for leaf in jax.tree.leaves(x))


def _describe_difference(result: Any, stored: Tree, outputs: list[Tree]) -> str | None:
    if isinstance(result, Exception):
        return f"raised {result!r}"
    if isinstance(result, Termination):
        return result.reason
    if not _has_output(stored):
        return "succeeded, but the stored run failed" if _has_output(result) else None
    if not _has_output(result):
        return "failed, but the stored run succeeded"
    shape, stored_shape = jax.tree.map(np.shape, (result, stored))
    if shape != stored_shape:
        return f"gave x of shape {shape}, but the stored shape is {stored_shape}"
    for (path, actual), expected, *samples in zip(
        jax.tree.leaves_with_path(result), *map(jax.tree.leaves, (stored, *outputs)), strict=True
    ):
        if len(mismatches := np.argwhere(~_compare_values(actual, expected, samples))):
            index = tuple(mismatches[0])
            label = "x" + jax.tree_util.keystr(path) + "".join(f"[{each}]" for each in index)
            return f"gave {label} = {actual[index]}, but the stored value is {expected[index]}"
    return None


def _compare_values(actual: np.ndarray, expected: np.ndarray, samples: list[np.ndarray]) -> np.ndarray:
    """Which entries are equal, up to another machine's rounding.

    The tolerance follows each entry's variation between runs, so neither units nor an offset hide a change.
    """
    epsilon = max(np.finfo(np.result_type(each, 0.0)).eps for each in (actual, expected))
    actual, expected = (each.astype(np.result_type(each, float)) for each in (actual, expected))
    with np.errstate(invalid="ignore"):
        spread = np.median(np.nan_to_num(np.abs(np.stack(samples) - expected), posinf=0), axis=0)
        magnitude = np.nan_to_num(np.abs(expected), posinf=0)
        tolerance = np.where(spread > 0, 1e-4 * spread, 1e-6 * magnitude) + 16 * epsilon * magnitude
        return np.isclose(actual, expected, rtol=0, atol=tolerance, equal_nan=True)
