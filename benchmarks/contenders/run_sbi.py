"""sbi's neural posterior estimation with its spline flow, at its defaults."""

from typing import Any

import sbi
import torch
from sbi.inference import NPE
from sbi.neural_nets import NSFConfig
from sbi.utils import BoxUniform

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def describe() -> str:
    return f"sbi {sbi.__version__}, torch {torch.__version__}, {DEVICE}"


def train(job: dict[str, Any], seed: int) -> Any:
    torch.manual_seed(seed)
    low, high = torch.tensor(job["low"]), torch.tensor(job["high"])
    prior = BoxUniform(low, high, device=DEVICE) if torch.isfinite(high - low).all() else None
    trainer = NPE(prior, density_estimator=NSFConfig(), device=DEVICE, show_progress_bars=False)
    trainer.append_simulations(torch.tensor(job["theta"]), torch.tensor(job["x"])).train()
    return trainer.build_posterior()


def fit(job: dict[str, Any], seed: int) -> Any:
    posterior = train(job, seed)

    def sample(x: Any, n: int) -> Any:
        draw = posterior.sample if x.ndim == 1 else posterior.sample_batched
        return draw((n,), torch.tensor(x, device=DEVICE), show_progress_bars=False).cpu().numpy()

    return sample
