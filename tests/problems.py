"""A nonlinear problem with several narrow modes, and its exact posterior on a grid."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special, stats

import jaxsbi

NOISE = 0.05
PRIOR = [stats.beta(3, 1.5, -1, 2), stats.uniform(-1, 2)]
PROPOSAL = jaxsbi.TailedUniform([-1, -1], [1, 1], fraction=0.05)
_AXIS = np.arange(-0.995, 1, 0.01)
GRID = np.stack(np.meshgrid(_AXIS, _AXIS), -1).reshape(-1, 2)


def compute_signal(theta, xp=np):
    return xp.stack([xp.sin(5 * theta[..., 0]) + theta[..., 1], theta[..., 1] ** 2], -1)


def simulate_signal(key, theta):
    return compute_signal(theta, jnp) + NOISE * jax.random.normal(key, (2,))


def compute_log_joint(theta, x):
    log_prior = sum(marginal.logpdf(column) for marginal, column in zip(PRIOR, theta.T, strict=True))
    return log_prior - ((x - compute_signal(theta)) ** 2).sum(-1) / (2 * NOISE**2)


def compute_divergence(posterior):
    """The mean KL divergence from the exact posterior, over observations from the prior predictive."""
    rng = np.random.default_rng(1)
    theta = np.column_stack([marginal.rvs(256, random_state=rng) for marginal in PRIOR])
    x = compute_signal(theta) + NOISE * rng.normal(size=theta.shape)
    log_evidence = special.logsumexp(compute_log_joint(GRID, x[:, None]), 1) + np.log(1e-4)
    return float(np.mean(compute_log_joint(theta, x) - log_evidence - posterior.log_prob(theta, x)))
