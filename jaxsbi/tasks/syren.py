"""The syren-new emulator of the matter power spectrum. k is in h/Mpc, and P in (Mpc/h)³.

Formulas and coefficients are those of Sui et al. 2025 (arXiv:2410.14623) and Bartlett et al. 2024
(arXiv:2311.15865), as published in symbolic_pofk. They were fitted for 0.009 ≤ k ≤ 9 and the ranges
below, and are not clipped outside them. Space is flat. All arguments broadcast.

    As   1.7 to 2.5     10⁹ times the primordial amplitude
    Om   0.24 to 0.40   matter density
    Ob   0.04 to 0.06   baryon density
    h    0.61 to 0.73   H₀ / (100 km/s/Mpc)
    ns   0.92 to 1.00   tilt
    mnu  0 to 0.15      sum of the neutrino masses, in eV
    w0   −1.3 to −0.7   dark energy, with w = w0 + wa·(1 − a)
    wa   −0.7 to 0.5
    a    0.25 to 1      scale factor
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsbi.arrays import as_float
from jaxsbi.compiling import jit

# fmt: off
_BARYONS = (
    0.05448654, 0.00379, 0.0396711937097927, 0.127733431568858, 1.35,
    4.053543862744234, 0.0008084539054750851, 1.8852431049189666, 0.11418372931475675, 3.798,
    14.909, 5.56, 15.8274343004709, 0.0230755621512691, 0.86531976,
    0.8425442636372944, 4.553956, 5.117, 70.023424, 0.01107,
    5.35, 6.421, 134.309, 5.324, 21.532,
    4.742, 16.687225, 3.078, 16.987, 0.05881491,
    0.0006864690561825617, 195.498, 0.0038454457516892, 0.276696018851544, 7.385,
    12.3960625361899, 0.0134114370723638,
)
_GROWTH = (
    0.8545, 0.394, 0.7294, 0.5347, 0.4662, 4.6669, 0.4136, 1.4769, 0.5959, 0.4553,
    0.0799, 5.8311, 5.8014, 6.7085, 0.3445, 1.2498, 0.3756, 0.2136,
)
_EXTENSIONS = (
    0.2841, 0.1679, 0.0534, 0.0024, 0.1183, 0.3971, 0.0985, 0.0009, 0.1258, 0.2476,
    0.1841, 0.0316, 0.1385, 0.2825, 0.8098, 0.019, 0.1376, 0.3733,
)
_SIGMA8 = (
    0.0187, 2.4891, 12.9495, 0.7527, 2.3685, 1.5062, 1.3057, 0.0885, 0.1471, 3.4982,
    0.006, 19.2779, 11.1463, 1.5433, 7.0578, 2.0564,
)
_NONLINEAR = (
    0.2107, 0.0035, 0.0667, 0.0442, 1.2809, 0.2287, 0.1122, 4.3318, 1.1857, 3.3117,
    14.2829, 0.9039, 0.0749, 0.0741, 0.1277, 27.6818, 24.8736, 0.6264, 0.3035, 0.6069,
    0.7882, 0.4811, 1.4326, 1.8971, 0.0271, 0.9635, 0.0264, 22.9213, 71.1658, 0.0371,
    0.0099, 210.3925, 0.2555,
)
_OFFSET = (0.5787, 2.3485, 27.3829, 16.4236, 97.3766, 90.9764, 11.2046, 2447.2, 11376.93)
# fmt: on

_CMB_SQUARED = (2.7255 / 2.7) ** 2
_LN10 = math.log(10)


class Cosmology(NamedTuple):
    """The keywords of this module's functions."""

    As: Any
    Om: Any
    Ob: Any
    h: Any
    ns: Any
    mnu: Any = 0.0
    w0: Any = -1.0
    wa: Any = 0.0
    a: Any = 1.0


def linear_power(k: Any, **cosmology: Any) -> jax.Array:
    """The linear spectrum. As, Om, Ob, h and ns are required; the rest default to ΛCDM today."""
    return _linear_power(as_float(k), _read(cosmology))


def nonlinear_power(k: Any, **cosmology: Any) -> jax.Array:
    """The non-linear spectrum, with the keywords of `linear_power`."""
    return _nonlinear_power(as_float(k), _read(cosmology))


def sigma8(**cosmology: Any) -> jax.Array:
    """σ₈ today, whatever ``a`` is, with the keywords of `linear_power`."""
    return _sigma8(_read(cosmology))


def _read(cosmology: dict[str, Any]) -> Cosmology:
    given = Cosmology(**cosmology)
    massless = isinstance(given.mnu, int | float) and given.mnu == 0
    # None tells the compiled formulas to leave the neutrinos out.
    return Cosmology(*map(as_float, given))._replace(**({"mnu": None} if massless else {}))


def _mass(p: Cosmology) -> Any:
    return 0.0 if p.mnu is None else p.mnu


def _power(base: Any, exponent: Any) -> jax.Array:
    """Several times faster than ``**`` on a CPU, where exp and log are vectorised."""
    return jnp.exp(exponent * jnp.log(base))


def _log_without_wiggles(k: jax.Array, p: Cosmology) -> jax.Array:
    """Eisenstein and Hu's spectrum."""
    matter, share = p.Om * p.h**2, p.Ob / p.Om
    horizon = 44.5 * jnp.log(9.83 / matter) / jnp.sqrt(1 + 10 * (p.Ob * p.h**2) ** 0.75)
    alpha = 1 - 0.328 * jnp.log(431 * matter) * share + 0.38 * jnp.log(22.3 * matter) * share**2
    q = k * _CMB_SQUARED / (p.Om * p.h * (alpha + (1 - alpha) / (1 + (0.43 * k * p.h * horizon) ** 4)))
    logarithm = jnp.log(2 * math.e + 1.8 * q)
    transfer = logarithm / (logarithm + q**2 * (14.2 + 731 / (1 + 62.5 * q)))
    amplitude = 2e-9 * math.pi**2 * (0.4 * 2998**2) ** 2 * p.As / p.Om**2
    return jnp.log(amplitude * k * transfer**2) + (p.ns - 1) * (jnp.log(k) + jnp.log(p.h / 0.05))


def _log_growth(k: jax.Array, p: Cosmology) -> jax.Array:
    """ln D, where D tends to a at early times."""
    dark = (1 - p.Om) * p.a ** (-3 * (p.w0 + p.wa)) * jnp.exp(-3 * p.wa * (1 - p.a))
    share = p.Om / (p.Om + dark)
    plain = jnp.log(2.5 * p.a * share / (share ** (4 / 7) - 1 + share + (1 + share / 2) * (71 - share) / 70))
    if p.mnu is None:
        return plain
    # In logarithms, since the free-streaming term passes 1e30 as the mass vanishes.
    matter = p.Om * p.h**2
    early, neutrinos = plain + jnp.log1p(25000 * matter / _CMB_SQUARED**2), (p.mnu + 1e-10) / (93.14 * matter)
    power, log_share = 6 * neutrinos / (5 + jnp.sqrt(25 - 24 * neutrinos)), jnp.log(neutrinos)
    streaming = jnp.log(17.2 * (3 * k * p.h * _CMB_SQUARED / matter) ** 2) - log_share
    streaming = streaming + jnp.logaddexp(0.0, math.log(0.488) - 7 / 6 * log_share)
    mixed = jnp.logaddexp(0.7 * jnp.log1p(-neutrinos) / power, 0.7 * (early - jnp.logaddexp(0.0, streaming)))
    return plain + power * (mixed / 0.7 - early)


def _log_baryon_features(k: jax.Array, p: Cosmology) -> jax.Array:
    b, Om, Ob, h = _BARYONS, p.Om, p.Ob, p.h
    first = b[8] * (b[5] * k - Ob) / jnp.sqrt(b[6] + (Ob - b[7] * k) ** 2) * _power(b[9] * k, -b[10] * k)
    first = first * jnp.cos(b[11] * Om - b[12] * k / jnp.sqrt(b[13] + Ob**2))
    second = (
        b[14]
        * (b[15] * k / jnp.sqrt(1 + b[16] * k**2) - Om)
        * jnp.cos(b[17] * h / jnp.sqrt(1 + b[18] * k**2))
    )
    third = b[19] * (b[20] * Om + b[21] * h - jnp.log(b[22] * k) + _power(b[23] * k, -b[24] * k))
    third = third * jnp.cos(b[25] / jnp.sqrt(1 + b[26] * k**2))
    fourth = b[29] * k - b[30] * jnp.log(b[31] * k) / jnp.sqrt(b[32] + (Om - b[33] * h) ** 2)
    fourth = (
        fourth * _power(b[27] * k, -b[28] * k) * jnp.cos(b[34] * Om - b[35] * k / jnp.sqrt(b[36] + Ob**2))
    )
    strength = _power(b[2] * Ob / jnp.sqrt(b[3] + h**2), b[4] * Om)
    return b[0] * h - b[1] + strength * (first - second) + third + fourth


def _log_growth_correction(p: Cosmology) -> jax.Array:
    d, Om, w0, wa, a = _GROWTH, p.Om, p.w0, p.wa, p.a
    first = 1 / (d[1] * a + d[2] + (d[3] * Om - d[4] * a) * jnp.log(-d[5] * w0 - d[6] * wa))
    divisor = d[12] - d[11] * a + d[13] * (d[14] * Om + d[15] * a - 1) * (d[16] * w0 + d[17] * wa + 1)
    second = (d[7] * Om - d[8] * a + jnp.log(-d[9] * w0 - d[10] * wa)) / divisor
    return jnp.log1p((1 - a) * (d[0] - first - second))


def _log_extension_correction(k: jax.Array, p: Cosmology) -> jax.Array:
    """For neutrinos and dark energy. It is not quite zero for ΛCDM."""
    e, h, w0, wa, mnu = _EXTENSIONS, p.h, p.w0, p.wa, _mass(p)
    total = -e[0] * h - e[1] * w0 - e[4] * h / (e[5] * h + mnu)
    if p.mnu is not None:
        total = total + mnu * (
            e[6] / (h * jnp.sqrt(e[7] + (e[8] * p.Om + k) ** 2)) - e[2] / jnp.sqrt(e[3] + k**2)
        )
    dark = e[9] * p.Ob - e[10] * w0 - e[11] * wa + (e[12] * w0 + e[13]) / (e[14] * wa + w0)
    return _LN10 / 10 * (total + dark / jnp.sqrt(e[15] + (p.Om + e[16] * jnp.log(-e[17] * w0)) ** 2))


def _log_linear_power(k: jax.Array, p: Cosmology) -> jax.Array:
    corrections = _log_baryon_features(k, p) + _log_growth_correction(p) + _log_extension_correction(k, p)
    return _log_without_wiggles(k, p) + (2 * _log_growth(k, p) + corrections)


def log_nonlinear_power(k: jax.Array, p: Cosmology) -> jax.Array:
    """ln P, with no conversion of the arguments. A mass of None stands for zero."""
    g, u, Om, ns, a = _NONLINEAR, _OFFSET, p.Om, p.ns, p.a
    log_linear = _log_linear_power(k, p)
    x = log_linear / _LN10
    first = _power(g[4] * _power(k, -g[5]) - g[6] * x, g[7] * x + g[8] * p.wa + g[9] * p.w0 - g[10])
    first = first + _power(g[11] * _power(k, g[12]) + g[13] * x - g[14] * Om, g[15] * a - g[16] * ns)
    second = _power(g[24] * x + g[25] * _power(k, g[26]), g[27] * a - g[28] * ns)
    second = second + g[20] * Om + g[21] * k + g[22] * ns - g[23]
    boost = g[0] * k * _power(g[1] * k, g[2] * Om - g[3] * p.As) / first
    boost = boost + k * (g[17] * a - g[18] * x + g[19]) / second
    boost = boost - g[29] * k - _power(g[30] * k, _power(g[31] * k, -g[32] * a))
    ripple = u[0] + (u[1] * k - jnp.cos(u[3] * jnp.cos(u[2] * k))) * jnp.cos(u[4] * k) + jnp.cos(u[5] * k)
    return log_linear + _LN10 * (boost - ripple / (u[8] * k - u[7] * jnp.log(u[6] * k)))


@jit
def _linear_power(k: jax.Array, p: Cosmology) -> jax.Array:
    return jnp.exp(_log_linear_power(k, p))


@jit
def _nonlinear_power(k: jax.Array, p: Cosmology) -> jax.Array:
    return jnp.exp(log_nonlinear_power(k, p))


@jit
def _sigma8(p: Cosmology) -> jax.Array:
    c, Om, Ob, ns, mnu = _SIGMA8, p.Om, p.Ob, p.ns, _mass(p)
    first = c[0] * (c[2] * Om - c[1] * Ob + jnp.log(-c[3] * p.w0 + jnp.log(-c[4] * p.w0 - c[5] * p.wa)))
    second = c[6] * Om + c[7] * mnu + c[8] * ns - jnp.log(c[9] * Om - c[10] * p.wa)
    rest = (c[11] * Ob - c[12] * Om - ns) * (ns - c[13] * Om - c[14] * p.h + c[15] * mnu)
    return jnp.sqrt(p.As) * first * second * rest
