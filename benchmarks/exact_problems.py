"""Problems with exact posteriors, on which no default was tuned."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from jaxsbi.tasks.gaussian import truncated_normal
from jaxsbi.tasks.task import Task, numbered


def _conjugate(prior, noise, posterior) -> Task:
    return Task(
        prior,
        lambda key, theta: noise(theta).sample(key).astype(float),
        numbered(prior.shape()[0]),
        lambda key, x, n: posterior(x).sample(key, (n,)),
    )


def shares() -> Task:
    """Five shares that sum to one, from 60 votes."""
    weights = jnp.array([0.7, 1.0, 1.5, 2.0, 3.0])
    return _conjugate(
        dist.Dirichlet(weights),
        lambda theta: dist.Multinomial(60, theta),
        lambda x: dist.Dirichlet(weights + x),
    )


def rates() -> Task:
    """Six positive rates, from Poisson counts that range from mostly zero to hundreds."""
    exposures = jnp.geomspace(0.3, 100.0, 6)
    return _conjugate(
        dist.Gamma(jnp.full(6, 1.5), 0.5),
        lambda theta: dist.Poisson(exposures * theta),
        lambda x: dist.Gamma(1.5 + x, 0.5 + exposures),
    )


def coins() -> Task:
    """32 biases, from 5 to 100 tosses of each coin."""
    tosses = np.geomspace(5, 100, 32).round().astype(int)
    return _conjugate(
        dist.Beta(jnp.full(32, 2.0), 2.0),
        lambda theta: dist.Binomial(tosses, theta),
        lambda x: dist.Beta(2 + x, 2 + tosses - x),
    )


def cauchy() -> Task:
    """The centre and width of a Cauchy distribution, from eight draws."""
    prior, edges = dist.Uniform(jnp.array([-5.0, 0.1]), jnp.array([5.0, 3.0])), jnp.arange(1000) / 1000

    def reference(key: jax.Array, x: jax.Array, n: int) -> jax.Array:
        cell_key, place_key = jax.random.split(key)
        corners = jnp.stack(jnp.meshgrid(edges, edges), -1).reshape(-1, 2)
        centre, width = prior.icdf(corners + 0.0005).T[..., None]
        weights = jax.nn.softmax(dist.Cauchy(centre, width).log_prob(x).sum(1))
        cells = jax.random.choice(cell_key, corners, (n,), p=weights)
        return prior.icdf(cells + jax.random.uniform(place_key, (n, 2)) / 1000)

    return Task(prior, lambda key, theta: dist.Cauchy(*theta).sample(key, (8,)), numbered(2), reference)


def needle() -> Task:
    """Three parameters, each known to a 400th of its range, behind a bent but invertible instrument."""
    sd = 0.005

    def simulator(key: jax.Array, theta: jax.Array) -> jax.Array:
        a, b, c = theta + sd * jax.random.normal(key, (3,))
        return jnp.stack([jnp.exp(a), b + jnp.sin(2 * a), c * (2 + b) + a * b])

    def reference(key: jax.Array, x: jax.Array, n: int) -> jax.Array:
        a = jnp.log(x[0])
        b = x[1] - jnp.sin(2 * a)
        return truncated_normal(key, jnp.tile(jnp.stack([a, b, (x[2] - a * b) / (2 + b)]), (n, 1)), sd, 1.0)

    return Task(dist.Uniform(-jnp.ones(3), 1.0), simulator, numbered(3), reference)


PROBLEMS = {problem.__name__: problem for problem in (shares, rates, cauchy, needle, coins)}
