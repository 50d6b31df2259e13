"""The posterior at one observation, on flat vectors. `Posterior` adds checks, shapes and batches."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxsbi.arrays import Shape, Tree, dot, map_in_chunks
from jaxsbi.devices import ALONE, Team
from jaxsbi.inference import weighted
from jaxsbi.inference.coordinates import Coordinates
from jaxsbi.inference.correction import Correction
from jaxsbi.latent.model import LatentModel
from jaxsbi.layout import Layout
from jaxsbi.networks.layers import on_accelerator
from jaxsbi.proposals.parts import clip_to_interior
from jaxsbi.training.model import Model

CHECK_CANDIDATES = 4096
MAX_TRUNCATED_MASS = 0.05
_GRADIENT_CANDIDATES = 8192
_TRUNCATION_CANDIDATES = 2048
_MAX_LOG_RESTORED = math.log(4)  # more would let one stray candidate in the estimator's tail decide
_PROBE_SCALE = 0.9  # in mean absolute deviations; a Gaussian's tail of 5% then measures about 5%


class Check(struct.PyTreeNode):
    """How far to trust the posterior at an observation.

    Attributes:
        ess: The effective sample size of the prior correction, out of 4,096 candidates.
        mass_in_prior: The share of the estimator's mass that lies in the prior's support.
        unfamiliar: Whether the observation lies clearly outside the simulations.
        truncated_mass: An estimate of the posterior's mass that is lost where the proposal misses the
            prior. It is too low when it is large. Above 0.05, sampling fails unless truncation is accepted.
    """

    ess: jax.Array
    mass_in_prior: jax.Array
    unfamiliar: jax.Array
    truncated_mass: jax.Array


class Reading(struct.PyTreeNode):
    """What the model made of an observation. Summary networks run once, to make this."""

    content: Tree
    is_finite: jax.Array

    @property
    def batch_shape(self) -> Shape:
        return self.is_finite.shape


class Conditional(struct.PyTreeNode):
    """A fitted model with its correction."""

    model: Model | LatentModel
    coordinates: Coordinates
    correction: Correction
    sound: jax.Array  # false if a traced fit met a fault; every result is then NaN
    x_layout: Layout = struct.field(pytree_node=False)
    # Whether the estimator is the posterior as it stands: nothing to cut off, and nothing to reweight.
    is_exact: bool = struct.field(pytree_node=False)

    @classmethod
    def plain(cls, model: Model, sound: jax.Array, x_layout: Layout) -> Conditional:
        """A model of a vector, with no prior."""
        coordinates = Coordinates.of(Layout.of("value", np.empty((0, model.dim))), None)
        return cls(model, coordinates, Correction(None, None, jnp.zeros(()), False), sound, x_layout, True)

    def bounds(self) -> tuple[jax.Array, jax.Array]:
        """The box that holds the posterior: where both the prior and the proposal reach."""
        laws = self.correction.prior, self.correction.proposal
        (prior_low, prior_high), (proposal_low, proposal_high) = map(self.coordinates.bounds, laws)
        return jnp.maximum(prior_low, proposal_low), jnp.minimum(prior_high, proposal_high)

    def read(self, x: jax.Array) -> Reading:
        return Reading(self.model.read(self.x_layout.split(x)), jnp.isfinite(x).all())

    def is_unfamiliar(self, x: jax.Array) -> jax.Array:
        return self.model.is_unfamiliar(self.x_layout.split(x))

    def over(
        self,
        function: Callable,
        batch: Shape,
        draws: int,
        *rows: Tree,
        for_density: bool = False,
        team: Team = ALONE,
    ) -> Any:
        """Map over batch axes in bounded memory, where each observation takes this many draws."""
        if not batch:
            return function(*rows)
        rows = jax.tree.map(lambda leaf: leaf.reshape(math.prod(batch), *leaf.shape[len(batch) :]), rows)
        at_a_time = min(self.model.rows_per_chunk(for_density) // max(draws, 1), 2**17 // self.x_layout.size)
        mapped = functools.partial(team.map, chunk_size=at_a_time) if at_a_time > 1 else team.scan
        results = mapped(lambda row: function(*row), rows)
        return jax.tree.map(lambda leaf: leaf.reshape(*batch, *leaf.shape[1:]), results)

    def read_each(self, x: jax.Array) -> Reading:
        return self.over(self.read, x.shape[:-1], 1, x)

    def unfamiliar_each(self, x: jax.Array) -> jax.Array:
        return self.over(self.is_unfamiliar, x.shape[:-1], 1, x)

    def or_nan(self, value: jax.Array, at: Reading) -> jax.Array:
        return jnp.where(self.sound & at.is_finite, value, jnp.nan)

    def candidates(
        self, at: Reading, key: jax.Array, n: int, team: Team = ALONE
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Draws of the estimator, with their log-weights after and before the prior's density counts."""
        low, high = jax.lax.stop_gradient(self.bounds())

        def chunk(key: jax.Array, size: int) -> tuple[jax.Array, jax.Array, jax.Array]:
            coordinates, log_mass = self.model.draw(key, at.content, (low, high), size)
            theta = jax.vmap(self.coordinates.from_box)(clip_to_interior(coordinates, low, high))
            log_weights, allowed = jax.vmap(self.correction.weigh)(self.coordinates.layout.unflatten(theta))
            log_mass = jnp.where(allowed, log_mass, -jnp.inf)
            return theta, jnp.where(log_mass > -jnp.inf, log_mass + log_weights, -jnp.inf), log_mass

        chunks = -(-n // self.model.rows_per_chunk())
        stacked = team.scan(functools.partial(chunk, size=-(-n // chunks)), jax.random.split(key, chunks))
        return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:n], stacked)

    def _propose(self, at: Reading, team: Team = ALONE) -> weighted.Propose:
        fixed, at = jax.lax.stop_gradient((self, at))
        return lambda key, n: fixed.candidates(at, key, n, team)[:2]

    def _log_estimate(self, theta: jax.Array, at: Reading) -> jax.Array:
        coordinates, log_determinant = self.coordinates.to_box(theta)
        return self.model.log_prob(coordinates, at.content) + log_determinant

    def log_unnormalised(self, theta: jax.Array, at: Reading) -> jax.Array:
        log_weight = self.correction.weigh(self.coordinates.layout.unflatten(theta))[0]
        possible = (log_weight > -jnp.inf) & jnp.isfinite(theta).all()
        # An impossible θ is swapped for an ordinary one, so that it cannot put NaN in a gradient.
        ordinary = self.coordinates.from_box(self.model.ordinary)
        total = self._log_estimate(jnp.where(possible, theta, ordinary), at) + log_weight
        return self.or_nan(
            jnp.where(jnp.isnan(theta).any(), jnp.nan, jnp.where(possible, total, -jnp.inf)), at
        )

    def _reweighted(self, at: Reading) -> tuple[jax.Array, jax.Array]:
        """Fixed candidates, with log-weights that follow x through the score of the estimator."""
        theta, log_weights = self._propose(at)(jax.random.key(0), _GRADIENT_CANDIDATES)
        score = map_in_chunks(lambda one: self._log_estimate(one, at), theta, self.model.rows_per_chunk(True))
        return theta, log_weights + score - jax.lax.stop_gradient(score)

    def estimate_truncation(
        self, key: jax.Array, theta: jax.Array, log_weights: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """From weighted candidates, the mass that the cap on weights moves, and the mass where ρ is zero.

        No candidate lies where ρ is zero, so each is perturbed at the posterior's scale to probe for it.
        """
        coordinates, is_used = self.coordinates, log_weights > -jnp.inf
        weights = jax.nn.softmax(log_weights)

        def compute_excess(theta: jax.Array) -> jax.Array:
            return jax.vmap(self.correction.compute_log_excess)(coordinates.layout.unflatten(theta))

        excess = jnp.where(is_used, compute_excess(theta), 0.0)
        restored = jax.nn.softmax(log_weights + jnp.minimum(excess, dot(weights, excess) + _MAX_LOG_RESTORED))
        points = jnp.where(is_used[:, None], jax.vmap(coordinates.to_box)(theta)[0], 0.0)
        spread = dot(weights, jnp.abs(points - dot(weights, points)))
        probes = points + _PROBE_SCALE * spread * jax.random.normal(key, points.shape)
        excess = compute_excess(jax.vmap(coordinates.from_box)(probes))
        in_prior = jnp.maximum(jnp.sum(weights, where=~jnp.isnan(excess)), 1e-3)
        return jnp.abs(restored - weights).sum() / 2, jnp.sum(weights, where=excess == jnp.inf) / in_prior

    def _refuse_truncated(self, value: jax.Array, at: Reading) -> jax.Array:
        """NaN if too much of the posterior lies beyond the simulations. The key is fixed, as in `check`."""
        if not self.correction.checks_truncation:
            return value
        return jnp.where(self._estimate_truncated_mass(at) > MAX_TRUNCATED_MASS, jnp.nan, value)

    def _estimate_truncated_mass(self, at: Reading) -> jax.Array:
        candidates = self._propose(at)(jax.random.key(0), _TRUNCATION_CANDIDATES)
        return jnp.add(*jax.lax.stop_gradient(self).estimate_truncation(jax.random.key(1), *candidates))

    def _count_draws(self, draws: int) -> int:
        """The most that one observation holds in memory, if its own job takes this many."""
        return max(draws, _TRUNCATION_CANDIDATES * self.correction.checks_truncation)

    def log_normaliser(self, at: Reading) -> jax.Array:
        if self.is_exact:
            return jnp.zeros(())
        value = self._refuse_truncated(weighted.log_mean_weight(self._propose(at)), at)
        return _with_derivative(_log_total_weight, value, self, at)

    def log_normaliser_each(self, at: Reading) -> jax.Array:
        # A few observations need a hundred times the usual rounds, and a whole vmap would wait for them.
        draws = weighted.NORMALISER_ROUND if on_accelerator() else self.model.rows_per_chunk()
        return self.over(self.log_normaliser, at.batch_shape, self._count_draws(draws), at)

    def sample(self, key: jax.Array, at: Reading, n: int, team: Team = ALONE) -> jax.Array:
        if self.is_exact and self.model.is_reparameterised:
            return self.or_nan(self.candidates(at, key, n, team)[0], at)
        propose, size = self._propose(at, team), self.coordinates.layout.size
        draws = propose(key, n)[0] if self.is_exact else weighted.draw(key, propose, n, size)
        draws = self._refuse_truncated(draws, at)
        return self.or_nan(_with_derivative(_moved_with_moments, draws, self, at), at)

    def sample_each(self, key: jax.Array, x: jax.Array | Reading, n: int, team: Team = ALONE) -> jax.Array:
        """`sample` for a batch of observations or readings. A team shares those, or else the draws."""
        batch = x.batch_shape if isinstance(x, Reading) else x.shape[:-1]

        def sample(x: Any, key: jax.Array) -> jax.Array:
            return self.sample(
                key, x if isinstance(x, Reading) else self.read(x), n, ALONE if batch else team
            )

        draws = self.model.draws_made_for(n) if self.is_exact else weighted.round_size(n)
        return self.over(sample, batch, self._count_draws(draws), x, jax.random.split(key, batch), team=team)

    def log_unnormalised_each(self, theta: jax.Array, at: Reading) -> jax.Array:
        return self.each(self.log_unnormalised, theta, at, for_density=True)

    def each(self, function: Callable, theta: jax.Array, at: Reading, for_density: bool) -> Tree:
        """``function(theta, at)`` over batch axes that broadcast. No reading is copied."""
        batch = jnp.broadcast_shapes(theta.shape[:-1], at.batch_shape)
        own, count = (1,) * (len(batch) - len(at.batch_shape)) + at.batch_shape, math.prod(at.batch_shape)
        shared = [axis for axis, length in enumerate(batch) if own[axis] == length]
        order = [*shared, *(axis for axis in range(len(batch)) if axis not in shared)]
        theta = jnp.broadcast_to(theta, (*batch, theta.shape[-1])).transpose(*order, len(batch))
        each, ndim = math.prod(theta.shape[len(shared) : -1]), len(at.batch_shape)

        def at_one(at: Reading, theta: jax.Array) -> jax.Array:
            return map_in_chunks(lambda one: function(one, at), theta, self.model.rows_per_chunk(for_density))

        at = jax.tree.map(lambda leaf: leaf.reshape(count, *leaf.shape[ndim:]), at)
        values = self.over(
            at_one, (count,), each, at, theta.reshape(count, each, theta.shape[-1]), for_density=for_density
        )
        return jax.tree.map(
            lambda leaf: jnp.moveaxis(
                leaf.reshape(theta.shape[:-1] + leaf.shape[2:]), range(len(order)), order
            ),
            values,
        )

    def check(self, key: jax.Array, x: jax.Array) -> Check:
        at, ess, mass = self.read(x), jnp.full((), CHECK_CANDIDATES, float), jnp.ones(())
        if not self.is_exact:
            _, log_weights, log_mass = self.candidates(at, key, CHECK_CANDIDATES)
            ess = weighted.Tally.empty().add(log_weights).ess
            mass = jnp.minimum(jnp.exp(log_mass).mean(), 1.0)
        truncated = self._estimate_truncated_mass(at) if self.correction.reweights else jnp.zeros(())
        ess, mass, truncated = (self.or_nan(value, at) for value in (ess, mass, truncated))
        return Check(ess, mass, self.is_unfamiliar(x), truncated)


def _log_total_weight(_: jax.Array, conditional: Conditional, at: Reading) -> jax.Array:
    return jax.nn.logsumexp(conditional._reweighted(at)[1])


def _moved_with_moments(draws: jax.Array, conditional: Conditional, at: Reading) -> jax.Array:
    """Draws that shift and stretch as the posterior's means and sds do.

    Choosing a component or rejecting a candidate has no derivative, so the path itself would give a
    wrong one.
    """
    theta, log_weights = conditional._reweighted(at)
    weights = jax.nn.softmax(log_weights)[:, None]
    mean = (weights * theta).sum(0)
    unit = jax.lax.stop_gradient((weights * jnp.abs(theta - mean)).sum(0))  # squares must not overflow
    sd = jnp.sqrt((weights * ((theta - mean) / unit) ** 2).sum(0))
    return mean + sd * jax.lax.stop_gradient((draws - mean) / sd)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_derivative(
    surrogate: Callable, value: jax.Array, conditional: Conditional, at: Reading
) -> jax.Array:
    """``value``, with the derivative of ``surrogate``, which runs only when one is asked for."""
    return value


@_with_derivative.defjvp
def _surrogate_derivative(
    surrogate: Callable, primals: tuple, tangents: tuple
) -> tuple[jax.Array, jax.Array]:
    value, conditional, at = primals
    return value, jax.jvp(lambda at: surrogate(value, conditional, at), (at,), tangents[2:])[1]
