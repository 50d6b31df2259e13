"""``python -m jaxsbi [TASK]``: simulate, fit, and print the posterior beside the reference."""

import argparse
import contextlib
import importlib.util
import inspect
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import numpy as np

import jaxsbi
from jaxsbi.inference.inputs import MIN_SIMULATIONS

TASKS = {
    name: make
    for name, make in inspect.getmembers(jaxsbi.tasks, inspect.isfunction)
    if inspect.signature(make).return_annotation is jaxsbi.tasks.Task
}
_DRAWS = 2000


@contextlib.contextmanager
def _timed(stage: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    print(f"{stage}: {time.perf_counter() - start:.1f} s", flush=True)


def _table(names: Sequence[str], truth: np.ndarray, columns: dict[str, np.ndarray]) -> str:
    lines = [f"{'':10}{'truth':>9}" + "".join(f"{label:>22}" for label in columns)]
    for i, name in enumerate(names):
        cells = (f"{draws[:, i].mean():.4f} ± {draws[:, i].std():.4f}" for draws in columns.values())
        lines.append(f"{name:10}{truth[i]:9.4f}" + "".join(f"{cell:>22}" for cell in cells))
    return "\n".join(lines)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m jaxsbi", description="Run the main job on a built-in task."
    )
    parser.add_argument("task", nargs="?", choices=TASKS, default="cosmology")
    parser.add_argument("--simulations", type=int, help="3,000 with a tailed proposal, else 10,000")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, metavar="FILE", help="save a corner plot (needs the plot extra)")
    options = parser.parse_args(arguments)
    if options.simulations is not None and options.simulations < MIN_SIMULATIONS:
        parser.error(f"--simulations must be at least {MIN_SIMULATIONS}")
    if options.plot and not (options.plot.parent.is_dir() and importlib.util.find_spec("matplotlib")):
        parser.error('--plot needs a folder that exists, and Matplotlib: pip install "jaxsbi[plot]"')
    task, keys = TASKS[options.task](), iter(jax.random.split(jax.random.key(options.seed), 6))
    proposal, n = (task.prior, 10_000) if task.proposal is None else (task.proposal, 3000)
    n = options.simulations or n
    with _timed(f"{options.task}, {n:,} simulations"):
        data = jaxsbi.simulate(next(keys), proposal, task.simulator, n)
        observed = jaxsbi.simulate(next(keys), task.prior, task.simulator, 1)
        truth, x = jax.tree.map(lambda leaf: np.asarray(leaf)[0], (observed.theta, observed.x))
    with _timed("fit and sample"):
        posterior, _ = jaxsbi.fit(next(keys), data, prior=task.prior, summary=task.summary, names=task.names)
        draws = np.asarray(posterior.sample(next(keys), x, _DRAWS))
    try:
        with _timed("reference"):
            reference = np.asarray(task.reference(next(keys), x, _DRAWS))
    except RuntimeError as error:
        print(f"\n{_table(task.names, truth, {'posterior': draws})}\n")
        raise SystemExit(str(error)) from None
    print(f"\n{_table(task.names, truth, {'posterior': draws, 'reference': reference})}\n")
    print(f"C2ST {jaxsbi.diagnostics.c2st(next(keys), reference, draws):.3f} (0.5 is ideal, 1 is worst)")
    if options.plot:
        labels = ["jaxsbi", "exact likelihood"]
        figure = jaxsbi.plots.corner(
            draws, reference, labels=labels, names=task.names, truth=truth, prior=task.prior
        )
        figure.savefig(options.plot, dpi=100)


if __name__ == "__main__":
    main()
