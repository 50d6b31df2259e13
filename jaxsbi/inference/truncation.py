"""The prior, cut to where a posterior has its mass (Deistler, Gonçalves and Macke 2022).

Each cut is a level set of a Gaussian mixture fitted to the posterior's draws. Cuts accumulate, so inside
the latest region every earlier round's proposal is proportional to the prior, and needs no correction.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxsbi.arrays import Shape, Tree, as_columns, require_key
from jaxsbi.compiling import jit
from jaxsbi.inference import weighted
from jaxsbi.inference.blobs import Blobs
from jaxsbi.inference.coordinates import Coordinates, Region
from jaxsbi.inference.posterior import Posterior
from jaxsbi.inference.tempering import temper
from jaxsbi.layout import Layout
from jaxsbi.proposals.laws import Law

MOST_PARAMETERS = 64
_DRAWS = 2**15
_OUTLINED = 4096
_ROOM = 4  # cuts are padded to a multiple of this, so that rounds share their compiled programs
_STEEPNESS = 100.0  # of the soft wall that particles are tempered into


class Truncated(Law, struct.PyTreeNode):
    """A prior, renormalised within every one of some regions."""

    prior: Law
    region: Region
    cuts: Blobs  # stacked
    levels: jax.Array  # the lowest log-density that each cut keeps; minus infinity if it is unused
    outline: Blobs  # of this law, to propose its draws from
    log_mass: jax.Array

    @property
    def factors(self) -> Tree:
        return self.prior.factors

    @property
    def can_be_prior(self) -> bool:
        return True

    @property
    def joint(self) -> Any:
        return self.prior.joint

    @property
    def uncut(self) -> Law:
        return self.prior

    def bounds(self) -> tuple[Tree, Tree]:
        return self.prior.bounds()

    def expand(self, like: Tree) -> Truncated:
        return self

    def shortfall(self, points: jax.Array) -> jax.Array:
        """How far unconstrained points fall below the level of the strictest cut."""
        return jax.vmap(lambda cut, level: level - cut.log_prob(points))(self.cuts, self.levels).max(0)

    def propose(self, key: jax.Array, n: int) -> tuple[jax.Array, jax.Array]:
        points = self.outline.sample(key, n)
        theta, log_prior = self.region.under(self.prior, points)
        # Judged by θ as it is stored, so that rounding cannot put a draw outside.
        inside = self.shortfall(jax.vmap(self.region.unconstrain)(theta)) < -1e-3
        return theta, jnp.where(inside, log_prior - self.outline.log_prob(points), -jnp.inf)

    def sample(self, key: jax.Array, sample_shape: Shape = ()) -> Tree:
        draws = _draw(self, key, math.prod(sample_shape))
        return self.region.coordinates.layout.unflatten(draws.reshape(*sample_shape, -1))

    def log_density(self, theta: Tree) -> jax.Array:
        inside = self.shortfall(jax.lax.stop_gradient(self.region.unconstrain(as_columns(theta, 0)))) <= 0
        return jnp.where(inside, self.prior.log_density(theta) - self.log_mass, -jnp.inf)


@functools.partial(jit, static_argnames="n")
def _draw(law: Truncated, key: jax.Array, n: int) -> jax.Array:
    return weighted.draw(key, law.propose, n, law.region.coordinates.layout.size)


def require_truncatable(size: int, tail: float) -> None:
    if size > MOST_PARAMETERS:
        raise ValueError(f"Truncation takes at most {MOST_PARAMETERS} parameters, but there are {size}.")
    if not 1e-4 <= tail < 0.5:
        raise ValueError(f"tail must be at least 0.0001 and below 0.5; got {tail}.")


def truncate(key: jax.Array, posterior: Posterior, x: Any, *, tail: float = 1e-4) -> Truncated:
    """The prior, cut to a region that holds all but ``tail`` of the posterior at one observation."""
    require_key(key)
    layout, prior = posterior.theta_layout, posterior.conditional.correction.prior
    require_truncatable(layout.size, tail)
    if prior is None:
        raise ValueError("Truncation needs the prior's density. Pass it to fit as prior=...")
    if posterior.observe(x).ndim > 1:
        raise ValueError("Truncation is for one observation, but x is a batch.")
    draw_key, key = jax.random.split(key)
    region, cut, level = _cut(prior.uncut, as_columns(posterior.sample(draw_key, x, _DRAWS)), tail, layout)
    cuts = jax.tree.map(lambda leaf: jnp.stack([leaf] * _ROOM), cut)
    levels = jnp.full(_ROOM, -jnp.inf).at[0].set(level)
    if isinstance(prior, Truncated):
        has_room = prior.levels[-1] == -jnp.inf
        kept = slice(-1 if has_room else None)
        cuts, levels = jax.tree.map(
            lambda new, old: jnp.concatenate([new[:1], old[kept], new[1 : 1 if has_room else None]]),
            (cuts, levels),
            (prior.cuts, prior.levels),
        )
    return _outlined(key, Truncated(prior.uncut, region, cuts, levels, cut, jnp.zeros(())))


@functools.partial(jit, static_argnames="layout")
def _cut(prior: Law, draws: jax.Array, tail: float, layout: Layout) -> tuple[Region, Blobs, jax.Array]:
    region = Region.of(Coordinates.of(layout, prior), prior)
    points = jax.vmap(region.unconstrain)(draws)
    cut = Blobs.fit(points[:_OUTLINED])
    return region, cut, jnp.quantile(cut.log_prob(points[_OUTLINED:]), tail)


@jit
def _outlined(key: jax.Array, law: Truncated) -> Truncated:
    """The region can hold a billionth of the prior, so plain rejection would never find it."""
    start_key, key = jax.random.split(key)

    def target(points: jax.Array) -> tuple[jax.Array, jax.Array]:
        return law.region.under(law.prior, points)[1], -_STEEPNESS * jnp.maximum(law.shortfall(points), 0.0)

    start = jax.vmap(law.region.unconstrain)(as_columns(law.prior.sample(start_key, (_OUTLINED,))))
    law = law.replace(outline=Blobs.fit(temper(key, target, start, _OUTLINED)[0]))
    return law.replace(log_mass=weighted.log_mean_weight(law.propose))
