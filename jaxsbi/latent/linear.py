"""Linear codes, which take no training. Like every coder, they map one standardised, flat θ."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from flax import struct

from jaxsbi.arrays import Shape, as_count, dot
from jaxsbi.compiling import jit
from jaxsbi.estimators.grids import along_sides, waves, wraps_around
from jaxsbi.training.linear import Sample, principal_axes


@dataclasses.dataclass(frozen=True)
class PCA:
    """The leading principal components, rotated so that each involves as few coordinates as it can."""

    size: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", as_count(self.size, "size"))


@dataclasses.dataclass(frozen=True)
class LowPass:
    """A picture's longest waves, on a coarser grid. This is the PCA of a stationary field."""

    rows: int
    columns: int

    def __post_init__(self) -> None:
        for name in ("rows", "columns"):
            object.__setattr__(self, name, as_count(getattr(self, name), name))


class Projection(struct.PyTreeNode):
    """A fitted `PCA`."""

    axes: jax.Array

    def encode(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The code's mean and sd."""
        return dot(z, self.axes), jnp.zeros(())

    def decode(self, code: jax.Array) -> jax.Array:
        return dot(self.axes, code)


@functools.partial(jit, static_argnames="count")
def leading_axes(z: jax.Array, count: int) -> jax.Array:
    return principal_axes(z, Sample(jnp.ones(len(z))), count)


def fit_projection(z: jax.Array, size: int) -> Projection:
    """Varimax (Kaiser 1958) keeps independent parts of θ apart, where PCA would mix those of equal size."""
    axes = leading_axes(z, size)

    def improve(step: int, rotated: jax.Array) -> jax.Array:
        left, _, right = jnp.linalg.svd(dot(axes.T, rotated**3 - rotated * (rotated**2).mean(0)))
        return dot(axes, dot(left, right))

    rotated = jax.lax.fori_loop(0, 50, improve, axes)
    return Projection(rotated * jnp.where((rotated**3).sum(0) < 0, -1.0, 1.0))


class Coarsening(struct.PyTreeNode):
    """A fitted `LowPass`."""

    rows: jax.Array
    columns: jax.Array

    def encode(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        picture = z.reshape(self.rows.shape[1], self.columns.shape[1], -1)
        return along_sides(picture, self.rows, self.columns).ravel(), jnp.zeros(())

    def decode(self, code: jax.Array) -> jax.Array:
        return along_sides(
            code.reshape(len(self.rows), len(self.columns), -1), self.rows.T, self.columns.T
        ).ravel()


def fit_coarsening(z: jax.Array, grid: Shape, sides: Shape) -> Coarsening:
    fields = z.reshape(math.prod(z.shape[:-1]), *grid)

    def shortened(axis: int) -> jax.Array:
        periodic = wraps_around(fields, axis + 1)
        return dot(waves(sides[axis], periodic).T, waves(grid[axis], periodic)[: sides[axis]])

    return Coarsening(shortened(0), shortened(1))
