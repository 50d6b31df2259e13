"""A NumPyro support whose coordinates are each bounded on both sides, on one, or on none."""

from typing import Any

import jax
import jax.numpy as jnp
from numpyro.distributions import constraints, transforms


class Range(constraints.interval):
    """An interval whose bounds may be infinite."""

    def feasible_like(self, prototype: Any) -> Any:
        return RangeTransform(self)(jnp.zeros(jnp.shape(prototype)))


class RangeTransform(transforms.Transform):
    """Maps the real line onto a `Range`: by a sigmoid, an exponential or not at all."""

    def __init__(self, codomain: Range) -> None:
        self.range = codomain

    @property
    def codomain(self) -> Range:  # type: ignore[override]
        return self.range

    def _sides(self) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
        """Which coordinates have two bounds and which one; the bound to start from; the signed width."""
        low, high = self.range.lower_bound, self.range.upper_bound
        has_low, has_high = jnp.isfinite(low), jnp.isfinite(high)
        low, high = jnp.where(has_low, low, 0.0), jnp.where(has_high, high, 0.0)
        both = has_low & has_high
        width = jnp.where(both, high - low, jnp.where(has_low, 1.0, -1.0))
        return both, has_low ^ has_high, jnp.where(has_low, low, high), width

    def __call__(self, x: Any) -> jax.Array:
        both, one, start, width = self._sides()
        share = jnp.where(both, jax.nn.sigmoid(x), jnp.exp(jnp.where(one, x, 0.0)))
        return jnp.where(both | one, start + width * share, x)

    def _inverse(self, y: Any) -> jax.Array:
        both, one, start, width = self._sides()
        share = jnp.where(both | one, (y - start) / width, 0.5)
        return jnp.where(both | one, jnp.log(share) - jnp.log1p(-jnp.where(both, share, 0.0)), y)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> jax.Array:
        both, one, _, width = self._sides()
        sigmoid = jnp.log(jnp.abs(width)) + jax.nn.log_sigmoid(x) + jax.nn.log_sigmoid(-x)
        return jnp.where(both, sigmoid, jnp.where(one, x, 0.0))

    def tree_flatten(self) -> Any:
        return (self.range,), (("range",), {})


transforms.biject_to.register(Range, RangeTransform)
