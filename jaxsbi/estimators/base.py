"""The interface that every estimator implements."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct

from jaxsbi.arrays import Shape, dot
from jaxsbi.networks.checked import Checked

FAR = 1e5
"""Stands for an infinite bound, with finite gradients."""


class Box(struct.PyTreeNode):
    """The region ``low <= z + shear @ z <= high``, where ``shear`` is strictly lower triangular.

    This is how a box of parameters looks once they are whitened: the coordinates before each one
    decide its interval.
    """

    low: jax.Array
    high: jax.Array
    shear: jax.Array | None
    bounded: jax.Array | None = struct.field(
        default=None, kw_only=True
    )  # which coordinates have an end, if known

    @property
    def dim(self) -> int:
        return self.low.shape[-1]

    @property
    def shape(self) -> Shape:
        return (self.dim,)

    def row(self, i: jax.Array | int) -> Box:
        """One example's, if each has its own."""
        return self.replace(low=self.low[i], high=self.high[i]) if self.low.ndim > 1 else self

    def snap(self, value: jax.Array, offset: jax.Array, pick: Callable) -> jax.Array:
        """Move draws of the coordinate that ``pick`` takes to values that can occur. In a box, all can."""
        return value

    def to_modes(self, values: jax.Array) -> jax.Array:
        """Rotate into a basis where z is roughly uncorrelated, as a whitened vector is already."""
        return values

    def from_modes(self, modes: jax.Array) -> jax.Array:
        return modes

    def intervals(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The ends of each coordinate's interval, given the coordinates before it."""
        offset = 0.0 if self.shear is None else dot(z, self.shear.T)
        return self.low - offset, self.high - offset

    def contains(self, z: jax.Array) -> jax.Array:
        low, high = self.intervals(z)
        return jnp.all((low <= z) & (z <= high), axis=-1)


@dataclasses.dataclass(frozen=True)
class Pace:
    """How an estimator trains, unless the user says otherwise."""

    rate: float = 1e-2
    steps_per_root: float = 30  # of the number of simulations
    batch_size: int = 256
    weight_decay: float | None = None  # by default it follows the room to overfit
    held_out: int = 20_000
    muon: bool = False  # orthogonalise the updates of matrices (Jordan et al. 2024)
    evidence: bool = False  # use `evidence_soap`, which sets its own decay

    @classmethod
    def for_pictures(cls, steps_per_root: float) -> Pace:
        """Convolutions are costly, so batches are small, and an optimiser that does more per step pays."""
        return cls(1e-2, steps_per_root, 32, 0.3, 256, muon=True)


class Estimator(Checked):
    """A conditional generative model of a whitened vector z given a vector of features x.

    Write ``sample`` and ``log_prob``; or, for a model without a density, ``sample`` and ``loss``.
    Methods take one example. ``support`` holds every z that training can show; a model may ignore it.
    """

    most_parameters: ClassVar[int] = 256
    takes_grids: ClassVar[bool] = False  # if so, a picture comes with a `Grid` as support and a `Scene` as x
    takes_lattices: ClassVar[bool] = False  # if so, discrete data comes with a `Lattice` as support
    is_reparameterised: ClassVar[bool] = False  # whether draws are a smooth function of x and fixed noise
    untrained_variance: ClassVar[float] = 1.0  # z is scaled to this

    @property
    def takes_batches(self) -> bool:
        """Whether it has a ``log_probs`` to train on, which is faster than a ``vmap`` of `loss`."""
        return False

    @nn.nowrap
    def pace(self, on_grid: bool) -> Pace:
        return Pace()

    @nn.nowrap
    def rows_per_chunk(self, dim: int, for_density: bool) -> int:
        """How many draws or densities to compute at a time."""
        return 4096 if dim <= 256 else max(2**17 // dim, 1)

    @nn.nowrap
    def with_steps(self, steps: int) -> Estimator:
        """The same model with this many solver steps, if it has a solver."""
        return self

    def whole_batch(self, values: Any) -> Any:
        """Inside `loss`, the values of every example in this one's batch, whichever devices hold them."""
        return self.get_variable("batch", "whole")(values)

    def condition_on(self, x: Any, support: Box) -> Any:
        """Work to do once for each observation. The other methods get its result as their x."""
        return x

    def log_prob(self, z: jax.Array, x: Any, support: Box) -> jax.Array:
        """The log-density. Its integral over ``support`` is at most one, and is one if that is unbounded."""
        raise NotImplementedError(
            f"{type(self).__name__} has no density. Use the default estimator or a flow."
        )

    def loss(self, key: jax.Array, z: jax.Array, x: Any, support: Box) -> jax.Array:
        """What training minimises."""
        return -self.log_prob(z, x, support)

    def sample(self, key: jax.Array, x: Any, support: Box, n: int) -> jax.Array:
        """n draws, of shape ``(n, support.dim)``."""
        raise NotImplementedError(f"{type(self).__name__} must define sample.")

    def sample_within(
        self, key: jax.Array, x: Any, support: Box, target: Box, n: int
    ) -> tuple[jax.Array, jax.Array]:
        """n draws and log-weights that stand for the model's mass in ``target``, a part of ``support``.

        A model that can aim its draws at the target overrides this in place of `sample`.
        """
        z = self.sample(key, x, support, n)
        return z, jnp.where(target.contains(z), 0.0, -jnp.inf)
