"""Where a fit's rows come from, when they are not simply loaded: a large array, or a simulator."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import struct

from jaxsbi.arrays import Tree, host_generator, is_traced, map_in_chunks
from jaxsbi.inference import inputs
from jaxsbi.layout import Layout
from jaxsbi.programs import Program
from jaxsbi.proposals.laws import Law
from jaxsbi.simulation import Simulations
from jaxsbi.simulation.run import trace_simulator
from jaxsbi.training.entries import Entries
from jaxsbi.training.feed import BLOCK_VALUES, Feed
from jaxsbi.training.preconditioner import Preconditioner, apply_preconditioner

_LOADED_VALUES = 2**23  # of a streamed array, which set the scaling and validate
_FEWEST_LOADED = 256
_MOST_IN_MEMORY = 2**27
_FRESH_COUNT = 100_000  # the simulations that fresh ones stand for, when steps and decay are chosen


def is_large(data: Simulations) -> bool:
    on_host = [leaf for leaf in jax.tree.leaves((data.theta, data.x)) if isinstance(leaf, np.ndarray)]
    mapped = any(isinstance(leaf, np.memmap) for leaf in on_host)
    return sum(leaf.size for leaf in on_host) > (_LOADED_VALUES if mapped else _MOST_IN_MEMORY)


@dataclasses.dataclass(frozen=True)
class Stream:
    """A large set of pairs: a random few that are loaded, and the order in which the others come."""

    data: Simulations
    loaded: Simulations
    order: np.ndarray
    num_failed: int

    @classmethod
    def of(
        cls, key: jax.Array, data: Simulations, entries: Entries, validation: float, stream: bool | None
    ) -> Stream | None:
        """None if the data is better loaded whole. It is read once here, to find the failed runs."""
        traced = is_traced((key, data.theta, data.x))
        if not (is_large(data) and not traced if stream is None else stream):
            return None
        if traced:
            raise ValueError("A traced fit cannot stream. Call it outside jit and vmap.")
        finite = _finite_rows(data, entries)
        valid = finite[0] & finite[1]
        inputs.require_enough(int(valid.sum()), len(data))
        order = host_generator(key).permutation(np.flatnonzero(finite[0]))
        # Failed runs are loaded too, since the check of the proposal needs them.
        wanted = max(_LOADED_VALUES // _row_size(data), _FEWEST_LOADED) * min(len(order) / valid.sum(), 4)
        loaded = order[: math.ceil(wanted)]
        sample = type(data)(*_taken(data, loaded), data.proposal, columns=data.columns)
        # The loaded rows come last, less those that validate.
        count = int(valid[loaded].sum())
        held_out = math.ceil(validation * count)
        return cls(
            data, sample, np.roll(order[valid[order]][held_out:], held_out - count), int((~valid).sum())
        )

    def feed(
        self,
        layout: Layout,
        theta_preconditioner: Preconditioner | None,
        entries: Entries,
        x_preconditioner: Preconditioner | None,
    ) -> Feed:
        """Of flat θ and x's arrays, preconditioned."""

        def fetch(index: int, size: int) -> Tree:
            theta, x = _taken(self.data, self.order[(index * size + np.arange(size)) % len(self.order)])
            x = inputs.precondition_rows(entries.flatten(x), x_preconditioner, entries.layout.name)
            return apply_preconditioner(theta_preconditioner, layout.flatten(theta)), entries.layout.split(x)

        return Feed(len(self.order), _most_rows(self.data), fetch)


def _taken(data: Simulations, rows: Any) -> tuple[Tree, Tree]:
    return jax.tree.map(lambda leaf: np.asarray(leaf[rows]), (data.theta, data.x))


def _row_size(data: Simulations) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves((data.theta, data.x))) // len(data)


def _most_rows(data: Simulations) -> int:
    return int(np.clip(BLOCK_VALUES // _row_size(data), 1, 2**16))


def _finite_rows(data: Simulations, entries: Entries) -> np.ndarray:
    """Of θ and of x, as ``(2, rows)``."""
    size, layout = _most_rows(data), Layout.of(data.roles[0], data.theta)
    finite = np.empty((2, len(data)), bool)
    for rows in (slice(first, first + size) for first in range(0, len(data), size)):
        theta, x = _taken(data, rows)
        finite[:, rows] = [np.isfinite(flat).all(1) for flat in (layout.flatten(theta), entries.flatten(x))]
    if not (parameters := finite[data.roles.index("theta")]).all():
        raise ValueError(
            f"Row {parameters.argmin()} of theta holds NaN or infinity. Only x may mark a failed run."
        )
    return finite


class _Order(struct.PyTreeNode):
    """For so many fresh simulations."""

    size: int = struct.field(pytree_node=False)


class _Simulating(struct.PyTreeNode):
    proposal: Law
    simulator: Program
    x_preconditioner: Preconditioner | None = struct.field(pytree_node=False)
    layout: Layout = struct.field(pytree_node=False)
    entries: Entries = struct.field(pytree_node=False)

    def run(self, key: jax.Array, order: _Order) -> Tree:
        theta_key, noise_key = jax.random.split(key)
        theta = self.proposal.sample(theta_key, (order.size,))
        x = map_in_chunks(
            self.simulator, (jax.random.split(noise_key, order.size), theta), self.simulator.rows_per_chunk()
        )
        x = apply_preconditioner(self.x_preconditioner, self.entries.flatten(x))
        return self.layout.flatten(theta), self.entries.layout.split(x)


def fresh_feed(
    key: jax.Array,
    data: Simulations,
    proposal: Law | None,
    simulator: Callable,
    layout: Layout,
    entries: Entries,
    x_preconditioner: Preconditioner | None,
) -> Feed:
    if proposal is None:
        raise ValueError(
            "Fresh simulations need a distribution to come from. Pass a prior, or data with a proposal."
        )
    one = jax.eval_shape(proposal.sample, key)
    program = trace_simulator(simulator, key, one)
    if (found := jax.tree.map(np.shape, jax.eval_shape(program, key, one))) != entries.layout.describe():
        raise ValueError(f"The simulator gives {found}, but the data's x is {entries.layout.describe()}.")
    feed = Feed(max(len(data), _FRESH_COUNT), _most_rows(data), lambda _, size: _Order(size), is_fresh=True)
    return feed.then(_Simulating.run, _Simulating(proposal, program, x_preconditioner, layout, entries))
