"""Each peer runs in an environment of its own, built on first use."""

import os
import subprocess
import sys
from pathlib import Path

import jax

from benchmarks.records import CACHE

# The Python version and the packages of each peer.
PEERS = {
    "sbi": ("3.11", ["sbi==0.28.1"]),
    "bayesflow": ("3.12", ["bayesflow==2.1.0", "{jax}"]),
    "sbijax": ("3.12", ["sbijax==0.4.2", "{jax}"]),
}
_JAX_FOR = {"cpu": "jax", "gpu": "jax[cuda13]", "tpu": "jax[tpu]"}


def _python_of(name: str) -> Path:
    if name not in PEERS:
        return Path(sys.executable)
    folder = CACHE / "peers" / name
    python, ready = folder / "bin" / "python", folder / "ready"
    if not ready.exists():
        version, packages = PEERS[name]
        packages = [package.format(jax=_JAX_FOR[jax.default_backend()]) for package in packages]
        uv = [sys.executable, "-m", "uv"]
        subprocess.run([*uv, "venv", "--allow-existing", "--python", version, folder], check=True)
        subprocess.run([*uv, "pip", "install", "--python", python, *packages], check=True)
        ready.touch()
    return python


def run_module(library: str, module: str, *arguments: object, folder: Path) -> None:
    """Run a module in a library's environment, in a fresh process with no compilation cache to start from."""
    settings = {
        "KERAS_BACKEND": "jax",
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "PYTHONPATH": str(Path(__file__).parent.parent),
    }
    command = [_python_of(library), "-m", module, *map(str, arguments)]
    subprocess.run(command, check=True, cwd=folder, env=os.environ | settings)


def run_contender(name: str, job: Path, output: Path, seed: int) -> None:
    """Fit and sample."""
    arguments = name, job.resolve(), output.resolve(), seed
    run_module(name.split("-")[0], "benchmarks.contenders", *arguments, folder=output.parent)
