"""Whether ranks are uniform, by a simultaneous band around their ECDF (Säilynoja, Bürkner and Vehtari 2022).

The statistic is the smallest two-sided binomial tail probability along the ECDF. Its null distribution
depends on the number of cases alone, so it is simulated once, on the host.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from scipy.special import bdtr, bdtrc

from jaxsbi.arrays import is_traced

MIN_CASES = 10
_LEVELS = (
    1 - np.cos(np.pi * np.arange(1, 48) / 48)
) / 2  # denser in the tails, where a narrow posterior shows
_NULL_DRAWS = 20_000
_OUTSIDE_BAND = 0.05


class Calibration(struct.PyTreeNode):
    """Ranks of the truth among posterior draws, and how far they are from uniform.

    Attributes:
        ranks: ``(cases, *curves)``, between 0 and 1, with ties broken at random.
        levels: Where the ECDF is read.
        ecdf: ``(*curves, levels)``. For `tarp` and `expected_coverage`, the coverage at each level.
        band: ``(2, levels)``. An exact posterior's ECDF stays wholly inside it 95% of the time.
        p_values: Of each curve.
        p_value: Of all curves together, by Šidák's correction.
    """

    ranks: jax.Array
    levels: Any
    ecdf: jax.Array
    band: Any
    p_values: jax.Array
    p_value: jax.Array


class _Null(NamedTuple):
    tails: np.ndarray  # (levels, cases + 1)
    statistics: np.ndarray  # sorted
    band: np.ndarray


@functools.lru_cache(maxsize=16)
def _null(cases: int) -> _Null:
    counts, levels = np.arange(cases + 1), _LEVELS[:, None]
    tails = (2 * np.minimum(bdtr(counts, cases, levels), bdtrc(counts - 1, cases, levels))).astype(np.float32)
    drawn = (
        np.random.default_rng(0).multinomial(cases, np.diff([0, *_LEVELS, 1]), _NULL_DRAWS).cumsum(1)[:, :-1]
    )
    statistics = np.sort(tails[np.arange(len(_LEVELS)), drawn].min(1))
    inside = tails >= statistics[int(_OUTSIDE_BAND * _NULL_DRAWS)]
    return _Null(tails, statistics, np.stack([inside.argmax(1), cases - inside[:, ::-1].argmax(1)]) / cases)


def uniformity(ranks: Any) -> Calibration:
    """Test ranks of shape ``(cases, *curves)``, which must be continuous and uniform under the null."""
    if len(ranks) < MIN_CASES:
        raise ValueError(f"A calibration test needs {MIN_CASES} or more cases; got {len(ranks)}.")
    # Known ranks stay on the host, so that a new number of cases compiles nothing.
    xp: Any = jnp if is_traced(ranks) else np
    ranks, null = xp.asarray(ranks), _null(len(ranks))
    counts = (ranks[..., None] <= _LEVELS).sum(0)
    statistics = xp.asarray(null.tails)[np.arange(len(_LEVELS)), counts].min(-1)
    simulated = (xp.searchsorted(null.statistics, statistics, side="right") + 1) / (_NULL_DRAWS + 1)
    # Beyond the simulation's reach, Bonferroni's bound takes over.
    p_values = xp.where(xp.isnan(ranks).any(0), np.nan, xp.minimum(simulated, len(_LEVELS) * statistics))
    return Calibration(
        ranks, _LEVELS, counts / len(ranks), null.band, p_values, _sidak(p_values.min(), p_values.size)
    )


def _sidak(smallest: Any, tests: int) -> Any:
    """The chance that the smallest of so many p-values is this small. Correlated tests make it cautious."""
    xp: Any = jnp if is_traced(smallest) else np
    return -xp.expm1(tests * xp.log1p(-xp.minimum(smallest, 1 - 1e-7)))


def rank_span(draws: jax.Array, truth: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Where the truth's place among draws on the first axis begins, and its width with any ties, out of 1."""
    below = jnp.where(jnp.isnan(truth) | jnp.isnan(draws).any(0), jnp.nan, (draws < truth).sum(0))
    return below / (len(draws) + 1), (1 + (draws == truth).sum(0)) / (len(draws) + 1)


def ranks_in(key: jax.Array, span: tuple[jax.Array, jax.Array]) -> jax.Array:
    """A random point of each `rank_span`. It is exactly uniform if truth and draws are exchangeable."""
    return span[0] + span[1] * jax.random.uniform(key, span[0].shape)
