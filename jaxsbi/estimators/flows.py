"""Normalising flows: q(z | x) = N(f(z; x); 0, I)·|det ∂f/∂z|.

Each layer of f ranks the coordinates, and transforms each by a monotone function that depends on x
and on the coordinates of lower rank. Inverting a layer takes one pass of its network for each rank.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxsbi.arrays import soft_clip
from jaxsbi.estimators.base import Box, Estimator
from jaxsbi.networks.mlp import Activation, Weights, init_mlp, masked, mlp

SPLINE_RANGE = 5.0
"""Splines bend within this many sd of the centre, and are the identity beyond."""


class _Flow(Estimator, kw_only=True):
    layers: int = 5
    width: int = 64
    depth: int = 1
    activation: Activation = jax.nn.silu

    @property
    def num_outputs(self) -> int:
        """How many numbers set one coordinate's bijector."""
        return 2

    def num_ranks(self, dim: int) -> int:
        return dim

    def bijector(self, outputs: jax.Array) -> Any:
        import distrax  # its import is slow, and the default estimator does without

        return distrax.ScalarAffine(outputs[:, 0], log_scale=3 * jnp.tanh(outputs[:, 1] / 3))

    @nn.compact
    def stacked_layers(self, x: jax.Array, dim: int) -> Weights:
        weights = self.param(
            "layers", init_mlp, dim + len(x), self.width, self.depth, dim * self.num_outputs, (self.layers,)
        )
        # Each order is followed by its reverse, so that every coordinate depends on every other.
        shuffler = np.random.RandomState(0)
        orders = [
            order
            for _ in range(self.layers)
            for p in [shuffler.permutation(dim)]
            for order in (p, dim - 1 - p)
        ]
        ranks = np.stack(orders[: self.layers]) * self.num_ranks(dim) // dim
        return jax.vmap(masked, (0, 0, None))(weights, jnp.asarray(ranks), self.num_ranks(dim))

    def _layer(self, weights: Weights, z: jax.Array, x: jax.Array) -> Any:
        outputs = mlp(weights, jnp.concatenate([soft_clip(z, 6.0), x]), self.activation)
        return self.bijector(outputs.reshape(len(z), -1))

    def to_noise(self, z: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """f(z; x) and its log-determinant."""
        noise, log_slopes = jax.lax.scan(
            lambda z, weights: self._layer(weights, z, x).forward_and_log_det(z),
            z,
            self.stacked_layers(x, len(z)),
        )
        return noise, log_slopes.sum()

    def from_noise(self, noise: jax.Array, x: jax.Array) -> jax.Array:
        """The inverse of `to_noise`."""

        def invert(target: jax.Array, weights: Weights) -> tuple[jax.Array, None]:
            def settle_next_rank(_: int, z: jax.Array) -> jax.Array:
                return self._layer(weights, z, x).inverse(target)

            return jax.lax.fori_loop(0, self.num_ranks(len(noise)), settle_next_rank, target), None

        return jax.lax.scan(invert, noise, self.stacked_layers(x, len(noise)), reverse=True)[0]

    def log_prob(self, z: jax.Array, x: jax.Array, support: Box) -> jax.Array:
        noise, log_determinant = self.to_noise(z, x)
        return jax.scipy.stats.norm.logpdf(noise).sum() + log_determinant

    def sample(self, key: jax.Array, x: jax.Array, support: Box, n: int) -> jax.Array:
        return jax.vmap(self.from_noise, (0, None))(jax.random.normal(key, (n, support.dim)), x)


class MAF(_Flow, kw_only=True):
    """The masked autoregressive flow of Papamakarios et al. 2017, with affine layers.

    Attributes:
        layers: Transforms.
        width: Units in each transform's network.
        depth: Residual layers in each network.
        activation: The nonlinearity.
    """


class SplineFlow(_Flow, kw_only=True):
    """An autoregressive flow of rational-quadratic splines, after Durkan et al. 2019.

    Attributes:
        bins: Pieces in each spline. The other attributes are as for `MAF`.
    """

    layers: int = 4
    bins: int = 8

    @property
    def num_outputs(self) -> int:
        return 2 + 3 * self.bins + 1

    def bijector(self, outputs: jax.Array) -> Any:
        import distrax

        spline = distrax.RationalQuadraticSpline(
            4 * jnp.tanh(outputs[:, 2:] / 4), -SPLINE_RANGE, SPLINE_RANGE, boundary_slopes="identity"
        )
        return distrax.Chain([spline, super().bijector(outputs)])


class CouplingFlow(SplineFlow, kw_only=True):
    """A `SplineFlow` with two ranks: in each layer, half of the coordinates steer the other half.

    Drawing takes two passes a layer, however many parameters there are.
    """

    most_parameters = 4096

    def num_ranks(self, dim: int) -> int:
        return min(dim, 2)
