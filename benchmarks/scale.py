"""Several devices and processes, streaming, growth with the data, and resuming after kills."""

import argparse
import contextlib
import functools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.records import hardware, remembered, table

KILLS = 20
SIZES = 10_000, 100_000, 1_000_000


def _start(folder: Path, job: str, *arguments: Any) -> subprocess.Popen:
    command = [sys.executable, "-m", "benchmarks.scale_jobs", job, folder.resolve(), *map(str, arguments)]
    # A job that is killed again and again must get past its compilation.
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(folder.resolve() / "compiled"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    settings = os.environ | (cache if job.startswith("killed") else {})
    return subprocess.Popen(
        command,
        cwd=Path(__file__).parent.parent,
        env=settings,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def _finish(process: subprocess.Popen) -> Any:
    output = process.communicate()[0]
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return json.loads(output.splitlines()[-1])


def _job(folder: Path, job: str, *arguments: Any) -> Any:
    return _finish(_start(folder, job, *arguments))


def agreement(folder: Path) -> str:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    pair = [_start(folder, "losses", 1, process, port) for process in range(2)]
    others, one = [_finish(process) for process in pair][:1], _job(folder, "losses", 1)
    others.insert(0, _job(folder, "losses", 4))
    rows = [
        [name, *(f"{np.abs(np.subtract(other[name], curve)).max():.0e}" for other in others)]
        for name, curve in one.items()
    ]
    return "The largest difference from one device's loss, over the first 100 steps:\n\n" + table(
        ["", "four devices", "two processes"], rows
    )


def sharing(folder: Path) -> str:
    rows = [
        [name, *(f"{each:.2f} s" for each in seconds)] for name, seconds in _job(folder, "sharing").items()
    ]
    return "Warm calls:\n\n" + table(["", "one device", "all devices"], rows)


def growth(folder: Path) -> str:
    runs = {size: _job(folder, "growth", size) for size in SIZES}
    rows = [
        [f"{n:,}", f"{r['epoch']:.2f} s", f"{1e6 * r['epoch'] / n:.1f} µs", f"{r['peak_gb']:.2f} GB"]
        for n, r in runs.items()
    ]
    return "A warm fit of eight epochs on SLCP:\n\n" + table(
        ["simulations", "an epoch", "a row", "peak memory"], rows
    )


def streaming(folder: Path) -> str:
    runs = {way: _job(folder, "streaming", way) for way in ("in memory", "streamed")}
    (folder / "wide.npy").unlink()
    rows = [
        [
            way,
            f"{r['fit']:.0f} s",
            f"{r['training']:.0f} s",
            f"{r['log_density']:.3f}",
            f"{r['peak_gb']:.2f} GB",
        ]
        for way, r in runs.items()
    ]
    header = [
        "",
        "whole fit",
        "training alone",
        "log-density of new pairs",
        "peak memory, with the file's pages",
    ]
    return "The default fit to 200,000 rows of 1,000 floats in a memory map:\n\n" + table(header, rows)


def kills(folder: Path) -> str:
    rows, rng = [], np.random.default_rng(0)
    for job, label in {"killed_fit": "a latent fit", "killed_simulation": "simulate_external"}.items():
        shutil.rmtree(folder / job, ignore_errors=True)
        started = time.perf_counter()
        expected, killed = _job(folder, job, ""), 0
        longest = 2 * (time.perf_counter() - started) / KILLS
        for _ in range(KILLS):
            with _start(folder, job, job) as process, contextlib.suppress(ProcessLookupError):
                process.stdout.readline()
                time.sleep(rng.uniform(0, longest))
                os.killpg(process.pid, signal.SIGKILL)
            killed += process.returncode == -signal.SIGKILL
        saved = ", ".join(sorted(each.name for each in (folder / job).iterdir() if "-wal" not in each.name))
        same = np.array_equal(_job(folder, job, job), expected, equal_nan=True)
        rows.append([label, killed, f"`{saved}`", "identical" if same else "DIFFERENT"])
    return "After SIGKILL at random moments:\n\n" + table(
        ["", "kills", "on disk after the last", "result, against an unbroken run"], rows
    )


def utilisation(folder: Path) -> str:
    rates = _job(folder, "utilisation")
    return (
        f"A U-Net trains at {rates['unet'] / 1e9:,.0f} GFLOP/s, "
        f"which is {rates['unet'] / rates['product']:.0%} of the "
        f"{rates['product'] / 1e9:,.0f} of a large product in bfloat16."
    )


PARTS = {part.__name__: part for part in (agreement, kills, sharing, growth, streaming, utilisation)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))


def _labelled(name: str, folder: Path) -> str:
    return f"## {name.capitalize()}\n\nHardware: {hardware()}. {PARTS[name](folder)}"


def run(options: argparse.Namespace, folder: Path) -> str:
    return "\n\n".join(
        remembered(folder / f"{name}.json", functools.partial(_labelled, name, folder))
        for name in options.parts
    )
