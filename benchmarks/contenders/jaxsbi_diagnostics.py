"""``python -m benchmarks.contenders.jaxsbi_diagnostics timing JOB HELD_OUT OUTPUT``: our side of it."""

import json
import sys
from pathlib import Path

import jax
import numpy as np

from benchmarks.contenders.__main__ import peak_gb, timed
from benchmarks.contenders.run_jaxsbi import train
from jaxsbi import diagnostics


def timing(job: str, held_out: str, output: str) -> None:
    posterior = train(dict(np.load(job)), 0)
    pairs = dict(np.load(held_out))
    keys = jax.random.split(jax.random.key(0))

    def check() -> None:
        draws = posterior.sample(keys[0], pairs["x"], 1000)
        jax.block_until_ready(
            [test(keys[1], draws, pairs["theta"]) for test in (diagnostics.sbc, diagnostics.tarp)]
        )

    Path(output).write_text(
        json.dumps({"cold": timed(check)[1], "warm": timed(check)[1], "peak_gb": peak_gb()})
    )


if __name__ == "__main__":
    timing(*sys.argv[2:])
