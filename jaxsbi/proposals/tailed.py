"""The tailed-uniform family of "Don't Cut Corners".

The density is flat on the core [low, high] and falls off as g(s) outside it, where s is the distance
from the core in units of ℓ = σ·√(π/2). Every shape has g(0) = 1 and ∫g = 1, so the density is
continuous and the shapes put equal mass in their tails.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import erfc, ndtri
from numpyro.distributions import Distribution

from jaxsbi.arrays import Shape, as_float, clip, is_traced
from jaxsbi.compiling import jit
from jaxsbi.proposals.hypercube import open_uniform
from jaxsbi.proposals.ranges import Range

DEFAULT_FRACTION = 0.1
_AREA_PER_SIGMA = math.sqrt(math.pi / 2)
_FAR = 1e3  # no tail has mass this many ℓ away, and unlike infinity it has finite gradients


class _Tail(NamedTuple):
    log_height: Callable[[jax.Array], jax.Array]
    share_beyond: Callable[[jax.Array], jax.Array]
    distance_at: Callable[[jax.Array], jax.Array]  # the inverse of share_beyond
    reach: float


_TAILS = {
    "gaussian": _Tail(
        lambda s: -math.pi / 4 * s**2,
        lambda s: erfc(s * math.sqrt(math.pi) / 2),
        lambda share: -ndtri(share / 2) / _AREA_PER_SIGMA,
        math.inf,
    ),
    "exponential": _Tail(lambda s: -s, lambda s: jnp.exp(-s), lambda share: -jnp.log(share), math.inf),
    "linear": _Tail(
        lambda s: jnp.log(jnp.maximum(1 - s / 2, 1e-7)),
        lambda s: jnp.maximum(1 - s / 2, 0) ** 2,
        lambda share: 2 * (1 - jnp.sqrt(share)),
        2.0,
    ),
    "flat": _Tail(jnp.zeros_like, lambda s: jnp.maximum(1 - s, 0), lambda share: 1 - share, 1.0),
}


class TailedUniform(Distribution):
    """Uniform on ``[low, high]``, with a tail on each side. Vectors give independent coordinates.

    Args:
        low, high: The core, usually the prior's box.
        tail: ``"gaussian"``, ``"exponential"``, ``"linear"`` or ``"flat"``.
        fraction: The tails' σ as a fraction of the core's width; 0.1 unless ``scale`` is given.
        scale: The tails' σ in the parameter's own units. Zero gives the plain uniform.
        limits: ``(lower, upper)``, physical bounds at which the tails are cut. ``None`` or an
            infinite entry leaves that side uncut.
    """

    pytree_data_fields = ("low", "high", "scale", "lower_limit", "upper_limit")
    pytree_aux_fields = ("tail",)
    reparametrized_params = ["low", "high", "scale"]  # noqa: RUF012

    def __init__(
        self,
        low: Any,
        high: Any,
        *,
        tail: str = "gaussian",
        fraction: Any = None,
        scale: Any = None,
        limits: tuple[Any, Any] | None = None,
        validate_args: bool | None = None,
    ) -> None:
        if tail not in _TAILS:
            raise ValueError(f"tail must be one of {', '.join(map(repr, _TAILS))}; got {tail!r}.")
        if fraction is not None and scale is not None:
            raise ValueError("Give the tails' width as fraction or as scale, not both.")
        if limits is not None and len(limits) != 2:
            raise ValueError("limits must be a pair (lower, upper).")
        lower, upper = (None, None) if limits is None else limits
        low, high = as_float(low), as_float(high)
        if scale is None:
            scale = as_float(DEFAULT_FRACTION if fraction is None else fraction) * (high - low)
        self.tail = tail
        self.low, self.high, self.scale, self.lower_limit, self.upper_limit = jnp.broadcast_arrays(
            low,
            high,
            as_float(scale),
            as_float(-np.inf if lower is None else lower),
            as_float(np.inf if upper is None else upper),
        )
        super().__init__(self.low.shape, validate_args=validate_args)
        if not is_traced(self):
            self._require_valid()

    def _require_valid(self) -> None:
        low, high, scale = np.asarray(self.low), np.asarray(self.high), np.asarray(self.scale)
        if not np.all(np.isfinite(low) & np.isfinite(high) & (low < high)):
            raise ValueError(f"low and high must be finite, with low < high; got {low} and {high}.")
        if not np.all(np.isfinite(scale) & (scale >= 0)):
            raise ValueError(f"The tails' fraction or scale must be finite and not negative; σ is {scale}.")
        if not np.all((np.asarray(self.lower_limit) <= low) & (np.asarray(self.upper_limit) >= high)):
            raise ValueError("limits must enclose [low, high]: they cut the tails, not the core.")

    @property
    def support(self) -> Range:  # type: ignore[override]
        reach = _TAILS[self.tail].reach
        beyond = jnp.where(self.scale > 0, reach, 0.0) if math.isinf(reach) else reach * self._tail_area
        return Range(
            jnp.maximum(self.low - beyond, self.lower_limit),
            jnp.minimum(self.high + beyond, self.upper_limit),
        )

    @property
    def limits(self) -> tuple[jax.Array, jax.Array]:
        return self.lower_limit, self.upper_limit

    @property
    def _tail_area(self) -> jax.Array:
        return _AREA_PER_SIGMA * self.scale

    def _in_tail_units(self, length: jax.Array) -> jax.Array:
        return length / jnp.where(self.scale > 0, self._tail_area, 1.0)

    def _share_beyond(self, distance: jax.Array) -> jax.Array:
        far = distance > _FAR * self._tail_area
        near = self._in_tail_units(jnp.where(far | (distance < 0), 0.0, distance))
        return jnp.where(far, 0.0, _TAILS[self.tail].share_beyond(near))

    def _areas(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The shares that the limits cut from each tail, and the area that is left in all."""
        cut_below = self._share_beyond(self.low - self.lower_limit)
        cut_above = self._share_beyond(self.upper_limit - self.high)
        return cut_below, cut_above, self.high - self.low + self._tail_area * (2 - cut_below - cut_above)

    def log_prob(self, value: Any, intermediates: Any = None) -> jax.Array:
        return self._log_prob(as_float(value))

    def cdf(self, value: Any) -> jax.Array:
        return self._cdf(as_float(value))

    def icdf(self, q: Any) -> jax.Array:
        return self._icdf(as_float(q))

    def sample(self, key: Any, sample_shape: Shape = ()) -> jax.Array:
        return self._sample(key, tuple(sample_shape))

    @jit
    def _log_prob(self, value: jax.Array) -> jax.Array:
        distance = jnp.maximum(jnp.maximum(self.low - value, value - self.high), 0.0)
        log_density = _TAILS[self.tail].log_height(self._in_tail_units(distance)) - jnp.log(self._areas()[2])
        return jnp.where(self.support(value) | jnp.isnan(value), log_density, -jnp.inf)

    @jit
    def _cdf(self, value: jax.Array) -> jax.Array:
        support = self.support
        value = jnp.clip(value, support.lower_bound, support.upper_bound)
        cut_below, _, total = self._areas()
        tails = self._share_beyond(self.low - value) - cut_below + 1 - self._share_beyond(value - self.high)
        core = clip(value, self.low, self.high) - self.low
        return jnp.clip((self._tail_area * tails + core) / total, 0.0, 1.0)

    @jit
    def _icdf(self, q: jax.Array) -> jax.Array:
        cut_below, cut_above, total = self._areas()
        core = self.low + q * total - self._tail_area * (1 - cut_below)
        below, above = core < self.low, core > self.high
        in_tail = (below | above) & (self.scale > 0)
        share = jnp.where(below, cut_below, cut_above) + self._in_tail_units(
            jnp.where(below, q, 1 - q) * total
        )
        distance = self._tail_area * _TAILS[self.tail].distance_at(jnp.where(in_tail, share, 0.5))
        value = jnp.where(in_tail, jnp.where(below, self.low - distance, self.high + distance), core)
        support = self.support
        value = jnp.clip(value, support.lower_bound, support.upper_bound)
        return jnp.where((q >= 0) & (q <= 1), value, jnp.nan)

    @functools.partial(jit, static_argnames="shape")
    def _sample(self, key: jax.Array, shape: Shape) -> jax.Array:
        return self._icdf(open_uniform(key, (*shape, *self.batch_shape)))
