"""Run by test_devices in new processes: ``on_devices.py DIRECTORY [PROCESS PORT]``. It saves its results."""

import sys
from pathlib import Path

import jax
import numpy as np
import numpyro.distributions as dist

import jaxsbi

directory, *cluster = sys.argv[1:]
jax.config.update("jax_num_cpu_devices", 1 if cluster else 4)
jax.config.update("jax_disable_most_optimizations", True)
if cluster:
    address = f"127.0.0.1:{cluster[1]}"
    jax.distributed.initialize(
        address, 2, int(cluster[0]), coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
KEY, PRIOR = jax.random.key(0), dist.Uniform(np.zeros(2), 1.0)
SETTINGS = {"steps": 100, "check_every": 10, "batch_size": 37, "progress": False}


def simulate_square(key, theta):
    return theta**2 + 0.1 * jax.random.normal(key, (2,))


def compute_results(devices):
    data = jaxsbi.simulate(KEY, PRIOR, simulate_square, 503, devices=devices)
    estimator = jaxsbi.Ensemble(jaxsbi.AutoregressiveMixture(width=8, depth=1, head_depth=1), 2)
    checkpoint = Path(directory) / "checkpoints" if cluster else None
    posterior, info = jaxsbi.fit(
        KEY, data, estimator=estimator, devices=devices, checkpoint=checkpoint, **SETTINGS
    )
    found = {
        "x": data.x,
        "losses": [info.training_loss, info.validation_loss],
        "samples": posterior.sample(KEY, data.x[:3], 5, devices=devices),
    }
    if not cluster:
        # The autoencoder's loss compares the examples of a batch, across devices.
        network = jaxsbi.latent.InfoVAE(1, width=8, mmd_weight=1.0)
        found["code"] = jaxsbi.latent.fit_code(KEY, data.x, network, devices=devices, steps=5).encode(
            data.x[:9]
        )
        found["many"] = np.quantile(
            posterior.sample(KEY, data.x[0], 9000, devices=devices), [0.1, 0.5, 0.9], 0
        )
    return {"found": found, "posterior": posterior}


if cluster:
    jaxsbi.save(Path(directory) / f"process{cluster[0]}", compute_results(jax.devices()))
else:
    samples, info = jaxsbi.nuts(KEY, lambda theta: -((theta - 3) ** 2).sum() / 2, np.zeros(2), num_chains=3)
    jaxsbi.save(
        Path(directory) / "devices", {"one": compute_results(1), "four": compute_results(4), "nuts": samples}
    )
