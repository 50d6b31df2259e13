"""The prior of a NumPyro model whose parameters depend on each other."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxsbi.arrays import Shape, Tree, as_key
from jaxsbi.programs import Program
from jaxsbi.proposals import parts
from jaxsbi.proposals.laws import Law, Product
from jaxsbi.proposals.sites import Model, refusal, sources


class Joint(Law, struct.PyTreeNode):
    """Traced once, so that it passes through ``jit`` as data does."""

    example: Product  # each site's distribution at one draw of its parents
    draw: Program
    log_densities: Program
    supports: Program  # of the `moving` sites, given θ
    order: tuple[str, ...] = struct.field(pytree_node=False)
    moving: tuple[str, ...] = struct.field(pytree_node=False)  # sites whose support depends on others

    def __repr__(self) -> str:
        return f"Joint({', '.join(self.order)})"

    @property
    def factors(self) -> Tree:
        return self.example.factors

    @property
    def can_be_prior(self) -> bool:
        return self.example.can_be_prior

    @property
    def joint(self) -> Joint:
        return self

    @property
    def is_unbounded(self) -> bool:
        return all(
            parts.has_no_gaps(part) if name in self.moving else parts.is_unbounded(part)
            for name, part in self.factors.items()
        )

    @property
    def has_no_gaps(self) -> bool:
        return self.example.has_no_gaps

    def sample(self, key: jax.Array, sample_shape: Shape = ()) -> Tree:
        draws = jax.vmap(self.draw)(jax.random.split(as_key(key), math.prod(sample_shape)))
        return jax.tree.map(lambda leaf: leaf.reshape((*sample_shape, *leaf.shape[1:])), draws)

    def log_density(self, theta: Tree) -> jax.Array:
        return jax.tree.reduce(jnp.add, self.log_densities(theta))

    def bounds(self) -> tuple[Tree, Tree]:
        low, high = (
            ends | {name: jnp.full_like(ends[name], far) for name in self.moving}
            for ends, far in zip(self.example.bounds(), (-jnp.inf, jnp.inf), strict=True)
        )
        return low, high

    def expand(self, like: Tree) -> Joint:
        for name, part in self.factors.items():
            if part.shape() != like[name].shape:
                raise ValueError(f"{name!r} has shape {part.shape()}, but in theta it has {like[name].shape}")
        return self


def prior_of(model: Model, theta: Tree, like: Any) -> Any:
    """A dict of distributions if the parameters are independent, and otherwise a `Joint`.

    ``theta`` is one draw of the model, and ``like`` the user's function.
    """

    def log_densities(key: jax.Array | None, values: Tree, at: Tree) -> Tree:
        return {
            name: parts.log_density(part, at[name]) for name, part in model.distributions(values, key).items()
        }

    def supports(key: jax.Array | None, values: Tree) -> Tree:
        return {name: parts.get_support(part) for name, part in model.distributions(values, key).items()}

    parents = sources(lambda key, values: log_densities(key, values, theta), theta)
    for name, found in parents.items():
        if "" in found:
            raise refusal(name, "its prior depends on data or on a nuisance site.")
    distributions = model.distributions(theta)
    for name, part in distributions.items():
        if parents[name] and parts.get_fixed_mask(part).any():
            raise refusal(name, "it is a Delta of other parameters. Use numpyro.deterministic.")
    if not any(parents.values()):
        return distributions
    bounded_by = sources(supports, theta)
    moving = tuple(name for name in distributions if bounded_by[name])
    return Joint(
        Product(distributions),
        Program.trace(model.draw, jax.random.key(0), like=like),
        Program.trace(lambda values: log_densities(None, values, values), theta, like=like),
        Program.trace(
            lambda values: {name: supports(None, values)[name] for name in moving}, theta, like=like
        ),
        tuple(distributions),
        moving,
    )
