"""Sequential Monte Carlo (Del Moral, Doucet and Jasra 2006), for posteriors with several modes.

Particles pass from the prior to the posterior as the likelihood's power rises from 0 to 1. They live on
two islands, and each island moves by a Gaussian mixture fitted to the other: a mixture fitted to the
points that it moves would draw them together. No step needs a gradient.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxsbi.arrays import as_float
from jaxsbi.inference.blobs import Blobs
from jaxsbi.inference.weighted import Tally, resample

type Target = Callable[[jax.Array], tuple[jax.Array, jax.Array]]
"""Maps rows of unconstrained points to their log-priors and log-likelihoods."""

_RISES = 2.0 ** (-np.arange(160) / 3)  # as shares of the way that is left
_KEPT = 0.3  # the effective share of the particles after a rise
_MEMORY, _FINAL_MEMORY = 0.3, 0.04
_MOVES_PER_FIT = 8
_MOST_MOVES = 200  # at one power
_MOST_RISES = 200
_SETTLED, _MOST_RESTARTS = 4.5, 12  # the first in standard errors
_ENOUGH_LEAPS = 200  # effective ones, to beat the product of the rises as an estimate of the evidence


class TemperingInfo(struct.PyTreeNode):
    """How sampling went.

    Attributes:
        converged: The power reached 1, the particles kept moving, and the two islands agree.
        log_evidence: The log of the likelihood's mean over the prior.
        evaluations: How many values of θ were tried.
    """

    converged: jax.Array
    log_evidence: jax.Array
    evaluations: jax.Array


class _Particles(struct.PyTreeNode):
    points: jax.Array  # (2, count, dim)
    log_prior: jax.Array
    log_likelihood: jax.Array


class _State(struct.PyTreeNode):
    particles: _Particles
    power: jax.Array
    log_evidence: jax.Array  # of each island
    step: jax.Array
    leap_share: jax.Array
    memory: jax.Array  # about the correlation of each particle with where it was resampled
    moves: jax.Array
    deadline: jax.Array
    began_at: jax.Array  # the mean of the points when they were resampled
    leaps: Tally  # at full power, they are an importance sample of the evidence

    @property
    def is_mixed(self) -> jax.Array:
        return (self.memory.mean() <= jnp.where(self.power < 1, _MEMORY, _FINAL_MEMORY)) | (
            self.moves >= self.deadline
        )


def _evaluate(target: Target, points: jax.Array) -> _Particles:
    values = jnp.stack(target(points.reshape(-1, points.shape[-1]))).reshape(2, *points.shape[:2])
    return _Particles(points, *jnp.where(jnp.isfinite(values).all(0), values, -jnp.inf))


def _heat(key: jax.Array, state: _State) -> _State:
    """Raise the power as far as leaves enough particles effective, and resample them."""
    values = state.particles.log_likelihood
    alive, best = values > -jnp.inf, values.max()
    rises = (1 - state.power) * as_float(_RISES)
    weights = jnp.where(alive, jnp.exp(rises[:, None, None] * (values - best)), 0.0)
    enough = weights.sum((1, 2)) ** 2 >= _KEPT * alive.sum() * (weights**2).sum((1, 2))
    index = enough.at[-1].set(True).argmax()
    chosen = jax.vmap(lambda key, weights: resample(key, weights, len(weights)))(
        jax.random.split(key), weights[index]
    )
    particles = jax.tree.map(lambda leaf: leaf[np.arange(2)[:, None], chosen], state.particles)
    return state.replace(
        particles=particles,
        power=jnp.where(index == 0, 1.0, state.power + rises[index]),
        memory=jnp.ones_like(state.memory),
        deadline=state.moves + _MOST_MOVES,
        began_at=particles.points.mean((0, 1)),
        leaps=Tally.empty(),
        log_evidence=state.log_evidence + jnp.log(weights[index].mean(1)) + rises[index] * best,
    )


def _sweep(key: jax.Array, target: Target, state: _State) -> _State:
    """A few Metropolis-Hastings moves. Particles that stick are reached by the next fit of the mixture."""
    blobs = jax.vmap(functools.partial(Blobs.fit, generous=True))(state.particles.points[::-1])
    last = state.moves + _MOVES_PER_FIT

    def log_weight(particles: _Particles) -> jax.Array:
        outline = jax.vmap(Blobs.log_prob)(blobs, particles.points)
        return particles.log_prior + state.power * particles.log_likelihood - outline

    def move(state: _State) -> _State:
        keys, old = jax.random.split(jax.random.fold_in(key, state.moves), 3), state.particles
        kind, luck = jax.random.uniform(keys[2], (2, *state.memory.shape))
        leaps = kind < state.leap_share
        new = _evaluate(
            target, jax.vmap(Blobs.move, (0, 0, 0, None, 0))(blobs, keys[:2], old.points, state.step, leaps)
        )
        accepted = jnp.log(luck) < log_weight(new) - log_weight(old)
        leapt, stepped = (jnp.sum(accepted & some) / jnp.maximum(some.sum(), 1) for some in (leaps, ~leaps))
        return state.replace(
            particles=jax.tree.map(
                lambda a, b: jnp.where(accepted.reshape(a.shape[:2] + (1,) * (a.ndim - 2)), a, b), new, old
            ),
            memory=state.memory * jnp.where(accepted, ~leaps * jnp.sqrt(1 - state.step**2), 1.0),
            step=jnp.clip(state.step * jnp.exp(2 * (stepped - 0.3)), 1e-3, 1.0),
            leap_share=jnp.clip(4 * leapt, 0.1, 0.9),
            moves=state.moves + 1,
            leaps=state.leaps.add(log_weight(new).ravel(), leaps.ravel() & (state.power == 1)),
        )

    return jax.lax.while_loop(lambda state: ~state.is_mixed & (state.moves < last), move, state)


def _shift(difference: jax.Array, points: jax.Array) -> jax.Array:
    """The largest entry, in sd of the points."""
    deviations = points - points.mean((0, 1))
    unit = jnp.abs(deviations).max((0, 1))  # squares must not overflow
    return jnp.max(jnp.abs(difference) / unit / (deviations / unit).std((0, 1)))


def temper(key: jax.Array, target: Target, start: jax.Array, n: int) -> tuple[jax.Array, TemperingInfo]:
    """n points of the posterior, from an even number of draws of the prior."""
    (size, dim), sweeps = start.shape, -(-n // len(start))
    particles, zero = _evaluate(target, start.reshape(2, -1, dim)), jnp.zeros((), int)
    memory = jnp.ones((2, size // 2))
    first = _State(
        particles,
        jnp.zeros(()),
        jnp.zeros(2),
        as_float(0.7),
        as_float(0.9),
        memory,
        zero,
        zero,
        jnp.zeros(dim),
        Tally.empty(),
    )

    def stage(carry: tuple) -> tuple:
        state, kept, filled, rises, restarts = carry
        heat_key, sweep_key = jax.random.split(jax.random.fold_in(key, state.moves))
        rises += state.is_mixed
        state = _sweep(
            sweep_key, target, jax.lax.cond(state.is_mixed, _heat, lambda _, same: same, heat_key, state)
        )
        # A mode that is still gaining particles moves their mean. Draws from before it settles are dropped.
        points, is_done = state.particles.points, state.is_mixed & (state.power == 1)
        drifts = (_shift(points.mean((0, 1)) - state.began_at, points) > _SETTLED / size**0.5) & (
            restarts < _MOST_RESTARTS
        )
        kept, filled = kept.at[filled].set(points), jnp.where(is_done, (filled + 1) * ~drifts, filled)
        return state, kept, filled, rises, restarts + (is_done & drifts)

    state, kept, filled, _, restarts = jax.lax.while_loop(
        lambda carry: (
            (carry[2] < sweeps)
            & (carry[3] < _MOST_RISES + _MOST_RESTARTS * sweeps)
            & jnp.isfinite(carry[0].log_evidence).all()
        ),
        stage,
        (first, jnp.zeros((sweeps, *particles.points.shape)), zero, zero, zero),
    )
    points, finished = state.particles.points, (filled == sweeps) & jnp.isfinite(state.log_evidence).all()
    agree = (_shift(points[0].mean(0) - points[1].mean(0), points) < 0.1 + 13 / size**0.5) & (
        restarts < _MOST_RESTARTS
    )
    info = TemperingInfo(
        finished & agree & (state.memory.mean() < _MEMORY),
        jnp.where(
            state.leaps.ess > _ENOUGH_LEAPS,
            state.leaps.log_sum - jnp.log(state.leaps.count),
            jax.nn.logsumexp(state.log_evidence, b=0.5),
        ),
        (state.moves + 1) * size,
    )
    return jnp.where(finished, kept.swapaxes(1, 2).reshape(-1, dim)[:n], jnp.nan), info
