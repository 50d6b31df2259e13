"""BayesFlow on JAX, by default a spline coupling flow: 100 epochs, batches of 128, all standardised."""

from typing import Any

import bayesflow
import jax
import keras


def describe() -> str:
    return f"BayesFlow {bayesflow.__version__}, jax {jax.__version__}, {jax.default_backend()}"


def fit(job: dict[str, Any], seed: int, estimator: str = "CouplingFlow") -> Any:
    keras.utils.set_random_seed(seed)
    settings = {"transform": "spline"} if estimator == "CouplingFlow" else {}
    workflow = bayesflow.BasicWorkflow(
        inference_network=getattr(bayesflow.networks, estimator)(**settings),
        inference_variables=["theta"],
        inference_conditions=["x"],
        standardize="all",
    )
    workflow.fit_offline({"theta": job["theta"], "x": job["x"]}, epochs=100, batch_size=128, verbose=0)
    return lambda x, n: workflow.sample(num_samples=n, conditions={"x": x[None]})["theta"][0]
