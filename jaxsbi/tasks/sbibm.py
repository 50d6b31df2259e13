"""Tasks of Lueckmann et al. 2021, "Benchmarking Simulation-Based Inference"."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.experimental.ode import odeint
from jax.scipy.special import ndtr

from jaxsbi.arrays import as_float
from jaxsbi.tasks.gaussian import truncated_normal
from jaxsbi.tasks.references import nuts_reference
from jaxsbi.tasks.task import Task, numbered


def _box(limit: float, dim: int) -> dist.Uniform:
    high = np.full(dim, limit, np.float32)
    return dist.Uniform(-high, high)


def _crescent(key: jax.Array, shape: tuple[int, ...] = ()) -> jax.Array:
    angle_key, radius_key = jax.random.split(key)
    angle = jax.random.uniform(angle_key, shape, minval=-math.pi / 2, maxval=math.pi / 2)
    radius = 0.1 + 0.01 * jax.random.normal(radius_key, shape)
    return jnp.stack([radius * jnp.cos(angle) + 0.25, radius * jnp.sin(angle)], -1)


def two_moons() -> Task:
    """Two parameters, whose posterior is a pair of thin crescents."""

    def simulator(key: jax.Array, theta: jax.Array) -> jax.Array:
        return _crescent(key) + jnp.stack([-jnp.abs(theta[0] + theta[1]), theta[1] - theta[0]]) / math.sqrt(2)

    def reference(key: jax.Array, x: Any, n: int) -> jax.Array:
        # Given the noise, the simulator can be inverted up to the sign of θ₁ + θ₂.
        noise_key, sign_key = jax.random.split(key)
        tries = 64 * n + 4096
        offset = as_float(x) - _crescent(noise_key, (tries,))
        along, across = offset[:, 0] * jax.random.rademacher(sign_key, (tries,)), offset[:, 1]
        theta = jnp.stack([along - across, along + across], -1) / math.sqrt(2)
        possible = (offset[:, 0] <= 0) & (jnp.abs(theta) <= 1).all(1)
        kept = jnp.nonzero(possible, size=n, fill_value=tries)[0]
        return theta.at[kept].get(mode="fill", fill_value=np.nan)

    return Task(_box(1, 2), simulator, numbered(2), reference)


def gaussian_mixture() -> Task:
    """Two parameters, seen through noise that is ten times narrower in half of the runs."""
    widths = np.array([1.0, 0.1], np.float32)

    def simulator(key: jax.Array, theta: jax.Array) -> jax.Array:
        width_key, noise_key = jax.random.split(key)
        return theta + jax.random.choice(width_key, widths) * jax.random.normal(noise_key, (2,))

    def reference(key: jax.Array, x: Any, n: int) -> jax.Array:
        width_key, noise_key = jax.random.split(key)
        x = as_float(x)
        inside = ndtr((10 - jnp.abs(x)) / widths[:, None]) - ndtr((-10 - jnp.abs(x)) / widths[:, None])
        width = jax.random.choice(width_key, widths, (n, 1), p=inside.prod(1))
        return truncated_normal(noise_key, jnp.broadcast_to(x, (n, 2)), width, 10.0)

    return Task(_box(10, 2), simulator, numbered(2), reference)


def _slcp_noise(theta: jax.Array) -> dist.MultivariateNormal:
    """Written as a Cholesky factor, without the cancellation that float32 can't afford."""
    first, second, correlation, jitter = theta[2] ** 2, theta[3] ** 2, jnp.tanh(theta[4]), 1e-6
    variance = first**2 + jitter
    unexplained = second**2 * (first**2 / jnp.cosh(theta[4]) ** 2 + jitter) / variance + jitter
    shared = correlation * first * second / jnp.sqrt(variance)
    factor = jnp.array([[jnp.sqrt(variance), 0.0], [shared, jnp.sqrt(unexplained)]])
    return dist.MultivariateNormal(theta[:2], scale_tril=factor, validate_args=False)


def slcp() -> Task:
    """Five parameters with a simple likelihood and a complex posterior of four modes."""

    def log_likelihood(theta: jax.Array, x: jax.Array) -> jax.Array:
        return jnp.sum(_slcp_noise(theta).log_prob(x.reshape(4, 2)))

    # The modes differ only in the signs of θ₃ and θ₄, so NUTS explores one of them.
    mirrored = np.array([False, False, True, True, False])
    one_mode = nuts_reference(dist.Uniform(np.where(mirrored, 0.0, -3.0), 3.0), log_likelihood)

    def reference(key: jax.Array, x: Any, n: int) -> jax.Array:
        draw_key, sign_key = jax.random.split(key)
        return one_mode(draw_key, x, n) * jnp.where(mirrored, jax.random.rademacher(sign_key, (n, 5)), 1)

    def simulator(key: jax.Array, theta: jax.Array) -> jax.Array:
        return jnp.ravel(_slcp_noise(theta).sample(key, (4,)))

    return Task(_box(3, 5), simulator, numbered(5), reference, log_likelihood)


def _solve(rates: Any, start: list[float], spacing: float, theta: jax.Array) -> jax.Array:
    """Two populations at ten times. In logarithms they stay positive, and small ones stay accurate."""
    times = spacing * jnp.arange(10.0)
    return odeint(rates, jnp.log(as_float(start)), times, theta, rtol=1e-6, atol=1e-6, mxstep=2000)


def _observed_through(noise: Any, prior: Any, names: tuple[str, ...]) -> Task:
    def log_likelihood(theta: jax.Array, x: jax.Array) -> jax.Array:
        return noise(theta).log_prob(x).sum()

    # These posteriors are narrow, with lesser modes around them, so the chains need a good start.
    reference = nuts_reference(prior, log_likelihood, candidates=2**16)
    return Task(
        prior, lambda key, theta: as_float(noise(theta).sample(key)), names, reference, log_likelihood
    )


def sir() -> Task:
    """The contact and recovery rates of an epidemic, from ten counts of infections."""

    def rates(logs: jax.Array, _: jax.Array, theta: jax.Array) -> jax.Array:
        susceptible, infected = jnp.exp(logs)
        return jnp.stack([-theta[0] * infected, theta[0] * susceptible - theta[1]])

    def counts(theta: jax.Array) -> dist.Distribution:
        infected = jnp.exp(_solve(rates, [1 - 1e-6, 1e-6], 17.0, theta)[:, 1])
        return dist.Binomial(1000, jnp.clip(infected, 1e-30, 1.0), validate_args=False)

    prior = dist.LogNormal(np.log(np.array([0.4, 0.125], np.float32)), np.array([0.5, 0.2], np.float32))
    return _observed_through(counts, prior, ("beta", "gamma"))


def lotka_volterra() -> Task:
    """Four rates of a predator and its prey, from ten noisy counts of each."""

    def rates(logs: jax.Array, _: jax.Array, theta: jax.Array) -> jax.Array:
        prey, predators = jnp.exp(jnp.minimum(logs, 30.0))  # a rejected trial step must not overflow
        return jnp.stack([theta[0] - theta[1] * predators, theta[3] * prey - theta[2]])

    def counts(theta: jax.Array) -> dist.Distribution:
        logs = _solve(rates, [30.0, 1.0], 2.1, theta).T.ravel()
        return dist.LogNormal(jnp.clip(logs, math.log(1e-10), math.log(1e4)), 0.1, validate_args=False)

    prior = dist.LogNormal(np.array([-0.125, -3, -0.125, -3], np.float32), 0.5)
    return _observed_through(counts, prior, ("alpha", "beta", "gamma", "delta"))


def bernoulli_glm() -> Task:
    """A neuron's bias and nine filter weights, from the sufficient statistics of 100 bins of spikes."""
    stimulus = np.random.RandomState(42).randn(100)
    delayed = [np.pad(stimulus, (delay, 0))[:100] for delay in range(9)]
    design = np.column_stack([np.ones(100), *delayed]).astype(np.float32)
    difference = np.eye(9) - np.eye(9, k=-1)
    smoothness = difference @ difference + np.diag(np.sqrt(np.arange(9) / 9))
    precision = np.pad(smoothness.T @ smoothness, (1, 0))
    precision[0, 0] = 0.5
    factor = np.linalg.cholesky(np.linalg.inv(precision)).astype(np.float32)

    def drive(theta: jax.Array) -> jax.Array:
        return jnp.sum(design * theta, 1)

    def simulator(key: jax.Array, theta: jax.Array) -> jax.Array:
        return jnp.sum(jax.random.bernoulli(key, jax.nn.sigmoid(drive(theta)))[:, None] * design, 0)

    def log_likelihood(theta: jax.Array, x: jax.Array) -> jax.Array:
        return jnp.sum(x * theta) - jax.nn.softplus(drive(theta)).sum()

    prior = dist.MultivariateNormal(np.zeros(10, np.float32), scale_tril=factor)
    names = ("bias", *(f"filter{delay}" for delay in range(9)))
    return Task(prior, simulator, names, nuts_reference(prior, log_likelihood), log_likelihood)
