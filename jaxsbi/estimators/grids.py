"""What an estimator is given when θ is a field or an image."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxsbi.arrays import Shape, Tree, dot
from jaxsbi.estimators.base import FAR, Box
from jaxsbi.layout import Layout

_SHORTEST_SIDE = 8


def grid_shape(shape: Shape) -> Shape | None:
    """``(rows, columns, channels)`` if an array of this shape counts as a picture."""
    is_picture = len(shape) in (2, 3) and min(shape[:2]) >= _SHORTEST_SIDE
    return (*shape, 1)[:3] if is_picture else None


def picture_shape(layout: Layout) -> Shape | None:
    """`grid_shape` of a θ that is one array."""
    return grid_shape(layout.shapes[0]) if len(layout.shapes) == 1 else None


def waves(length: int, periodic: jax.Array) -> jax.Array:
    """Orthonormal rows in order of frequency: Fourier's if the axis wraps around, or else cosines."""
    order, place = np.arange(length)[:, None], np.arange(length)
    fourier = np.cos(
        2 * np.pi * ((order + 1) // 2) * place / length - np.pi / 2 * (order > 0) * (1 - order % 2)
    )
    cosines = np.cos(np.pi * order * (place + 0.5) / length)
    rows = jnp.where(periodic, fourier, cosines)
    return rows / jnp.linalg.norm(rows, axis=1, keepdims=True)


def wraps_around(fields: jax.Array, axis: int) -> jax.Array:
    """Whether opposite edges are about as alike as neighbouring cells."""
    first, second, last = (jnp.take(fields, i, axis) for i in (0, 1, fields.shape[axis] - 1))
    return jnp.mean((first - last) ** 2) < 1.5 * jnp.mean((first - second) ** 2)


def along_sides(values: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
    """Apply one matrix down the rows of ``(..., rows, columns, channels)``, and one along its columns."""
    planes = dot(jnp.moveaxis(values, -1, -3), columns.T)
    return dot(planes.swapaxes(-1, -2), rows.T).swapaxes(-1, -3)


class Grid(Box):
    """An unbounded support whose z is a flattened picture, with a basis that roughly decorrelates it.

    The basis is waves along each side, and principal axes across the channels.
    """

    rows: jax.Array
    columns: jax.Array
    channels: jax.Array
    log_sd: jax.Array  # of each mode, over the training data

    @classmethod
    def of(cls, fields: jax.Array, whole: jax.Array | None = None) -> Grid:
        """From centred pictures along the first axis, and any that they are the residuals of."""
        whole = fields if whole is None else whole
        sides = [waves(fields.shape[axis], wraps_around(whole, axis)) for axis in (1, 2)]
        cells, far = fields.reshape(-1, fields.shape[-1]), jnp.full(fields[0].size, FAR)
        grid = cls(-far, far, None, sides[0], sides[1], jnp.linalg.eigh(dot(cells.T, cells))[1], far)
        return grid.replace(log_sd=grid.log_sd_of(fields))

    def log_sd_of(self, fields: jax.Array) -> jax.Array:
        return jnp.log(jnp.mean(self.to_modes(fields) ** 2, 0) + 1e-8) / 2

    def part(self, values: jax.Array, modes: jax.Array) -> jax.Array:
        """What the chosen modes contribute to pictures, flat or not."""
        return self.from_modes(modes * self.to_modes(values.reshape(-1, *self.shape))).reshape(values.shape)

    @property
    def shape(self) -> Shape:
        return self.log_sd.shape

    def to_modes(self, values: jax.Array) -> jax.Array:
        return along_sides(_mixed(values, self.channels), self.rows, self.columns)

    def from_modes(self, modes: jax.Array) -> jax.Array:
        return _mixed(along_sides(modes, self.rows.T, self.columns.T), self.channels.T)


def _mixed(values: jax.Array, matrix: jax.Array) -> jax.Array:
    return values if len(matrix) == 1 else dot(values, matrix)


class Scene(struct.PyTreeNode):
    """The scaled observation, where it is more than a vector.

    Attributes:
        vector: Features with no place.
        entries: The arguments of each summary network.
        images: Pictures of the same ground as θ, at any resolution.
        guess: On a `Grid`, the picture that z is the residual of.
    """

    vector: jax.Array
    entries: tuple[Tree, ...] = ()
    images: tuple[jax.Array, ...] = ()
    guess: jax.Array | None = None
