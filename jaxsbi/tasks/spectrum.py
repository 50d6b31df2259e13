"""The cosmology task of "Don't Cut Corners": four parameters from a noisy matter power spectrum."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri
from numpyro.distributions import Distribution, constraints
from scipy.special import ndtr

from jaxsbi.arrays import Shape, as_float
from jaxsbi.proposals import TailedUniform
from jaxsbi.proposals.hypercube import open_uniform
from jaxsbi.tasks import syren
from jaxsbi.tasks.references import nuts_reference
from jaxsbi.tasks.task import Task

LOW = np.array([0.27, 0.63, 0.94, 1.9])
HIGH = np.array([0.37, 0.71, 0.98, 2.3])
WAVENUMBERS = (np.arange(63) + 0.5) * 2 * math.pi / 1000
"""The centres of the bins, in h/Mpc, for a box of side 1000 Mpc/h."""
RELATIVE_NOISE = np.sqrt(2 / (4 * math.pi * (np.arange(63) + 0.5) ** 2))
"""Cosmic variance: √(2/N) for the N modes in each bin."""

_IS_LOG_NORMAL = np.array([True, True, False, False])
LOG_MEDIAN, LOG_SD = np.log((LOW + HIGH) / 2), np.log(HIGH / LOW) / 6
_BELOW, _ABOVE = ndtr((np.log([LOW, HIGH]) - LOG_MEDIAN) / LOG_SD)
_LOG_NORMALS = np.stack([LOG_MEDIAN, LOG_SD, _BELOW, _ABOVE - _BELOW])


class ReferencePrior(Distribution):
    """On the box: log-normal in Om and h, with six sd across it, and uniform in ns and As."""

    def __init__(self) -> None:
        super().__init__(LOW.shape)

    @property
    def support(self) -> Any:  # type: ignore[override]
        return constraints.interval(as_float(LOW), as_float(HIGH))

    def log_prob(self, value: Any, intermediates: Any = None) -> jax.Array:
        value, (median, sd, _, mass) = as_float(value), as_float(_LOG_NORMALS)
        logs = jnp.log(jnp.clip(value, LOW / 2))
        peaked = jax.scipy.stats.norm.logpdf(logs, median, sd) - logs - jnp.log(mass)
        return jnp.where(
            self.support(value), jnp.where(_IS_LOG_NORMAL, peaked, -np.log(HIGH - LOW)), -jnp.inf
        )

    def icdf(self, q: Any) -> jax.Array:
        q, (median, sd, below, mass), (low, high) = map(as_float, (q, _LOG_NORMALS, (LOW, HIGH)))
        peaked = jnp.exp(median + sd * ndtri(below + q * mass))
        return jnp.clip(jnp.where(_IS_LOG_NORMAL, peaked, low + q * (high - low)), low, high)

    def sample(self, key: Any, sample_shape: Shape = ()) -> jax.Array:
        return self.icdf(open_uniform(key, self.shape(sample_shape)))


def log_power(theta: Any) -> jax.Array:
    """ln P in each bin, for θ = (Om, h, ns, As) along the last axis."""
    Om, h, ns, As = (theta[..., i, None] for i in range(4))
    return syren.log_nonlinear_power(
        as_float(WAVENUMBERS), syren.Cosmology(As, Om, 0.02242 / h**2, h, ns, mnu=None)
    )


def log_likelihood(theta: Any, x: Any) -> jax.Array:
    """The noise is proportional to P, so its normalisation depends on θ."""
    logs = log_power(theta)  # near 8; taking that off keeps the sum's digits
    return -jnp.sum(((x * jnp.exp(-logs) - 1) / as_float(RELATIVE_NOISE)) ** 2 / 2 + (logs - 8.0), axis=-1)


def _simulator(key: jax.Array, theta: Any) -> jax.Array:
    noise = as_float(RELATIVE_NOISE) * jax.random.normal(key, WAVENUMBERS.shape)
    return jnp.exp(log_power(as_float(theta))) * (1 + noise)


def cosmology() -> Task:
    """θ = (Om, h, ns, As), and x is the non-linear spectrum in 63 bins. Its first bin can be negative."""
    prior = ReferencePrior()
    return Task(
        prior,
        _simulator,
        ("Om", "h", "ns", "As"),
        nuts_reference(prior, log_likelihood),
        log_likelihood,
        box=(LOW, HIGH),
        proposal=TailedUniform(LOW, HIGH, fraction=0.05),
    )
