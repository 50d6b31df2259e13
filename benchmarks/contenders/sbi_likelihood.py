"""``python -m benchmarks.contenders.sbi_likelihood JOB OUTPUT``: sbi's likelihood and its default sampler."""

import sys

import numpy as np
import torch
from sbi.inference import NLE
from sbi.utils import BoxUniform

from benchmarks.contenders.__main__ import timed

DRAWS = 4000


def main(job_path: str, output: str) -> None:
    torch.manual_seed(0)
    job = {name: torch.tensor(value) for name, value in np.load(job_path).items() if name != "task"}
    trainer = NLE(BoxUniform(job["low"], job["high"]), show_progress_bars=False)
    trainer.append_simulations(job["theta"], job["x"]).train()
    posterior = trainer.build_posterior()
    _, seconds = timed(lambda: posterior.sample((DRAWS,), job["observations"][0], show_progress_bars=False))
    chains = posterior.posterior_sampler.get_samples(group_by_chain=True)
    np.savez(output, chains=chains, seconds=seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
