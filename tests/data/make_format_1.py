"""How format-1.jaxsbi was made. Never make it again: it stands for the files that users hold."""

from pathlib import Path

import jax
import numpy as np
import numpyro.distributions as dist

import jaxsbi
from jaxsbi import Ensemble, Latent, fit

key, rng = jax.random.key(0), np.random.default_rng(0)
quick = {"steps": 60, "progress": False}
mixture = jaxsbi.AutoregressiveMixture(width=4, depth=1, head_width=4, head_depth=1, components=2)


def simulator(key, theta):
    mean = theta["level"] + theta["shares"][0]
    return {
        "plain": mean + 0.1 * jax.random.normal(key, (16,)),
        "trials": mean + jax.random.normal(key, (5,)),
    }


prior = {"level": dist.Uniform(0.0, 1.0), "shares": dist.Dirichlet(np.ones(3, np.float32))}
proposal = jaxsbi.defensive(prior | {"level": jaxsbi.TailedUniform(0, 1)}, prior)
named = jaxsbi.simulate(key, proposal, simulator, 300)
kinds = [mixture, jaxsbi.MADE(width=4, depth=1, components=2), jaxsbi.CouplingFlow(layers=2, width=4, bins=2)]
summary = {"trials": jaxsbi.SetSummary(outputs=2, width=2)}
theta = rng.normal(size=300)
counts = np.stack([rng.poisson(np.exp(theta)), np.where(theta > 1.5, np.nan, np.exp(rng.normal(theta)))], 1)
fields = jaxsbi.tasks.random_field(8).pairs(key, 300)
latent = Latent(
    jaxsbi.FlowMatching(width=4, depth=1, steps=2),
    code=jaxsbi.latent.PCA(2),
    residual=jaxsbi.Gaussian(width=2),
)
fitted = {
    "ensemble": fit(key, named, prior=prior, estimator=Ensemble(kinds), summary=summary, **quick)[0],
    "likelihood": jaxsbi.fit_likelihood(
        key, jaxsbi.Simulations(theta, counts), estimator=Ensemble(mixture, 2), **quick
    )[0],
    "latent": fit(key, fields, estimator=latent, **quick)[0],
}
given = {"ensemble": jax.tree.map(lambda leaf: leaf[0], named.x), "likelihood": 0.3, "latent": fields.x[0]}
draws = {name: model.sample(key, given[name], 4) for name, model in fitted.items()}
densities = {name: fitted[name].log_prob(draws[name], given[name]) for name in ("ensemble", "likelihood")}
few = jaxsbi.Simulations(*jax.tree.map(lambda leaf: leaf[:3], (named.theta, named.x)), proposal)
jaxsbi.save(
    Path(__file__).with_name("format-1.jaxsbi"),
    {"fitted": fitted, "simulations": few}
    | jax.device_get({"given": given, "draws": draws, "densities": densities}),
)
