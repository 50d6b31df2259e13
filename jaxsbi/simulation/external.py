"""Running a simulator written in ordinary Python."""

import copy
import functools
import itertools
import math
import numbers
import os
import pickle
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from jaxsbi.arrays import Tree, as_arrays, as_count, as_key, is_traced, require_key
from jaxsbi.proposals.laws import Law, as_law, factor_list, latin_hypercube
from jaxsbi.simulation.pairs import Simulations
from jaxsbi.simulation.replay import require_same_simulator
from jaxsbi.simulation.run import warn_of_failures
from jaxsbi.simulation.store import Run, open_store
from jaxsbi.simulation.workers import Job, MapJobs, Termination, open_workers

_BLOCK_ROWS, _BLOCK_VALUES = 1024, 2**20
_MAX_LISTED_TERMINATIONS = 10


def simulate_external(
    key: jax.Array,
    proposal: Any,
    simulator: Callable[[np.random.Generator, Tree], Tree],
    n: int,
    *,
    workers: int = 1,
    timeout: float | None = None,
    store: str | os.PathLike | None = None,
    tag: str = "",
    verify_store: bool = True,
    progress: bool = True,
) -> Simulations:
    """`simulate` for NumPy code or a subprocess. Each run depends on the key and its own index alone.

    If the simulator raises, runs under way finish and are stored. The exception is then raised, with the
    parameters as its ``theta``. Any exception, an interrupt too, holds the finished runs as ``simulations``.
    A run that kills its worker is retried alone, and then recorded as failed.

    Args:
        key: Random key.
        proposal: As for `simulate`.
        simulator: ``simulator(rng, theta) -> x``, with θ in float64. NaN, None or a masked entry marks a
            failed run.
        n: Number of simulations.
        workers: Processes; or -1 for all the cores, or all of a cluster that joblib is set to use.
            One worker without a ``timeout`` is the calling process.
        timeout: Seconds for each run. A run that exceeds it is killed, and recorded as failed.
        store: A directory that keeps each finished run. A later call does only what is missing.
        tag: Part of the store's identity, beside the key and the proposal.
        verify_store: Replay a stored run, and refuse the store if the simulator's output differs.
            Turn it off for a simulator that is not reproducible, or too costly to run once more.
        progress: Show a progress bar, if stderr is a terminal.
    """
    require_key(key)
    law, n = as_law(proposal, "proposal"), as_count(n, "n")
    if not callable(simulator):
        raise TypeError(f"simulator must be a function of (rng, theta); got {type(simulator).__name__}.")
    if is_traced((key, law)):
        raise TypeError("simulate_external cannot be traced. Use simulate for a simulator written in JAX.")
    if timeout is not None and not (isinstance(timeout, numbers.Real) and timeout > 0):
        raise ValueError(f"timeout must be a positive number of seconds, or None; got {timeout!r}.")
    workers = -1 if workers == -1 else as_count(workers, "workers")
    seed, theta = np.asarray(jax.random.key_data(as_key(key))), _sample_blocks(key, law, n)
    identity = {"key": seed, "tag": str(tag), "proposal": _sample_blocks(key, law, 1)}
    show_progress = functools.partial(tqdm, unit="run", leave=False, disable=None if progress else True)
    with (
        open_workers(_make_task(simulator, seed.tolist()), workers, timeout) as map_jobs,
        open_store(store, identity) as database,
    ):
        run_jobs = functools.partial(_run_jobs, map_jobs)
        if database and verify_store:
            with show_progress(desc="Verifying the store", bar_format="{desc}"):
                require_same_simulator(database, run_jobs, str(store))
        runs = dict(database.read_runs(stop=n)) if database else {}
        examples = database.find_runs(lambda run: run["x"] is not None, 1) if database else {}
        shape = next((_get_shape(run["x"]) for run in examples.values()), None)
        new_runs = _generate_runs(run_jobs, theta, [i for i in range(n) if i not in runs], shape)
        try:
            for index, run in show_progress(new_runs, desc="Simulating", total=n, initial=len(runs)):
                runs[index] = run
                if database:
                    database.write_run(index, run)
        except BaseException as error:
            error.simulations = _stack_runs(runs, proposal) if runs else None  # type: ignore[attr-defined]
            raise
    data = _stack_runs(runs, proposal)
    warn_of_failures(data, _describe_terminations(runs))
    return data


def _generate_runs(
    run_jobs: MapJobs, theta: Tree, indices: list[int], shape: Any
) -> Iterator[tuple[int, Run]]:
    """Each run as it ends. After an exception no more start, and it is raised once the others are in."""
    errors: list[Any] = []
    jobs = ((index, _get_row(theta, index)) for index in itertools.takewhile(lambda _: not errors, indices))
    for index, result in run_jobs(jobs):
        row = _get_row(theta, index)
        if isinstance(result, Termination):
            yield index, {"theta": row, "x": None, "termination": result.reason}
            continue
        if result is not None and not isinstance(result, Exception):
            shape = _get_shape(result) if shape is None else shape
            if _get_shape(result) != shape:
                result = ValueError(f"The simulator gave the shape {_get_shape(result)}, after {shape}.")
        if isinstance(result, Exception):
            errors.append(result)
            errors[-1].theta = row
            result.add_note(f"In run {index}, at theta = {row}.")
        else:
            yield index, {"theta": row, "x": result}
    if errors:
        raise errors[0]


def _run_jobs(map_jobs: MapJobs, jobs: Iterable[Job]) -> Iterator[Job]:
    """Each result: x, None for a failure of unknown shape, an exception, or a `Termination`."""
    running: dict[int, Tree] = {}
    crashed: list[int] = []

    def submit_job(job: Job) -> Job:
        running[job[0]] = job[1]
        return job[0], jax.tree.map(_copy_as_float64, job[1])

    for index, result in map_jobs(map(submit_job, jobs)):
        if isinstance(result, Termination) and result.is_crash:
            crashed.append(index)
        else:
            del running[index]
            yield index, _convert_result(result)
    # The cause may have been another run, or the memory that all of them took together.
    for index in crashed:
        [(_, result)] = map_jobs([submit_job((index, running[index]))])
        yield index, _convert_result(result)


def _make_task(simulator: Callable, seed: list[int]) -> Callable:
    """The task is a closure that needs only NumPy: it is pickled by value, and workers do not import JAX."""

    def copy_output(x: Any) -> Any:  # the simulator may reuse its buffers
        if isinstance(x, Mapping):
            return {name: copy_output(value) for name, value in x.items()}
        return copy.deepcopy(x) if isinstance(x, list | tuple | None) else np.array(x, subok=True)

    def run_simulator(index: int, theta: Any) -> Any:
        """An exception is returned, since raising it would cancel the other runs."""
        try:
            rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(index,)))
            return copy_output(simulator(rng, theta))
        except Exception as error:
            try:
                portable = pickle.loads(pickle.dumps(error))
            except Exception:
                portable = RuntimeError(repr(error))
            portable.add_note(traceback.format_exc())
            return portable

    return run_simulator


def _convert_result(result: Any) -> Any:
    if isinstance(result, Exception | Termination):
        return result
    if any(leaf is None for leaf in jax.tree.leaves(result, lambda node: not isinstance(node, dict))):
        return None
    try:
        x = jax.tree.map(np.asarray, as_arrays(result, "The simulator's output"))
    except (TypeError, ValueError) as error:
        return error
    return None if isinstance(x, np.ndarray) and x.ndim == 0 and np.isnan(x) else x


def _copy_as_float64(leaf: np.ndarray) -> np.ndarray:
    return leaf.astype(float) if leaf.dtype.kind == "f" else leaf.copy()


def _sample_blocks(key: jax.Array, law: Law, n: int) -> Tree:
    """At least n, in Latin hypercubes of a fixed size, so that a larger n only adds to them."""
    values = sum(math.prod(factor.shape()) for factor in factor_list(law.factors))
    size = int(np.clip(_BLOCK_VALUES // values, 2, _BLOCK_ROWS))
    blocks = [latin_hypercube(jax.random.fold_in(key, i), law, size) for i in range(-(-n // size))]
    return jax.tree.map(lambda *leaves: np.concatenate(jax.device_get(leaves)), *blocks)


def _get_row(theta: Tree, index: int) -> Tree:
    return jax.tree.map(lambda leaf: leaf[index], theta)


def _get_shape(x: Tree) -> Any:
    return jax.tree.map(np.shape, x)


def _describe_terminations(runs: dict[int, Run]) -> str:
    lines = [
        f"\nRun {index} {run['termination']}, at theta = {run['theta']}."
        for index, run in sorted(runs.items())
        if "termination" in run
    ]
    omitted_count = len(lines) - _MAX_LISTED_TERMINATIONS
    summary = f"\n{omitted_count} more runs crashed or timed out." if omitted_count > 0 else ""
    return "".join(lines[:_MAX_LISTED_TERMINATIONS]) + summary


def _stack_runs(runs: dict[int, Run], proposal: Any) -> Simulations:
    ordered = [runs[index] for index in sorted(runs)]
    example = next((run["x"] for run in ordered if run["x"] is not None), 0.0)
    failed = jax.tree.map(lambda leaf: np.full(np.shape(leaf), np.nan, np.float32), example)
    pairs = ((run["theta"], failed if run["x"] is None else run["x"]) for run in ordered)
    theta, x = jax.tree.map(lambda *leaves: np.stack(leaves), *pairs)
    return Simulations(theta, x, proposal)
