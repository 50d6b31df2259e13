"""``python -m benchmarks.scale_jobs JOB FOLDER [ARGUMENT...]``: one process of the scale experiment."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax

import jaxsbi
from benchmarks.contenders.__main__ import peak_gb, timed
from jaxsbi import training
from jaxsbi.estimators import Grid, Scene

ESTIMATORS = (
    "AutoregressiveMixture",
    "MADE",
    "MAF",
    "SplineFlow",
    "CouplingFlow",
    "Gaussian",
    "FlowMatching",
    "Diffusion",
)
WIDE = 200_000, 1000


def _slcp(n: int) -> jaxsbi.Simulations:
    task = jaxsbi.tasks.slcp()
    return jaxsbi.simulate(jax.random.key(0), task.prior, task.simulator, n, devices=1)


def _fit(data: jaxsbi.Simulations, **options: Any) -> Any:
    options = options if "estimator" in options else options | {"effort": "low"}  # one loop, at any size
    return jax.block_until_ready(jaxsbi.fit(jax.random.key(1), data, progress=False, **options))


def _best(repeats: int, job: Any, *arguments: Any) -> float:
    return min(timed(lambda: jax.block_until_ready(job(*arguments)))[1] for _ in range(repeats))


def _warm(*arguments: Any, **options: Any) -> float:
    return [timed(lambda: _fit(*arguments, **options))[1] for _ in range(2)][1]


def losses(folder: Path, devices: str, process: str = "", port: str = "") -> Any:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", int(devices))
    if port:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address, 2, int(process), coordinator_bind_address=address, cluster_detection_method="deactivate"
        )
    data = _slcp(2000)
    settings = {
        "steps": 100,
        "check_every": 1,
        "patience": 100,
        "batch_size": 250,
        "optimizer": optax.adam(1e-3),
    }
    return {
        name: _fit(data, estimator=getattr(jaxsbi, name)(), devices=jax.devices(), **settings)[
            1
        ].training_loss[0]
        for name in ESTIMATORS
    }


def sharing(folder: Path) -> Any:
    """Warm seconds on one device and on all. A CPU is split into two."""
    jax.config.update("jax_num_cpu_devices", 2)
    data = _slcp(20_000)
    fields = jaxsbi.tasks.random_field(32).pairs(jax.random.key(0), 1000)
    task = jaxsbi.tasks.sir()
    posterior, key = _fit(data, steps=500, devices=1)[0], jax.random.key(0)
    jobs = {
        "fit, batches of 256": lambda devices: _fit(data, steps=500, devices=devices),
        "fit, batches of 2,048": lambda devices: _fit(
            data, steps=200, check_every=50, batch_size=2048, devices=devices
        ),
        "fit, a U-Net on 32×32": lambda devices: _fit(
            fields, estimator=jaxsbi.Gaussian(), steps=100, check_every=50, devices=devices
        ),
        "simulate, 100,000 of SIR": lambda devices: jaxsbi.simulate(
            key, task.prior, task.simulator, 100_000, devices=devices
        ),
        "sample, 500 × 1,000 draws": lambda devices: posterior.sample(
            key, data.x[:500], 1000, devices=devices
        ),
    }
    return {
        name: [_best(3, job, devices) for devices in (1, jax.local_devices())] for name, job in jobs.items()
    }


def growth(folder: Path, simulations: str) -> Any:
    data = _slcp(int(simulations))
    steps = round(8 * 0.9 * len(data) / 256)
    return {"epoch": _warm(data, steps=steps, check_every=steps // 4) / 8, "peak_gb": peak_gb()}


def streaming(folder: Path, stream: str) -> Any:
    path, rng = folder / "wide.npy", np.random.default_rng(0)
    theta, slopes = rng.normal(size=(WIDE[0], 4)).astype(np.float32), rng.normal(size=(4, WIDE[1]))
    if not path.exists():
        x = np.lib.format.open_memmap(partial := folder / "partial.npy", "w+", np.float32, WIDE)
        for rows in np.split(np.arange(WIDE[0]), 50):
            x[rows] = np.tanh(theta[rows] @ slopes) + 3 * rng.normal(size=(len(rows), WIDE[1]))
        x.flush()
        partial.replace(path)
    data = jaxsbi.Simulations(theta, np.load(path, mmap_mode="r"), dist.Normal(np.zeros(4)))
    options = {"stream": stream == "streamed", "patience": 40}
    preparing = _warm(data, steps=40, **options)
    (posterior, _), seconds = timed(lambda: _fit(data, **options))
    test = rng.normal(size=(2000, 4))
    x = np.tanh(test @ slopes) + 3 * rng.normal(size=(2000, WIDE[1]))
    score = jax.jit(posterior.log_prob)(test, x).mean()
    return {"fit": seconds, "training": seconds - preparing, "log_density": score, "peak_gb": peak_gb()}


def killed_fit(folder: Path, name: str) -> Any:
    data = _slcp(2000)
    estimator = jaxsbi.Latent(jaxsbi.FlowMatching(), code=jaxsbi.latent.InfoVAE(2))
    options = {"checkpoint": folder / name, "checkpoint_every": 0} if name else {}
    print("started", flush=True)
    posterior, _ = _fit(data, estimator=estimator, steps=4000, check_every=100, patience=200, **options)
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(posterior.conditional.model)]).astype(
        float
    )


def killed_simulation(folder: Path, name: str) -> Any:
    def slow(rng: np.random.Generator, theta: np.ndarray) -> np.ndarray:
        time.sleep(0.02)
        return theta + rng.normal(size=2)

    print("started", flush=True)
    store = folder / name if name else None
    return jaxsbi.simulate_external(
        jax.random.key(0), dist.Normal(np.zeros(2)), slow, 3000, workers=2, store=store, progress=False
    ).x


def utilisation(folder: Path) -> Any:
    """A U-Net's training rate in operations a second, and that of a large product in bfloat16."""
    on_cpu, key = jax.default_backend() == "cpu", jax.random.key(0)
    side, batch, width, size = (32, 32, 32, 2048) if on_cpu else (64, 256, 128, 8192)
    fields = jax.random.normal(key, (batch, side, side, 1))
    flat, estimator, optimizer = fields.reshape(batch, -1), jaxsbi.FlowMatching(width=width), optax.adam(1e-3)
    rows = training.Rows(flat, Scene(flat[:, :8], guess=flat), Grid.of(fields), 0, batch)
    programs = {
        "unet": (
            lambda state, rows: training.step(key, state, estimator, optimizer, rows, jnp.arange(batch)),
            (jax.jit(lambda: training.start(key, estimator, optimizer, rows))(), rows),
        ),
        "product": (jnp.matmul, (jax.random.normal(key, (size, size), jnp.bfloat16),) * 2),
    }
    rates = {}
    for name, (function, arguments) in programs.items():
        lowered = jax.jit(function).lower(*arguments)
        rates[name] = lowered.cost_analysis()["flops"] / _best(10, lowered.compile(), *arguments)
    return rates


if __name__ == "__main__":
    job, folder, *arguments = sys.argv[1:]
    print(
        json.dumps(globals()[job](Path(folder), *arguments), default=lambda array: np.asarray(array).tolist())
    )
