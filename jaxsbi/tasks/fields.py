"""Random fields given their own settings. Drawing a field is drawing from the exact posterior."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsbi.arrays import as_count, as_float
from jaxsbi.tasks.task import Study, simulated_study


def _frequencies(side: int) -> jax.Array:
    """In cycles a pixel, for a real FFT."""
    return as_float(np.hypot(np.fft.fftfreq(side)[:, None], np.fft.rfftfreq(side)))


def _coloured_noise(key: jax.Array, side: int, variances: jax.Array) -> jax.Array:
    return jnp.fft.irfft2(
        jnp.sqrt(variances) * jnp.fft.rfft2(jax.random.normal(key, (side, side))), (side, side)
    )


def _study(
    means: list[float], sds: list[float], draw_field: Callable[[jax.Array, jax.Array], jax.Array]
) -> Study:
    def draw_pair(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        settings_key, field_key = jax.random.split(key)
        x = as_float(means) + as_float(sds) * jax.random.normal(settings_key, (len(means),))
        return draw_field(field_key, x), x

    def reference(key: jax.Array, x: Any, n: int) -> jax.Array:
        return jax.vmap(draw_field, (0, None))(jax.random.split(key, n), as_float(x))

    return simulated_study(draw_pair, reference)


def random_field(side: int = 32) -> Study:
    """The periodic Gaussian field of Kühmichel et al. x is (log σ, α), and the power is σ²·(αf)^−α."""
    side = as_count(side, "side")

    def draw_field(key: jax.Array, x: jax.Array) -> jax.Array:
        k = (jnp.abs(x[1]) + 1e-7) * _frequencies(side)
        power = jnp.where(k > 0, jnp.exp(2 * x[0]) * jnp.where(k > 0, k, 1.0) ** -x[1], 0.0)
        return _coloured_noise(key, side, power / side**2)

    return _study([0.0, 3.0], [0.3, 0.5], draw_field)


def ring_field(side: int = 24) -> Study:
    """A Gaussian field whose power peaks at one wavelength, cut from a larger one so that it does not wrap.

    x is the logarithms of its amplitude and of the peak's frequency.
    """
    side = as_count(side, "side")

    def draw_field(key: jax.Array, x: jax.Array) -> jax.Array:
        peak = jnp.exp(-(((_frequencies(2 * side) * jnp.exp(-x[1]) - 1) / 0.5) ** 2) / 2)
        return _coloured_noise(key, 2 * side, jnp.exp(2 * x[0]) * (peak + 0.02))[:side, :side]

    return _study([0.0, -2.0], [0.3, 0.25], draw_field)


def lognormal_field(side: int = 32) -> Study:
    """The exponential of a smooth Gaussian field whose sd grows from left to right.

    x is the logarithms of that sd and of the correlation length in pixels.
    """
    side = as_count(side, "side")

    def draw_field(key: jax.Array, x: jax.Array) -> jax.Array:
        length = jnp.exp(x[1])
        power = 4 * np.pi * length**2 / (1 + (2 * np.pi * length * _frequencies(2 * side)) ** 2) ** 2
        return jnp.exp(
            jnp.exp(x[0]) * jnp.linspace(0.3, 1, side) * _coloured_noise(key, 2 * side, power)[:side, :side]
        )

    return _study([-0.7, 0.7], [0.2, 0.2], draw_field)
