"""Coordinates in which θ's support is a box.

Most supports are boxes already. A simplex, an ordered vector, a correlation matrix, or a range that
depends on other parameters is first mapped to unconstrained numbers by NumPyro's own bijection.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from numpyro.distributions import constraints
from numpyro.distributions.transforms import Transform, biject_to

from jaxsbi.arrays import Shape, Tree, as_columns
from jaxsbi.layout import Layout
from jaxsbi.proposals import parts
from jaxsbi.proposals.joint import Joint
from jaxsbi.proposals.laws import Law, factor_list, get_fixed_mask
from jaxsbi.proposals.ranges import Range, RangeTransform

_EDGE = 17.0  # the logit at which float32 runs out


class Coordinates(struct.PyTreeNode):
    """Converts one flat θ to and from box coordinates."""

    layout: Layout = struct.field(pytree_node=False)
    bijections: tuple[Any, ...]  # for each array of θ; None where its support is a box
    order: tuple[int, ...] = struct.field(pytree_node=False)  # of the arrays, among the coordinates
    joint: Joint | None = None  # if some of its supports move
    # Fixed parameters have no coordinate. These are the indices that they would have, and their values.
    fixed_indices: tuple[int, ...] = struct.field(pytree_node=False, default=())
    fixed_values: jax.Array | None = None

    @classmethod
    def of(cls, layout: Layout, law: Law | None, reorder: bool = True) -> Coordinates:
        """With ``reorder``, parents come first, which spares an autoregressive model their funnels, and
        fixed parameters are left out.
        """
        order = tuple(range(len(layout.shapes)))
        if law is None:
            return cls(layout, (None,) * len(order), order)
        joint = law.joint
        factors = factor_list((joint or law).factors)
        names, moving = (sorted(joint.order), joint.moving) if joint else (order, ())
        bijections = tuple(
            None
            if parts.has_box_support(factor) and name not in moving
            else biject_to(parts.get_support(factor))
            for name, factor in zip(names, factors, strict=True)
        )
        order = tuple(map(names.index, joint.order)) if joint and reorder else order
        coordinates = cls(layout, bijections, order, joint if moving else None)
        if not reorder or not (is_fixed := get_fixed_mask(law)).any():
            return coordinates
        return coordinates.fix_entries(is_fixed, as_columns(law.sample(jax.random.key(0), (1,)))[0])

    def fix_entries(self, is_fixed: np.ndarray, theta: jax.Array) -> Coordinates:
        """Leave out these entries of flat θ, which keep the values that they have in ``theta``."""
        if is_fixed.all():
            raise ValueError(f"Every entry of {self.layout.name} is constant, so there is nothing to infer.")
        masks, shapes = self.layout.split(is_fixed), self.boxed.shapes
        masks = [np.ravel(np.zeros(shapes[i]) if self.bijections[i] else masks[i]) for i in self.order]
        indices = np.flatnonzero(np.concatenate(masks))
        return self.replace(
            fixed_indices=tuple(indices.tolist()), fixed_values=self.to_box(theta)[0][indices]
        )

    @property
    def free_indices(self) -> np.ndarray:
        return np.delete(np.arange(self.boxed.size), self.fixed_indices)

    def _drop_fixed(self, values: jax.Array) -> jax.Array:
        return values[self.free_indices] if self.fixed_indices else values

    @property
    def boxed(self) -> Layout:
        pairs = zip(self.bijections, self.layout.shapes, strict=True)
        shapes: list[Shape] = [shape if to is None else to.inverse_shape(shape) for to, shape in pairs]
        return Layout(self.layout.name, self.layout.structure, tuple(shapes))

    @property
    def unfolded(self) -> np.ndarray:
        """Which entries of flat θ pass through a bijection."""
        return np.repeat([to is not None for to in self.bijections], list(map(math.prod, self.layout.shapes)))

    def _joined(self, leaves: list[Any]) -> jax.Array:
        return as_columns([leaves[i] for i in self.order], 0)

    def _moving(self, leaves: list[Any]) -> dict[int, Any]:
        """The bijections that depend on θ, by the index of their array, parents first."""
        if self.joint is None:
            return {}
        supports = self.joint.supports(self.layout.structure.unflatten(leaves))
        return {sorted(self.joint.order).index(name): biject_to(supports[name]) for name in self.joint.moving}

    def to_box(self, theta: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The coordinates, and the log-determinant of their derivative."""
        leaves, log_determinant = self.layout.split(theta), jnp.zeros(())
        for i, to in (dict(enumerate(self.bijections)) | self._moving(leaves)).items():
            if to is not None:
                leaf, leaves[i] = leaves[i], to.inv(leaves[i])
                log_determinant -= to.log_abs_det_jacobian(leaves[i], leaf).sum()
        coordinates = self._joined(leaves)
        if self.fixed_indices:
            is_possible = jnp.all(coordinates[np.array(self.fixed_indices)] == self.fixed_values)
            log_determinant = jnp.where(is_possible, log_determinant, -jnp.inf)
        return self._drop_fixed(coordinates), log_determinant

    def from_box(self, coordinates: jax.Array) -> jax.Array:
        if self.fixed_values is not None:
            order = np.argsort(np.concatenate([self.free_indices, self.fixed_indices]))
            coordinates = jnp.concatenate([coordinates, self.fixed_values])[order]
        shapes = self.boxed.shapes
        pieces = jnp.split(coordinates, np.cumsum([math.prod(shapes[i]) for i in self.order])[:-1].tolist())
        boxed = [pieces[self.order.index(i)].reshape(shape) for i, shape in enumerate(shapes)]
        leaves = [leaf if to is None else to(leaf) for to, leaf in zip(self.bijections, boxed, strict=True)]
        for i in self._moving(leaves):
            leaves[i] = self._moving(leaves)[i](boxed[i])
        return as_columns(leaves, 0)

    def bounds(self, law: Law | None) -> tuple[jax.Array, jax.Array]:
        """The box that holds a law's support."""

        def flatten(ends: Tree, unbounded: float) -> jax.Array:
            leaves = [None] * len(self.bijections) if law is None else jax.tree.leaves(ends)
            each = zip(self.bijections, leaves, self.boxed.shapes, strict=True)
            return self._joined([jnp.full(s, unbounded) if to or end is None else end for to, end, s in each])

        low, high = (None, None) if law is None else law.bounds()
        return self._drop_fixed(flatten(low, -jnp.inf)), self._drop_fixed(flatten(high, jnp.inf))


class Region(constraints.Constraint):
    """The flat θ whose coordinates lie in a box, as a NumPyro support."""

    event_dim = 1  # type: ignore[assignment]

    def __init__(self, coordinates: Coordinates, low: jax.Array, high: jax.Array) -> None:
        self.coordinates, self.low, self.high = coordinates, low, high

    @classmethod
    def of(cls, coordinates: Coordinates, law: Law) -> Region:
        return cls(coordinates, *coordinates.bounds(law))

    def under(self, law: Law, points: jax.Array) -> tuple[jax.Array, jax.Array]:
        """For rows of unconstrained numbers, θ and their own log-density under a law of θ."""
        theta, log_determinant = jax.vmap(self.constrain)(points)
        return theta, jax.vmap(law.log_density)(self.coordinates.layout.unflatten(theta)) + log_determinant

    def tree_flatten(self) -> Any:
        return (self.coordinates, self.low, self.high), (("coordinates", "low", "high"), {})

    def constrain(self, free: jax.Array) -> tuple[jax.Array, jax.Array]:
        """θ from unconstrained numbers, and the log-determinant of its derivative."""
        squeeze = RangeTransform(Range(self.low, self.high))
        theta = self.coordinates.from_box(point := squeeze(free))
        return theta, squeeze.log_abs_det_jacobian(free, point).sum() - self.coordinates.to_box(theta)[1]

    def unconstrain(self, theta: jax.Array) -> jax.Array:
        """NaN outside the region. A θ that is rounded onto its edge stays finite."""
        free = RangeTransform(Range(self.low, self.high)).inv(self.coordinates.to_box(theta)[0])
        return jnp.where(jnp.isinf(free), jnp.sign(free) * _EDGE, free)

    def __call__(self, value: Any) -> Any:
        return jnp.isfinite(biject_to(self).inv(value)).all(-1)

    def feasible_like(self, prototype: Any) -> Any:
        return jnp.broadcast_to(self.constrain(jnp.zeros_like(self.low))[0], jnp.shape(prototype))


@biject_to.register(Region)
class _RegionTransform(Transform):
    domain = constraints.real_vector

    def __init__(self, region: Region) -> None:
        self.region = region

    @property
    def codomain(self) -> Region:  # type: ignore[override]
        return self.region

    def __call__(self, x: Any) -> jax.Array:
        return jnp.vectorize(self.region.constrain, signature="(k)->(d),()")(x)[0]

    def _inverse(self, y: Any) -> jax.Array:
        return jnp.vectorize(self.region.unconstrain, signature="(d)->(k)")(y)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> jax.Array:
        return jnp.vectorize(self.region.constrain, signature="(k)->(d),()")(x)[1]

    def forward_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], self.region.coordinates.layout.size)

    def inverse_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], len(self.region.coordinates.free_indices))

    def tree_flatten(self) -> Any:
        return (self.region,), (("region",), {})
