"""``python -m benchmarks.contenders CONTENDER JOB OUTPUT SEED``: time one library on one set of pairs."""

import importlib
import json
import resource
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

DRAWS = 10_000
BATCH, DRAWS_EACH = 1000, 100


def timed(function: Any, *arguments: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    result = function(*arguments)
    return result, time.perf_counter() - start


def peak_gb() -> float:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9
    # On Linux, getrusage starts from the peak of the parent process.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e9


def main(contender: str, job_path: str, output: str, seed: str) -> None:
    name, *estimator = contender.split("-")
    adapter = importlib.import_module(f"benchmarks.contenders.run_{name}")
    job = dict(np.load(job_path))
    sample, cold_fit = timed(adapter.fit, job, int(seed), *estimator)
    draws, seconds = zip(*(timed(sample, x, DRAWS) for x in job["observations"]), strict=True)
    batched = name in ("jaxsbi", "sbi")
    batch_seconds = [timed(sample, job["x"][:BATCH], DRAWS_EACH)[1] for _ in range(2 * batched)]
    peak = peak_gb()
    record = {
        "library": adapter.describe(),
        "cold_fit": cold_fit,
        "cold_sample": seconds[0],
        "warm_sample": float(np.median(seconds[1:])),
        "warm_batch": batch_seconds[-1] if batched else None,
        "peak_gb": peak,
    }
    np.savez(output, draws=np.stack(draws)[..., : job["theta"].shape[1]], record=json.dumps(record))


if __name__ == "__main__":
    main(*sys.argv[1:])
