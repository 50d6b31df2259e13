"""``python -m benchmarks.contenders.sbi_diagnostics timing|arrays FILE...``: sbi's side of it."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from sbi.diagnostics import run_sbc, run_tarp
from sbi.diagnostics.lc2st import LC2ST
from sbi.diagnostics.sbc import _run_sbc
from sbi.diagnostics.tarp import _run_tarp

from benchmarks.contenders.__main__ import peak_gb, timed
from benchmarks.contenders.run_sbi import train


def timing(job: str, held_out: str, output: str) -> None:
    posterior, pairs = train(dict(np.load(job)), 0), np.load(held_out)
    arguments = torch.tensor(pairs["theta"]), torch.tensor(pairs["x"]), posterior
    seconds = sum(
        timed(lambda run=run: run(*arguments, show_progress_bar=False))[1] for run in (run_sbc, run_tarp)
    )
    Path(output).write_text(json.dumps({"cold": seconds, "peak_gb": peak_gb()}))


def arrays(path: str, output: str) -> None:
    given = {name: torch.tensor(value) for name, value in np.load(path).items()}
    draws, truth, x = given["draws"].swapaxes(0, 1), given["truth"], given["x"]
    coverage, levels = _run_tarp(draws, truth, given["references"], z_score_theta=True)
    local = LC2ST(truth, x, draws[0], num_trials_null=40)
    local.train_on_observed_data()
    local.train_under_null_hypothesis()
    ranks = _run_sbc(truth, x, draws, show_progress_bar=False)
    np.savez(
        output,
        ranks=ranks,
        coverage=coverage,
        levels=levels,
        local=local.p_value(given["here"], given["observed"]),
    )


if __name__ == "__main__":
    {"timing": timing, "arrays": arrays}[sys.argv[1]](*sys.argv[2:])
