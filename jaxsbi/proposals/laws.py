"""One view of every prior and proposal: a joint law over all of θ, be it an array or a dict."""

import abc
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from flax import struct

from jaxsbi.arrays import Shape, Tree, as_arrays, as_count, as_float, is_traced, require_key
from jaxsbi.compiling import jit
from jaxsbi.proposals import parts
from jaxsbi.proposals.conversion import as_numpyro, concatenate_distributions
from jaxsbi.proposals.hypercube import unit_hypercube
from jaxsbi.proposals.tailed import TailedUniform


class Law(abc.ABC):
    """A distribution over the whole of θ."""

    @property
    @abc.abstractmethod
    def factors(self) -> Tree:
        """One NumPyro distribution for each array of θ, with its shape and its kind of support."""

    @property
    @abc.abstractmethod
    def can_be_prior(self) -> bool:
        """False for laws that exist to simulate from, which must not pass for a prior unasked."""

    @abc.abstractmethod
    def sample(self, key: jax.Array, sample_shape: Shape = ()) -> Tree:
        """Independent draws."""

    @abc.abstractmethod
    def log_density(self, theta: Tree) -> jax.Array:
        """The log-density of one draw, minus infinity outside the support."""

    @abc.abstractmethod
    def bounds(self) -> tuple[Tree, Tree]:
        """The smallest box that holds the support."""

    @abc.abstractmethod
    def expand(self, like: Tree) -> Law:
        """Repeat scalar factors so that draws have the shapes of ``like``."""

    @property
    def is_unbounded(self) -> bool:
        """Whether the support is known to have no edges or gaps, once any simplex or the like is unfolded."""
        return False

    @property
    def has_no_gaps(self) -> bool:
        """Whether the support is known to fill its `bounds`."""
        return False

    @property
    def joint(self) -> Any:
        """The NumPyro model that says how θ's arrays depend on each other, if there is one."""
        return None

    @property
    def uncut(self) -> Law:
        """The law before any truncation."""
        return self

    def stratified(self, key: jax.Array, n: int) -> Tree:
        """n draws, spread as evenly as the law allows."""
        return self.sample(key, (n,))

    def log_prob(self, theta: Tree) -> jax.Array:
        """The log-density of draws with any leading batch axes."""
        theta = jax.tree.map(as_float, as_arrays(theta, "theta"))
        function = self.log_density
        for _ in range(jax.tree.leaves(theta)[0].ndim - len(factor_list(self.factors)[0].shape())):
            function = jax.vmap(function)
        return function(theta)


def _is_factor(node: Any) -> bool:
    return isinstance(node, dist.Distribution)


def factor_list(factors: Tree) -> list[dist.Distribution]:
    """The distributions of a tree, in the order of θ's leaves."""
    return jax.tree.leaves(factors, is_leaf=_is_factor)


def map_factors(function: Any, factors: Tree, *trees: Tree) -> Tree:
    """``jax.tree.map`` that does not look inside distributions."""
    return jax.tree.map(function, factors, *trees, is_leaf=_is_factor)


def shapes_of(law: Law) -> Tree:
    """The shape of each array of one draw."""
    return map_factors(lambda factor: tuple(factor.shape()), law.factors)


def get_fixed_mask(law: Law) -> np.ndarray:
    """Which entries of flat θ are constants."""
    return np.concatenate([parts.get_fixed_mask(factor) for factor in factor_list(law.factors)])


class Product(Law, struct.PyTreeNode):
    """Independent distributions, one for each array of θ."""

    distributions: Tree

    @property
    def factors(self) -> Tree:
        return self.distributions

    @property
    def can_be_prior(self) -> bool:
        components = (each for part in factor_list(self.factors) for each in parts.list_components(part))
        return not any(isinstance(component, TailedUniform) for component in components)

    @property
    def is_unbounded(self) -> bool:
        return all(map(parts.is_unbounded, factor_list(self.factors)))

    @property
    def has_no_gaps(self) -> bool:
        return all(map(parts.has_no_gaps, factor_list(self.factors)))

    def _draw_each(self, draw: Any, key: jax.Array) -> Tree:
        keys = iter(jax.random.split(key, len(factor_list(self.factors))))
        return map_factors(lambda part: draw(part, next(keys)), self.factors)

    def sample(self, key: jax.Array, sample_shape: Shape = ()) -> Tree:
        return self._draw_each(lambda part, key: parts.sample(part, key, sample_shape), key)

    def stratified(self, key: jax.Array, n: int) -> Tree:
        def draw(part: dist.Distribution, key: jax.Array) -> Any:
            u = unit_hypercube(key, n, math.prod(part.shape())).reshape(n, *part.shape())
            try:
                return parts.quantile(part, u)
            except NotImplementedError:
                return parts.sample(part, key, (n,))

        return self._draw_each(draw, key)

    def log_density(self, theta: Tree) -> jax.Array:
        return jax.tree.reduce(jnp.add, map_factors(parts.log_density, self.factors, theta))

    def bounds(self) -> tuple[Tree, Tree]:
        return (
            map_factors(lambda part: parts.bounds(part)[0], self.factors),
            map_factors(lambda part: parts.bounds(part)[1], self.factors),
        )

    def expand(self, like: Tree) -> Product:
        def expand(part: dist.Distribution, leaf: Any) -> dist.Distribution:
            if part.shape() == leaf.shape or (not leaf.shape and math.prod(part.shape()) == 1):
                return part
            if part.event_shape or math.prod(part.batch_shape) != 1:
                raise ValueError(f"one draw has shape {part.shape()}, but one theta has shape {leaf.shape}")
            return part.expand(leaf.shape)

        return Product(map_factors(expand, self.factors, like))


class Mixture(Law, struct.PyTreeNode):
    """A mixture of whole laws. Made by `defensive` and by joining simulations."""

    components: tuple[Law, ...]
    weights: jax.Array

    @property
    def factors(self) -> Tree:
        return self.components[0].factors

    @property
    def can_be_prior(self) -> bool:
        return False

    @property
    def joint(self) -> Any:
        # A support that moves in one component need not hold the draws of another.
        joints = [law.joint for law in self.components]
        return (
            None
            if any(joint is None for joint in joints)
            else min(joints, key=lambda joint: len(joint.moving))
        )

    def sample(self, key: jax.Array, sample_shape: Shape = ()) -> Tree:
        choice_key, *keys = jax.random.split(key, len(self.components) + 1)
        choice = jax.random.categorical(choice_key, jnp.log(self.weights), shape=sample_shape)

        def select(*options: jax.Array) -> jax.Array:
            chosen = choice.reshape(choice.shape + (1,) * (options[0].ndim - choice.ndim))
            return jnp.choose(chosen, options, mode="clip")

        draws = (law.sample(key, sample_shape) for law, key in zip(self.components, keys, strict=True))
        return jax.tree.map(select, *draws)

    def log_density(self, theta: Tree) -> jax.Array:
        each = jnp.stack([law.log_density(theta) for law in self.components])
        return jax.nn.logsumexp(each + jnp.log(self.weights))

    def bounds(self) -> tuple[Tree, Tree]:
        lows, highs = zip(*(law.bounds() for law in self.components), strict=True)
        return (
            jax.tree.map(lambda *each: jnp.stack(each).min(0), *lows),
            jax.tree.map(lambda *each: jnp.stack(each).max(0), *highs),
        )

    def expand(self, like: Tree) -> Mixture:
        return Mixture(tuple(law.expand(like) for law in self.components), self.weights)


def convert_distributions(node: Any, name: str) -> Any:
    """Replace every distribution or list of them in a dict by a NumPyro one. A `Law` stays as it is."""
    if isinstance(node, Mapping) and node:
        return {field: convert_distributions(entry, f"{name}[{field!r}]") for field, entry in node.items()}
    return node if isinstance(node, Law) else as_numpyro(node, name)


def as_law(law: Any, name: str, columns: Sequence[str] | None = None) -> Law:
    """Accept a distribution, a list or dict of them, or a `Law`.

    If θ is a table with these ``columns``, a dict that is keyed by them becomes a distribution of its rows.
    """
    law = law if isinstance(law, Law) else Product(convert_distributions(law, name))
    if not columns or not isinstance(law.factors, Mapping):
        return law
    if isinstance(law, Mixture):
        return law.replace(components=tuple(as_law(each, name, columns) for each in law.components))
    if not isinstance(law, Product):
        raise ValueError(
            f"The {name} is a joint distribution of a dict, so theta must be a dict, not a table."
        )
    if set(law.factors) != set(columns):
        raise ValueError(
            f"The {name} must have one entry for each column of theta, but lacks "
            f"{[column for column in columns if column not in law.factors]} and has the extra "
            f"{[field for field in law.factors if field not in columns]}."
        )
    return Product(
        concatenate_distributions({f"{name}[{column!r}]": law.factors[column] for column in columns})
    )


def reorder_columns(proposal: Any, columns: Sequence[str], expected: Sequence[str]) -> Any:
    """The distribution of a table's rows, once its columns are in the expected order."""
    law = as_law(proposal, "proposal")
    if isinstance(law.factors, Mapping) or math.prod(law.factors.shape()) == 1:
        return proposal
    if isinstance(law, Mixture):
        components = (as_law(reorder_columns(each, columns, expected), "proposal") for each in law.components)
        return law.replace(components=tuple(components))
    if not isinstance(law, Product) or set(columns) != set(expected):
        raise ValueError(f"theta has the columns {list(columns)}, but {list(expected)} are expected.")
    order = [columns.index(column) for column in expected]
    if isinstance(law.factors, parts.Concatenated) and len(law.factors.components) == len(order):
        return parts.Concatenated([law.factors.components[i] for i in order])
    return parts.Permuted(law.factors, order)


def mix(laws: list[Law], weights: Any) -> Mixture:
    """Mix laws of the same parameters."""
    shapes = [shapes_of(law) for law in laws]
    if any(shape != shapes[0] for shape in shapes):
        raise ValueError(f"Only distributions of the same parameters can be mixed; got shapes {shapes}.")
    if any((get_fixed_mask(law) != get_fixed_mask(laws[0])).any() for law in laws):
        raise ValueError("A parameter that is fixed in one of the mixed distributions must be fixed in all.")
    return Mixture(tuple(laws), as_float(weights))


def same_law(first: Any, second: Any) -> bool:
    """Whether two laws are known to be equal. Under a trace, only identical values are."""
    (ours, our_form), (theirs, their_form) = jax.tree.flatten(first), jax.tree.flatten(second)
    return our_form == their_form and all(  # type: ignore[operator]
        a is b or (not is_traced((a, b)) and np.array_equal(a, b)) for a, b in zip(ours, theirs, strict=True)
    )


def defensive(proposal: Any, prior: Any, weight: float = 0.5) -> Mixture:
    """The mixture ``(1 - weight)·proposal + weight·prior``.

    It covers the whole prior, and bounds the prior correction by ``1 / weight`` in any dimension.
    """
    if not is_traced(weight) and not 0 < weight < 1:
        raise ValueError(f"weight must lie strictly between 0 and 1; got {weight}.")
    return mix([as_law(proposal, "proposal"), as_law(prior, "prior")], [1 - weight, weight])


def latin_hypercube(key: jax.Array, proposal: Any, n: int) -> Tree:
    """n draws that form a Latin hypercube in quantile space.

    Mixtures, and distributions without a quantile function, give independent draws.
    """
    require_key(key)
    return _stratified(key, as_law(proposal, "proposal"), as_count(n, "n"))


@functools.partial(jit, static_argnames="n")
def _stratified(key: jax.Array, law: Law, n: int) -> Tree:
    return law.stratified(key, n)
