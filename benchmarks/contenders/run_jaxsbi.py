"""jaxsbi at its defaults."""

from typing import Any

import jax
import numpy as np

import jaxsbi
from benchmarks import problems


def describe() -> str:
    return f"jaxsbi {jaxsbi.__version__}, jax {jax.__version__}, {jax.default_backend()}"


def train(job: dict[str, Any], seed: int, variant: str = "") -> Any:
    """``variant`` is an estimator's name, or an effort."""
    data = jaxsbi.Simulations(job["whole_theta"], job["x"], problems.task(str(job["task"])).prior)
    options = (
        {"estimator": getattr(jaxsbi, variant)()} if hasattr(jaxsbi, variant) else {"effort": variant or None}
    )
    key = jax.random.split(jax.random.key(seed))[0]
    return jax.block_until_ready(jaxsbi.fit(key, data, progress=False, **options))[0]


def fit(job: dict[str, Any], seed: int, variant: str = "") -> Any:
    posterior, sample_key = train(job, seed, variant), jax.random.split(jax.random.key(seed))[1]
    return lambda x, n: np.asarray(posterior.sample(sample_key, x, n))
