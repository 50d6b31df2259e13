"""Ensembles: mixtures of estimators that are trained apart."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxsbi.arrays import Tree, as_count, over_copies
from jaxsbi.estimators.base import Box, Estimator
from jaxsbi.estimators.mixtures import AutoregressiveMixture


@dataclasses.dataclass(frozen=True, init=False)
class Ensemble:
    """Several estimators, or several copies of one, as a single mixture.

    Args:
        estimators: One estimator or a list. Those in a list are weighted by the softmax of their mean
            validation log-density.
        size: Copies of each, which train in one ``vmap`` and share its weight equally. By default,
            four of a single estimator, and one of each in a list.
    """

    estimators: tuple[Estimator, ...]
    size: int

    def __init__(
        self, estimators: Estimator | Sequence[Estimator] | None = None, size: int | None = None
    ) -> None:
        estimators = AutoregressiveMixture() if estimators is None else estimators
        kinds = tuple(estimators) if isinstance(estimators, list | tuple) else (estimators,)
        if not kinds or not all(isinstance(kind, Estimator) for kind in kinds):
            raise TypeError(
                f"Expected an estimator such as jaxsbi.MAF(), or a list of them; got {estimators!r}."
            )
        size = (4 if len(kinds) == 1 else 1) if size is None else as_count(size, "size")
        object.__setattr__(self, "estimators", kinds)
        object.__setattr__(self, "size", size)


def as_ensemble(estimator: Estimator | Ensemble) -> Ensemble:
    return estimator if isinstance(estimator, Ensemble) else Ensemble(estimator, 1)


DEFAULT_ESTIMATOR = Ensemble(AutoregressiveMixture(), 3)


class FittedEnsemble(struct.PyTreeNode):
    """A trained `Ensemble`. A lone estimator is an ensemble of one."""

    ensemble: Ensemble = struct.field(pytree_node=False)
    params: tuple[Tree, ...]  # for each estimator, with the copies along the first axis
    log_weights: jax.Array

    @property
    def kinds(self) -> tuple[Estimator, ...]:
        return self.ensemble.estimators

    def _each(self, call: Callable, *arguments: Any) -> list[Tree]:
        """``call(member, ...)`` for each estimator, stacked over its copies as the arguments are."""
        return [
            over_copies(lambda params, *own, kind=kind: call(kind.bind(params), *own))(*stacked)
            for kind, *stacked in zip(self.kinds, self.params, *arguments, strict=True)
        ]

    def condition_on(self, x: Any, support: Box) -> list[Tree]:
        """What the other methods take as x."""
        return self._each(lambda member: member.condition_on(x, support))

    def log_prob(self, z: jax.Array, x: list[Tree], support: Box) -> jax.Array:
        each = jnp.stack(self._each(lambda member, x: member.log_prob(z, x, support), x))
        return jax.nn.logsumexp(each + self.log_weights[:, None]) - math.log(self.ensemble.size)

    def from_noise(self, noise: jax.Array, x: list[Tree], support: Box) -> jax.Array:
        """The first member's draw for this noise, as one row."""
        return self._each(
            lambda member, x: member.from_normal(noise.reshape(1, *support.shape), x, support), x
        )[0][0]

    def sample_within(
        self, key: jax.Array, x: list[Tree], support: Box, target: Box, n: int
    ) -> tuple[jax.Array, jax.Array]:
        """See `Estimator.sample_within`."""
        size, kinds = self.ensemble.size, len(self.params)
        share, keys = math.ceil(n / size), jax.random.split(key, (kinds + 1, size + 1))
        draws = self._each(
            lambda member, x, key: member.sample_within(key, x, support, target, share), x, keys[:-1, :size]
        )
        if size == kinds == 1:
            return jax.tree.map(lambda leaf: leaf[0], draws[0])
        # Every copy fills one place in each run of `size` draws. Rotating the runs at random makes
        # any single draw, and any thinned subset, fair to all copies.
        run, place = jnp.divmod(jnp.arange(n), size)
        copy = (place + jax.random.randint(keys[-1, 0], (share,), 0, size)[run]) % size if size > 1 else 0
        kind = jax.random.categorical(keys[-1, 1], self.log_weights, shape=(n,)) if kinds > 1 else 0
        return jax.tree.map(lambda *leaves: jnp.stack(leaves)[kind, copy, run], *draws)
