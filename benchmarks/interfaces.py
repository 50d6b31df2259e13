"""The time of each public function: cold and warm, eager and jitted, on a small and a large input."""

import argparse
import functools
import subprocess
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from benchmarks.contenders.__main__ import timed
from benchmarks.interface_cases import GROUPS, SIZES, Problem
from benchmarks.records import hardware, remembered, table

_IMPORT = "import time; start = time.perf_counter(); import {}; print(time.perf_counter() - start)"
_IMPORTED = ("jax", "flax.linen, numpyro, optax", "jaxsbi")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))


def _times(call: Callable, arguments: tuple) -> tuple[Any, list[float], int]:
    """The result, the cold and the warm time, and how many programs the repeats compiled."""
    compiled = []

    def listen(event: str, duration: float, **details: Any) -> None:
        compiled.append(event.endswith("backend_compile_duration"))

    def run() -> Any:
        return jax.block_until_ready(call(*arguments))

    result, cold = timed(run)
    jax.monitoring.register_event_duration_secs_listener(listen)
    warm = timed(run)[1]
    warm = min(warm, *(timed(run)[1] for _ in range(3))) if warm < 0.2 else warm
    jax.monitoring.unregister_event_duration_listener(listen)
    return result, [cold, warm], sum(compiled)


def measure(group: str, size: str) -> dict[str, Any]:
    jax.clear_caches()
    results: dict[str, Any] = {}
    rows = {}
    for case in GROUPS[group](Problem(SIZES[size]), results):
        results[case.name], eager, again = _times(case.call, case.arguments)
        jitted = _times(jax.jit(case.call), case.arguments)[1] if case.traceable else [None, None]
        rows[case.name] = {"seconds": eager + jitted, "again": again}
        print(size, case.name, rows[case.name], flush=True)
    return {"rows": rows, "hardware": hardware()}


def _import_times() -> list[float]:
    """The least of three, each in a fresh process."""
    commands = [[sys.executable, "-c", _IMPORT.format(names)] for names in _IMPORTED]
    return [min(float(subprocess.check_output(command)) for _ in range(3)) for command in commands]


def _cell(seconds: float | None) -> str:
    return "" if seconds is None else f"{1e3 * seconds:.2g}" if seconds < 0.01 else f"{1e3 * seconds:,.0f}"


def run(options: argparse.Namespace, folder: Path) -> str:
    warnings.simplefilter("ignore", UserWarning)  # about the posteriors, which are not judged here
    found = {
        size: [
            remembered(folder / f"{g}-{size}.json", functools.partial(measure, g, size))
            for g in options.groups
        ]
        for size in options.sizes
    }
    imports = remembered(folder / "imports.json", _import_times)
    machines = {group["hardware"] for groups in found.values() for group in groups}
    parts = [
        f"Hardware: {'; '.join(sorted(machines))}. jax {jax.__version__}.",
        table(["Importing", *_IMPORTED], [["ms", *map(_cell, imports)]]),
    ]
    header = ["ms", "eager, cold", "eager, warm", "jitted, cold", "jitted, warm", "compiled again"]
    for size, groups in found.items():
        rows = [
            [name, *map(_cell, row["seconds"]), row["again"]]
            for group in groups
            for name, row in group["rows"].items()
        ]
        parts += [f"## {size.capitalize()}", f"`{SIZES[size]}`", table(header, rows)]
    return "\n\n".join(parts)
