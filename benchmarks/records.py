"""Where benchmarks keep their work, so that an interrupted run resumes."""

import json
import os
import platform
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

CACHE = Path.home() / ".cache" / "jaxsbi"
"""Downloads and the peers' environments."""


def hardware() -> str:
    """The processor, the number of cores, and the accelerator if JAX sees one."""
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    cores = len(os.sched_getaffinity(0)) if cpuinfo.exists() else os.cpu_count()
    host = f"{model[1] if model else platform.processor()}, {cores} core{'s' * (cores != 1)}"
    device = jax.devices()[0]
    return f"{host}, no accelerator" if device.platform == "cpu" else f"{device.device_kind}; {host}"


def remembered(path: Path, compute: Callable[[], Any]) -> Any:
    """The JSON at ``path``, computed and saved first if it is missing."""
    if not path.exists():
        print(f"running {path.stem}", flush=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(compute(), default=lambda array: np.asarray(array).tolist()))
        partial.replace(path)
    return json.loads(path.read_text())


def table(header: Sequence[Any], rows: Iterable[Sequence[Any]]) -> str:
    """A Markdown table."""
    return "\n".join(
        "| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows]
    )


def mean_and_error(values: Any) -> tuple[np.ndarray, np.ndarray]:
    """The mean over seeds, which lie along the first axis, and its standard error."""
    values = np.asarray(values)
    return values.mean(0), values.std(0) / np.sqrt(max(len(values) - 1, 1))


def cells(values: Any) -> list[str]:
    """`mean_and_error` as table cells. One seed has no error to show."""
    pairs = zip(*map(np.ravel, mean_and_error(values)), strict=True)
    return [f"{mean:.3f} ± {error:.3f}" if len(values) > 1 else f"{mean:.3f}" for mean, error in pairs]
