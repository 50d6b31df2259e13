"""A posterior whose estimator is exact, to test everything around an estimator without training one."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from helpers import KEY

import jaxsbi
from jaxsbi.proposals import parts
from jaxsbi.training.model import Learner, Losses

_KNOT_COUNT = 257


class AnalyticModel(struct.PyTreeNode):
    """q(θ | x) ∝ ρ(θ)·N(x; θ, noise²), where every coordinate has the same scalar proposal ρ."""

    proposal: object
    noise: float
    ordinary: jax.Array

    is_reparameterised, has_density, steps = False, True, None

    def describe(self):
        return "AnalyticModel"

    def rows_per_chunk(self, for_density=False):
        return 4096

    def draws_made_for(self, n):
        return n

    def is_unfamiliar(self, leaves):
        return jnp.any(jnp.abs(leaves[0]) > 20)

    def _compute_log_joint(self, theta, x):
        log_proposal = jnp.vectorize(lambda value: parts.log_density(self.proposal, value))(theta)
        return log_proposal - ((x - theta) / self.noise) ** 2 / 2

    def read(self, leaves):
        """x, and each coordinate's knots, CDF and log-normalizer."""
        x, (low, high) = leaves[0].ravel(), parts.bounds(self.proposal)
        ends = (jnp.clip(x + offset * self.noise, low, high) for offset in (-7, 7))
        knots = jax.lax.stop_gradient(jnp.linspace(*ends, _KNOT_COUNT))
        log_masses = self._compute_log_joint((knots[1:] + knots[:-1]) / 2, x) + jnp.log(knots[1] - knots[0])
        cdf = jnp.pad(jnp.cumsum(jax.nn.softmax(log_masses, 0), 0), ((1, 0), (0, 0)))
        return x, knots, cdf, jax.nn.logsumexp(log_masses, 0).sum()

    def draw(self, key, reading, within, n):
        x, knots, cdf, _ = reading
        theta = jax.vmap(jnp.interp, 1, 1)(jax.random.uniform(key, (n, len(x))), cdf, knots)
        return theta, jnp.where(jnp.all((within[0] <= theta) & (theta <= within[1]), 1), 0.0, -jnp.inf)

    def log_prob(self, theta, reading):
        return self._compute_log_joint(theta, reading[0]).sum() - reading[-1]


def fit_analytic(data, proposal, noise=0.1, **options):
    """`fit`, with its training replaced. ``proposal`` is that of each coordinate that is not fixed."""

    def learn(self, key, ensemble, theta, *_, **__):
        zeros = np.zeros((1, 1))
        return AnalyticModel(proposal, noise, theta[0]), Losses(zeros, zeros, zeros[0], zeros[0] + 1, True)

    with mock.patch.object(Learner, "learn", learn):
        return jaxsbi.fit(KEY, data, effort="low", **options)


def make_posterior(proposal, shape=(), noise=0.1, **options):
    """An exact posterior of a θ with this shape, given x = θ + noise·N(0, 1)."""
    theta = np.asarray(jaxsbi.latin_hypercube(KEY, proposal.expand(shape), 2000))
    return fit_analytic(jaxsbi.Simulations(theta, theta, proposal), proposal, noise, **options)[0]
