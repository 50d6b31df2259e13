"""A Gaussian mixture fitted to points: a cheap outline of a posterior, to propose from."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxsbi.arrays import dot

_ITERATIONS = 12
_EVEN_SHARE = 0.1
_WIDE_SHARE = 0.03  # of one component that is wider than all the points, and so reaches their tails


class Blobs(struct.PyTreeNode):
    """The components are in standardised units, so that squares cannot overflow."""

    centre: jax.Array
    unit: jax.Array
    log_weights: jax.Array
    means: jax.Array
    factors: jax.Array
    inverse_factors: jax.Array

    @classmethod
    def fit(cls, points: jax.Array, generous: bool = False) -> Blobs:
        """By expectation-maximisation, with as many components as shuffled points can determine.

        A ``generous`` fit also gives small, distant clusters components and weight of their own.
        """
        count, dim = points.shape
        size = int(np.clip(count // (1.5 * (dim + 1) * (dim + 2)), 1, 32))
        centre = points.mean(0)
        unit = jnp.maximum(jnp.abs(points - centre).mean(0), jnp.finfo(points.dtype).tiny)
        standard = (points - centre) / unit

        def refit(_: int, state: tuple) -> tuple:
            # The last column weighs all points alike, for the wide component.
            shares = jnp.pad(state[0], ((0, 0), (0, 1)), constant_values=1.0).T + 1e-8
            totals = shares.sum(1)
            means = dot(shares, standard) / totals[:, None]
            offsets = standard - means[:, None]
            scatter = dot((shares[..., None] * offsets).swapaxes(1, 2), offsets)
            # A component with few points borrows its shape from the others, and so cannot collapse.
            pooled = scatter[:-1].sum(0) / count
            covariances = ((scatter + 2 * pooled) / (totals + 1)[:, None, None]).at[-1].multiply(3.0)
            identity = jnp.eye(dim)
            factors = jnp.linalg.cholesky(covariances * (1 + 1e-5 * identity) + 1e-10 * identity)
            inverses = jax.scipy.linalg.solve_triangular(
                factors, jnp.broadcast_to(identity, factors.shape), lower=True
            )
            even = _EVEN_SHARE * generous
            weights = (
                ((1 - _WIDE_SHARE) * ((1 - even) * totals / count + even / size)).at[-1].set(_WIDE_SHARE)
            )
            blobs = cls(centre, unit, jnp.log(weights), means, factors, inverses)
            return jax.nn.softmax(blobs.log_parts(points)[:, :-1]), blobs

        def distances(seeds: jax.Array) -> jax.Array:
            return jnp.sum((standard[:, None] - seeds) ** 2, -1)

        def move_seed(i: int, seeds: jax.Array) -> jax.Array:
            return seeds.at[i].set(standard[distances(seeds).min(1).argmax()])

        nearest = distances(jax.lax.fori_loop(0, size // 4 * generous, move_seed, standard[:size])).argmin(1)
        shapes = (size + 1,), (size + 1, dim), (size + 1, dim, dim), (size + 1, dim, dim)
        start = jax.nn.one_hot(nearest, size, dtype=points.dtype), cls(centre, unit, *map(jnp.zeros, shapes))
        return jax.lax.fori_loop(0, _ITERATIONS if size > 1 else 1, refit, start)[1]

    def log_parts(self, points: jax.Array) -> jax.Array:
        """Each component's weighted log-density, along a new last axis."""
        standard, inverses = (points - self.centre) / self.unit, self.inverse_factors
        whitened = jnp.einsum("kij,...j->...ki", inverses, standard, precision="highest")
        whitened -= jnp.sum(inverses * self.means[:, None], -1)
        heights = self.log_weights + jnp.log(jnp.diagonal(inverses, axis1=1, axis2=2)).sum(1)
        return (
            heights - jnp.sum(whitened**2, -1) / 2 - jnp.sum(jnp.log(self.unit) + math.log(2 * math.pi) / 2)
        )

    def log_prob(self, points: jax.Array) -> jax.Array:
        return jax.nn.logsumexp(self.log_parts(points), -1)

    def move(self, key: jax.Array, points: jax.Array, step: jax.Array, leaps: jax.Array) -> jax.Array:
        """A proposal that is reversible under the mixture.

        Points that leap become fresh draws. The others take a Crank-Nicolson step (Cotter et al. 2013)
        within a component that is chosen by its share of their density.
        """
        choice_key, noise_key = jax.random.split(key)
        cumulative = jnp.cumsum(
            jax.nn.softmax(jnp.where(leaps[:, None], self.log_weights, self.log_parts(points))), 1
        )
        chosen = jnp.sum(cumulative[:, :-1] < jax.random.uniform(choice_key, (len(points), 1)), 1)
        noise = jnp.sum(self.factors[chosen] * jax.random.normal(noise_key, points.shape)[:, None], -1)
        step, means = jnp.where(leaps, 1.0, step)[:, None], self.centre + self.unit * self.means[chosen]
        return means + jnp.sqrt(1 - step**2) * (points - means) + step * self.unit * noise

    def sample(self, key: jax.Array, n: int) -> jax.Array:
        return self.move(key, jnp.tile(self.centre, (n, 1)), jnp.ones(()), jnp.ones(n, bool))
