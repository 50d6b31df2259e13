"""From the posterior under the proposal ρ to the posterior under the prior π.

Training converges to q(θ | x) ∝ L(x | θ)·ρ(θ), so the posterior is q·π/ρ, renormalised. Where ρ is
lower than at nearly every simulation, q only extrapolates, and π/ρ would multiply its error without
bound. There ρ counts as that floor, and a posterior that the floor distorts is refused.
"""

import math

import jax
import jax.numpy as jnp
from flax import struct

from jaxsbi.arrays import Tree
from jaxsbi.proposals.laws import Law

FLOOR_SHARE = 0.002
"""The share of simulations at which the proposal's density is below the floor."""


class Correction(struct.PyTreeNode):
    """The prior, the proposal, and the weight between them. Both laws are None if neither was stated."""

    prior: Law | None
    proposal: Law | None
    log_floor: jax.Array
    reweights: bool = struct.field(pytree_node=False)  # otherwise it only cuts to the prior's support
    # Weights up to this apply below the floor too, so that those of a defensive mixture are exact.
    max_free_weight: float = struct.field(pytree_node=False, default=10.0)
    # Whether part of the prior lies beyond the simulations, and the user has not accepted that.
    checks_truncation: bool = struct.field(pytree_node=False, default=False)

    def compute_log_cap(self, log_prior: jax.Array) -> jax.Array:
        """The largest log-weight that applies where the prior has this log-density."""
        return jnp.maximum(log_prior - self.log_floor, math.log(self.max_free_weight))

    def weigh(self, theta: Tree) -> tuple[jax.Array, jax.Array]:
        """The log-weight of one θ, and whether the prior allows it."""
        if self.prior is None or self.proposal is None:
            return jnp.zeros(()), jnp.ones((), bool)
        log_prior = self.prior.log_density(theta)
        allowed = log_prior > -jnp.inf
        if not self.reweights:
            return jnp.where(allowed, 0.0, -jnp.inf), allowed
        log_proposal = self.proposal.log_density(theta)
        log_weight = jnp.minimum(log_prior - log_proposal, self.compute_log_cap(log_prior))
        return jnp.where(allowed & (log_proposal > -jnp.inf), log_weight, -jnp.inf), allowed

    def compute_log_excess(self, theta: Tree) -> jax.Array:
        """By how much ln(π/ρ) exceeds its cap at one θ: infinite where ρ is zero, and NaN where π is."""
        assert self.prior is not None
        assert self.proposal is not None
        log_prior = self.prior.log_density(theta)
        excess = jnp.maximum(
            log_prior - self.proposal.log_density(theta) - self.compute_log_cap(log_prior), 0
        )
        return jnp.where(log_prior > -jnp.inf, excess, jnp.nan)
