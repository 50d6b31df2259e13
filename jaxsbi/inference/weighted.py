"""Draws and normalisers from a stream of weighted candidates, with bounded work.

Draws come from priority sampling (Duffield, Lund and Thorup 2007): give each candidate the priority
w/U, with U uniform, and keep the n highest. That is rejection sampling whose bound, the next
priority down, is found on the way. No candidate is used twice.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct

from jaxsbi.proposals.hypercube import open_uniform

type Propose = Callable[[jax.Array, int], tuple[jax.Array, jax.Array]]
"""Maps a key and a count to that many candidates and their log-weights."""

_PROBE = 2**15  # candidates to see before judging that the budget cannot suffice
_MOST_CLIPPED = 0.01  # the share of all weight that may exceed the bound
_MOST_BIAS = 0.005  # of self-normalised weights, which is about 1/ess − 1/count
_NORMALISER_ERROR = 0.0025
NORMALISER_ROUND = 512


class Tally(struct.PyTreeNode):
    """Running sums of weights."""

    count: jax.Array
    log_sum: jax.Array
    log_square_sum: jax.Array

    @classmethod
    def empty(cls) -> Tally:
        return cls(jnp.zeros(()), jnp.full((), -jnp.inf, float), jnp.full((), -jnp.inf, float))

    def add(self, log_weights: jax.Array, where: jax.Array | None = None) -> Tally:
        sums = jax.nn.logsumexp(jnp.stack([log_weights, 2 * log_weights]), axis=1, where=where)
        sums = jnp.logaddexp(sums, jnp.stack([self.log_sum, self.log_square_sum]))
        return Tally(self.count + (len(log_weights) if where is None else where.sum()), *sums)

    @property
    def ess(self) -> jax.Array:
        """The effective sample size, (Σw)²/Σw²."""
        return jnp.where(self.log_sum == -jnp.inf, 0.0, jnp.exp(2 * self.log_sum - self.log_square_sum))

    @property
    def relative_variance(self) -> jax.Array:
        """Of the mean weight."""
        return 1 / self.ess - 1 / self.count

    def may_reach(self, ess: float, budget: int) -> jax.Array:
        """Whether the budget has room left, and could buy this effective size at the rate so far."""
        return (self.count < budget) & ((self.count < _PROBE) | (self.ess / self.count * budget > ess))


def round_size(n: int) -> int:
    """Candidates in each round of `draw`. One round is enough where the weights are nearly equal."""
    return max(n + n // 8, 32)


def draw(key: jax.Array, propose: Propose, n: int, dim: int) -> jax.Array:
    """n draws in proportion to the weights; all NaN if a thousand candidates a draw do not suffice."""
    size, budget = round_size(n), max(1000 * n, 2**18)

    def is_done(state: tuple) -> jax.Array:
        tally, priorities, log_weights = state[1:4]
        bound = priorities[-1]
        clipped = jnp.maximum(
            jnp.exp(log_weights - tally.log_sum) - jnp.exp(bound - tally.log_sum), 0.0
        ).sum()
        return (bound > -jnp.inf) & (clipped <= _MOST_CLIPPED) & (tally.relative_variance <= _MOST_BIAS)

    def add_round(state: tuple) -> tuple:
        key, tally, *kept = state
        key, candidate_key, priority_key = jax.random.split(key, 3)
        candidates, log_weights = propose(candidate_key, size)
        fresh = log_weights - jnp.log(open_uniform(priority_key, (size,))), log_weights, candidates
        pool = [jnp.concatenate(pair) for pair in zip(kept, fresh, strict=True)]
        best = jax.lax.top_k(pool[0], n + 1)[1]
        return key, tally.add(log_weights), *(values[best] for values in pool)

    nothing = jnp.full(n + 1, -jnp.inf, float)
    state = jax.lax.while_loop(
        lambda state: ~is_done(state) & state[1].may_reach(max(n, 100), budget),
        add_round,
        (key, Tally.empty(), nothing, nothing, jnp.zeros((n + 1, dim))),
    )
    return jnp.where(is_done(state), state[-1][:n], jnp.nan)


def log_mean_weight(propose: Propose) -> jax.Array:
    """The log-normaliser, the same on every call, with a standard error of a quarter of a percent.

    NaN if the budget of four million candidates leaves the error above one percent.
    """
    budget = 2**22

    def is_unfinished(tally: Tally) -> jax.Array:
        precise = tally.relative_variance <= _NORMALISER_ERROR**2
        return ~precise & tally.may_reach(math.pow(4 * _NORMALISER_ERROR, -2), budget)

    def add_round(tally: Tally) -> Tally:
        key = jax.random.fold_in(jax.random.key(0), tally.count.astype(int))
        return tally.add(propose(key, NORMALISER_ROUND)[1])

    tally = jax.lax.while_loop(is_unfinished, add_round, Tally.empty())
    usable = tally.relative_variance <= (4 * _NORMALISER_ERROR) ** 2
    return jnp.where(usable, tally.log_sum - jnp.log(tally.count), jnp.nan)


def resample(key: jax.Array, weights: jax.Array, n: int) -> jax.Array:
    """n indices in proportion to the weights, in random order, and repeated as seldom as can be."""
    offset_key, order_key = jax.random.split(key)
    cumulative = jnp.cumsum(weights)
    places = (jax.random.permutation(order_key, n) + open_uniform(offset_key, ())) / n
    return jnp.searchsorted(cumulative, places * cumulative[-1])
