"""Writes format-1-models.jaxsbi with release 0.4.0 (commit ba4f4b3). Never regenerate it with a later one.

Together with format-1.jaxsbi, it holds every class that format 1 can name, and every network.
"""

import sys

import jax
import numpy as np
import numpyro.distributions as dist

import jaxsbi
from jaxsbi import Ensemble, FlowMatching, Gaussian, Latent, Simulations, latent

jax.config.update("jax_disable_most_optimizations", True)
key, rng = jax.random.key(0), np.random.default_rng(0)
OPTIONS = {"steps": 2, "progress": False}
MIXTURE = jaxsbi.AutoregressiveMixture(width=4, depth=1, head_width=4, head_depth=1, components=2)


def perturb_weights(fitted):
    """Output layers start at zero, and would hide every layer before them from the recorded results."""

    def perturb(path, leaf):
        is_weight = "['params']" in jax.tree_util.keystr(path)
        return leaf + 0.1 * rng.normal(size=leaf.shape).astype(leaf.dtype) if is_weight else leaf

    return jax.tree.map_with_path(perturb, fitted)


def record_posterior(posterior, x, has_density=True):
    posterior = perturb_weights(posterior)
    samples = posterior.sample(key, x, 4)
    log_probs = posterior.log_prob(samples, x) if has_density else None
    return {"model": posterior} | jax.device_get({"x": x, "samples": samples, "log_probs": log_probs})


def fit_and_record(theta, x, has_density=True, **options):
    posterior, _ = jaxsbi.fit(key, Simulations(theta, x), **options, **OPTIONS)
    return record_posterior(posterior, jax.tree.map(lambda leaf: leaf[0], x), has_density)


def record_code(theta, recipe):
    code = perturb_weights(latent.fit_code(key, theta, recipe, **OPTIONS))
    codes = code.encode(theta[:2], key)
    return {"model": code} | jax.device_get(
        {"theta": theta[:2], "codes": codes, "decoded": code.decode(codes)}
    )


vectors, images = rng.normal(size=(100, 2)), rng.normal(size=(100, 8, 8))
structured = {
    "flat": rng.normal(size=(100, 3)),
    "series": rng.normal(size=(100, 20, 1)),
    "image": rng.normal(size=(100, 8, 8)),
    "offset": 1e9 + vectors,
}
summary = {
    "flat": jaxsbi.MLPSummary(outputs=2, width=2),
    "series": jaxsbi.SeriesSummary(outputs=2, width=2),
    "image": jaxsbi.ConvSummary(outputs=2, width=2),
}
flows = [jaxsbi.MAF(layers=2, width=4), jaxsbi.SplineFlow(layers=2, width=4, bins=2)]
denoiser = jaxsbi.Diffusion(width=4, depth=1, steps=2)
posteriors = {
    "flows": fit_and_record(vectors + 1e9, vectors + rng.normal(size=(100, 2)), estimator=Ensemble(flows)),
    "summaries": fit_and_record(vectors, structured, estimator=Gaussian(width=4), summary=summary),
    "diffusion": fit_and_record(vectors, vectors + rng.normal(size=(100, 2)), estimator=denoiser),
    "unet": fit_and_record(
        images, images + rng.normal(size=images.shape), False, estimator=FlowMatching(width=2, steps=2)
    ),
    "image_gaussian": fit_and_record(images, vectors, estimator=Gaussian(width=2)),
    "low_pass": fit_and_record(
        images, vectors, False, estimator=Latent(Gaussian(width=2), code=latent.LowPass(4, 4), residual=False)
    ),
    "long_vector": fit_and_record(rng.normal(size=(40, 260)), vectors[:40], estimator=Gaussian(width=2)),
}
prior, observed = dist.Uniform(np.zeros(2, np.float32), 1.0), np.array([0.3, 0.6])
posterior, rounds = jaxsbi.fit_rounds(
    key,
    prior,
    lambda key, theta: theta + 0.05 * jax.random.normal(key, (2,)),
    observed,
    400,
    rounds=2,
    estimator=MIXTURE,
    **OPTIONS,
)
posteriors["rounds"] = record_posterior(posterior, observed)
task = jaxsbi.tasks.cosmology()
data = jaxsbi.simulate(
    key, task.proposal, lambda key, theta: theta + 0.01 * jax.random.normal(key, (4,)), 200
)
posterior, _ = jaxsbi.fit(key, data, prior=task.prior, estimator=MIXTURE, **OPTIONS)
posteriors["reference_prior"] = record_posterior(posterior, np.array([0.32, 0.67, 0.96, 2.1]))

theta = 1e6 + vectors[:, 0]
likelihood, _ = jaxsbi.fit_likelihood(key, Simulations(theta, 1e4 + vectors), estimator=MIXTURE, **OPTIONS)
likelihoods = {"offsets": record_posterior(likelihood, theta[0])}
codes = {
    "dense": record_code(rng.normal(size=(100, 6)), latent.InfoVAE(2, width=4)),
    "convolutional": record_code(images, latent.InfoVAE((2, 2, 2), width=2)),
}
jaxsbi.save(sys.argv[1], {"conditionals": posteriors | likelihoods, "codes": codes, "rounds": rounds})
