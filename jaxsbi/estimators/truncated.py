"""Mixtures of Gaussians on an interval. Components lie along the last axis but one.

Examples lie along the last, since a CPU vectorises only that one, and components are too few to fill it.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import erfc, ndtri

from jaxsbi.arrays import clip, dot

# A component with less than this mass inside the interval is not raised to its full share. It fades, and
# sampling drops it; otherwise an error in an earlier coordinate would pile draws against this one's edge.
_FADE = 0.01
_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
_NARROW, _DEEP = 0.02, 8.0  # in sd
_LOG_SD_RANGE = (-12.0, 4.0)


def _upper_tail(t: jax.Array) -> jax.Array:
    return erfc(t / math.sqrt(2)) / 2


def _log_upper_tail(t: jax.Array) -> jax.Array:
    """Far out, where the area underflows, by its leading term."""
    inner, outer = clip(t, -_DEEP, _DEEP), jnp.maximum(t, _DEEP)
    return jnp.log(_upper_tail(inner)) - (outer**2 - _DEEP**2) / 2 - jnp.log(outer / _DEEP)


def _tails(low: jax.Array, high: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Mirror an interval to the right, where a normal's tail areas do not cancel.

    Returns the sign of the mirror, and the areas beyond the interval's near and far ends.
    """
    mirror = low + high < 0
    near, far = jnp.where(mirror, -high, low), jnp.where(mirror, -low, high)
    return jnp.where(mirror, -1.0, 1.0), _upper_tail(near), _upper_tail(far)


def _if_needed(needed: Any, function: Callable, low: jax.Array, high: jax.Array) -> jax.Array:
    """Or else zeros. The branch also keeps XLA from fusing the work into a loop too large to vectorise."""
    return jax.lax.cond(needed, function, lambda low, high: jnp.zeros_like(low), low, high)


@jax.custom_jvp
def _log_divisor(low: jax.Array, high: jax.Array, needed: Any) -> jax.Array:
    """The log-mass of a standard normal in an interval, held above `_FADE`."""

    def compute(low: jax.Array, high: jax.Array) -> jax.Array:
        _, near, far = _tails(low, high)
        return jnp.log((near - far + _FADE) / (1 + _FADE))

    return _if_needed(needed, compute, low, high)


@_log_divisor.defjvp
def _log_divisor_derivative(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    value = _log_divisor(*primals)
    at_low, at_high = (jnp.exp(-end * end / 2 - value - _LOG_ROOT_TWO_PI) for end in primals[:2])
    return value, (at_high * tangents[1] - at_low * tangents[0]) / (1 + _FADE)


@jax.custom_jvp
def _log_mass(low: jax.Array, high: jax.Array, needed: Any) -> jax.Array:
    """Of a standard normal in an interval, however far out."""

    def compute(low: jax.Array, high: jax.Array) -> jax.Array:
        near, far = _log_upper_tail(jnp.maximum(low, -high)), _log_upper_tail(jnp.maximum(high, -low))
        return near + jnp.log(-jnp.expm1(jnp.minimum(far - near, -1e-3)))

    return _if_needed(needed, compute, low, high)


@_log_mass.defjvp
def _log_mass_derivative(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    value = _log_mass(*primals)
    # Very far out, the exponent is the difference of two huge numbers, and rounding must not inflate it.
    at_low, at_high = (
        jnp.minimum(jnp.exp(-end * end / 2 - value - _LOG_ROOT_TWO_PI), jnp.abs(end) + 2 / _NARROW)
        for end in primals[:2]
    )
    return value, at_high * tangents[1] - at_low * tangents[0]


class TruncatedMixture(NamedTuple):
    """The density is the sum over components of ``exp(log_height)·N(mean, sd²)``."""

    log_height: jax.Array
    mean: jax.Array
    log_sd: jax.Array

    @classmethod
    def from_outputs(cls, outputs: jax.Array, centre: Any = 0.0, log_scale: Any = 0.0) -> TruncatedMixture:
        """Read a network's outputs as a mixture on the whole line, then shift and stretch it."""
        logits, mean, log_sd = jnp.split(outputs, 3, axis=-2)
        count = mean.shape[-2]
        # Components that start alike stay alike for long.
        mean = mean + (2 * jnp.arange(count)[:, None] + 1 - count) / count
        mean = centre + mean * jnp.exp(clip(log_scale, *_LOG_SD_RANGE))
        return cls(jax.nn.log_softmax(logits, -2), mean, clip(log_sd + log_scale - 0.25, *_LOG_SD_RANGE))

    def _standard(self, value: jax.Array) -> jax.Array:
        return (value[..., None, :] - self.mean) * jnp.exp(-self.log_sd)

    def within(self, low: jax.Array, high: jax.Array, needed: Any = True) -> TruncatedMixture:
        """Raise each component so that it keeps its share between these ends, unless it lies far outside."""
        divisor = _log_divisor(self._standard(low), self._standard(high), needed)
        return self._replace(log_height=self.log_height - divisor)

    def log_prob(self, value: jax.Array) -> jax.Array:
        """The log-density of values that lie in the interval."""
        each = self.log_height - self.log_sd - self._standard(value) ** 2 / 2
        return jax.nn.logsumexp(each, axis=-2) - _LOG_ROOT_TWO_PI

    def log_mass(self, value: jax.Array, below: jax.Array, above: jax.Array, needed: Any = True) -> jax.Array:
        """The log-probability of the interval that reaches this far on each side of a value."""
        value, below, above = (a[..., None, :] for a in (value, below, above))
        precision = jnp.exp(-self.log_sd)
        low, high = (value - self.mean - below) * precision, (value - self.mean + above) * precision
        width = (below + above) * precision
        # Across a narrow interval the two tail areas cancel, but the density is nearly flat.
        narrow = width < _NARROW
        flat = jnp.log(width) - (low + high) ** 2 / 8 - _LOG_ROOT_TWO_PI
        return jax.nn.logsumexp(
            self.log_height + jnp.where(narrow, flat, _log_mass(low, high, needed)), axis=-2
        )

    def draw(self, uniforms: jax.Array, low: jax.Array, high: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Turn two uniforms into a draw between ``low`` and ``high``. Also returns the log-mass there."""
        value, log_mass = self._draw(uniforms, *_tails(self._standard(low), self._standard(high)))
        return jnp.clip(value, low, high), log_mass

    def draw_anywhere(self, uniforms: jax.Array) -> tuple[jax.Array, jax.Array]:
        """`draw` on the whole line, which needs no tail areas."""
        ones = jnp.ones_like(self.mean)
        return self._draw(uniforms, ones, ones, 0 * ones)

    def _draw(
        self, uniforms: jax.Array, sign: jax.Array, near: jax.Array, far: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        masses = jnp.exp(self.log_height) * jnp.maximum(near - far, 0.0)
        cumulative = dot(jnp.tri(len(masses)), masses)
        chosen = jnp.sum(cumulative[:-1] < uniforms[0] * cumulative[-1], 0, keepdims=True)
        sign, near, far, mean, log_sd = (
            jnp.take_along_axis(each, chosen, 0, mode="clip")[0]
            for each in (sign, near, far, self.mean, self.log_sd)
        )
        step = sign * jnp.exp(log_sd) * jnp.clip(ndtri(far + uniforms[1] * (near - far)), -15.0, 15.0)
        return mean - step, jnp.log(cumulative[-1])
