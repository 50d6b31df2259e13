"""sbijax's neural posterior estimation with its masked autoregressive flow, at its defaults."""

from importlib.metadata import version
from typing import Any

import jax
import numpy as np
import sbijax
from sbijax.nn import make_maf


def describe() -> str:
    return f"sbijax {version('sbijax')}, jax {jax.__version__}, {jax.default_backend()}"


def fit(job: dict[str, Any], seed: int) -> Any:
    fit_key, sample_key = jax.random.split(jax.random.key(seed))
    objective = sbijax.npe(make_maf(job["theta"].shape[1]))
    params, _ = sbijax.train(fit_key, objective, {"theta": job["theta"], "y": job["x"]})
    return lambda x, n: np.asarray(
        sbijax.sample(sample_key, objective, params, x, n_samples=n)[0]["theta"][0]
    )
