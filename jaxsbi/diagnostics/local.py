"""The local classifier two-sample test (Linhart, Gramfort and Rodrigues 2023): is the posterior right here?

A classifier learns to tell (truth, x) from (draw, x), and is then read at the observed x. Ours is least
squares on fixed features, so the classifiers of all the permutations come from one linear solve. Under
the null, swapping the labels within any case changes nothing, which makes the p-value exact.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxsbi.arrays import as_float, dot, require_key, soft_clip
from jaxsbi.compiling import jit
from jaxsbi.diagnostics.calibration import condensed
from jaxsbi.diagnostics.draws import apply_units, as_observations, flatten_rows, read_cases

MOST_PARAMETERS = 256
_PERMUTATIONS = 999
_WAVES = 24
_NEIGHBOURS = np.array([0.25, 0.06])  # shares of the cases that the local features reach
_RIDGE = 0.5


class LocalTest(struct.PyTreeNode):
    """The local C2ST at one observation.

    Attributes:
        statistic: The mean squared distance from ½ of the classifier's probability, over the draws there.
        p_value: The share of classifiers with shuffled labels that reach it.
    """

    statistic: jax.Array
    p_value: jax.Array


def local_c2st(
    key: jax.Array, draws: Any, truth: Any, x: Any, observed: Any, observed_draws: Any
) -> LocalTest:
    """Test a posterior at one observation, from test cases drawn from the prior.

    Args:
        key: Random key.
        draws, truth, x: ``(cases, n, *theta)``, ``(cases, *theta)`` and ``(cases, *x)``. n must be 3 or more.
        observed: The observation.
        observed_draws: The posterior's draws there, as ``(any, *theta)``.
    """
    require_key(key)
    draws, truth, units = read_cases(draws, truth)
    draws, truth = draws.reshape(*draws.shape[:2], -1), truth.reshape(len(truth), -1)
    here = flatten_rows(observed_draws, "observed_draws")
    x, observed = as_observations(x, observed, "x")
    if (
        len(x) != len(truth)
        or observed.ndim != 1
        or here.shape[1] != truth.shape[1]
        or min(draws.shape[1], len(here)) < 3
    ):
        raise ValueError(
            "Expected one x a case, one observation, and 3 or more draws at each; got the flat shapes "
            f"draws {draws.shape}, x {x.shape}, observed {observed.shape} and observed_draws {here.shape}."
        )
    if truth.shape[1] > MOST_PARAMETERS:
        raise ValueError(
            f"The local C2ST takes at most {MOST_PARAMETERS} parameters. Pass a few summaries of θ."
        )
    return local_test(key, draws, truth, x, observed, apply_units(here, units), np.ones(len(x), bool))


def _scale(draws: jax.Array) -> tuple[jax.Array, jax.Array]:
    centre = draws.mean(-2)
    spread = 1.25 * jnp.abs(draws - centre[..., None, :]).mean(-2)
    return centre, jnp.where(draws.max(-2) > draws.min(-2), spread, jnp.inf)


@jit
def local_test(
    key: jax.Array,
    draws: jax.Array,
    truth: jax.Array,
    x: jax.Array,
    observed: jax.Array,
    here: jax.Array,
    used: jax.Array,
) -> LocalTest:
    (wave_key, sign_key), dim = jax.random.split(key), truth.shape[1]
    draws, truth, here = map(as_float, (draws, truth, here))
    # The first draw of each case is the truth's rival, and only the others set the scale.
    (centres, spreads), (centre, spread) = _scale(draws[:, 1:]), _scale(here)
    frequencies = jax.random.normal(wave_key, (dim, _WAVES)) * np.geomspace(1, 4, _WAVES) / dim**0.5

    def features(standard: jax.Array) -> jax.Array:
        z = soft_clip(standard, 3.0)
        phases = dot(z, frequencies)
        return jnp.concatenate(
            [z, jnp.abs(z) * 1.6, *(f(phases) * (2 * dim / _WAVES) ** 0.5 for f in (jnp.sin, jnp.cos))], -1
        )

    places = (
        condensed(jnp.concatenate([centres, centre[None]]), 32),
        condensed(jnp.concatenate([x, observed[None]]), 32),
    )
    distances = jnp.add(*(jnp.mean((place[:-1] - place[-1]) ** 2, 1) for place in places))
    reach = jnp.nanquantile(jnp.where(used, distances, jnp.nan), _NEIGHBOURS) + 1e-12
    kernels = used[:, None] * jnp.pad(
        jnp.exp(-distances[:, None] / reach), ((0, 0), (1, 0)), constant_values=1.0
    )
    differences = features((truth - centres) / spreads) - features((draws[:, 0] - centres) / spreads)
    design = (kernels[:, :, None] * differences[:, None]).reshape(len(truth), -1)
    signs = jax.random.rademacher(sign_key, (len(truth), _PERMUTATIONS + 1), design.dtype).at[:, 0].set(1)
    gram = dot(design.T, design) + _RIDGE * used.sum() * jnp.eye(design.shape[1])
    slopes = jnp.linalg.solve(gram, dot(design.T, signs)).reshape(kernels.shape[1], -1, signs.shape[1]).sum(0)
    at_observed = features((here - centre) / spread)
    at_observed -= at_observed.mean(0)
    statistics = jnp.sum(slopes * dot(dot(at_observed.T, at_observed), slopes), 0) / len(here)
    return LocalTest(
        statistics[0], jnp.where(jnp.isnan(statistics[0]), jnp.nan, jnp.mean(statistics >= statistics[0]))
    )
