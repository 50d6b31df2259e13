"""Simulated pairs."""

import dataclasses
import mmap
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsbi.arrays import Tree, as_arrays, concatenate, is_traced
from jaxsbi.compiling import jit
from jaxsbi.layout import Columns, Layout, clear_padding, columns_of
from jaxsbi.proposals.laws import as_law, convert_distributions, mix, reorder_columns, same_law

_BLOCK_VALUES = 2**22


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Simulations:
    """Pairs along the first axis, and the distribution that θ came from.

    Keep failed runs, with NaN in ``x``: `fit` leaves them out, and needs their θ to check the proposal.
    Arrays in memory are copied, and memory maps are not.

    Attributes:
        theta: Parameters: an array, a list, a table, or a dict of them.
        x: Data, in any of the same forms, real or complex. Masked and missing values count as NaN.
        proposal: The distribution of ``theta``.
        columns: The names that a table of ``theta``, and one of ``x``, had. Later tables are matched to them.
    """

    theta: Tree
    x: Tree
    proposal: Any = None
    columns: tuple[Columns, Columns] = dataclasses.field(default=(None, None), kw_only=True)

    roles = ("theta", "x")  # what errors call the two

    def __post_init__(self) -> None:
        lengths = {}
        named = zip((self.theta, self.x), self.columns, strict=True)
        object.__setattr__(self, "columns", tuple(columns_of(value) or given for value, given in named))
        if self.proposal is not None:
            object.__setattr__(self, "proposal", convert_distributions(self.proposal, "proposal"))
        for field, name in zip(("theta", "x"), self.roles, strict=True):
            tree = jax.tree.map(_copy_unless_mapped, as_arrays(getattr(self, field), name))
            object.__setattr__(self, field, tree)
            if not jax.tree.leaves(tree):
                raise ValueError(f"{name} is empty.")
            for path, leaf in jax.tree.leaves_with_path(tree):
                label = name + jax.tree_util.keystr(path)
                if leaf.ndim == 0 or leaf.size == 0:
                    raise ValueError(f"{label} needs one row a simulation, but is empty or a scalar.")
                if name == "theta" and leaf.dtype.kind == "c":
                    raise TypeError(f"{label} must be real, but its dtype is {leaf.dtype}. Split it in two.")
                lengths[label] = len(leaf)
        if len(set(lengths.values())) > 1:
            raise ValueError(f"theta and x need one row a simulation, but their lengths differ: {lengths}.")

    def tree_flatten(self) -> tuple[tuple[Any, ...], Any]:
        return (self.theta, self.x, self.proposal), self.columns

    @classmethod
    def tree_unflatten(cls, columns: Any, children: tuple[Any, ...]) -> Simulations:
        # JAX rebuilds pytrees around placeholders, which the checks would refuse.
        data = object.__new__(cls)
        data.__dict__.update(zip(("theta", "x", "proposal"), children, strict=True), columns=columns)
        return data

    def matched_to(self, theta_columns: Columns, x_columns: Columns) -> Simulations:
        """With the columns of any table in this order."""

        def ordered(name: str, rows: Tree, own: Columns, wanted: Columns) -> Tree:
            if own is None or wanted is None or own == wanted:
                return rows
            return Layout.of(name, rows, wanted).arrays(dict(zip(own, rows.T, strict=True)))

        wanted = theta_columns, x_columns
        theta, x = map(ordered, self.roles, (self.theta, self.x), self.columns, wanted, strict=True)
        proposal = self.proposal
        if self.columns[0] and theta_columns and self.columns[0] != theta_columns and proposal is not None:
            proposal = reorder_columns(proposal, self.columns[0], theta_columns)
        return Simulations(theta, x, proposal, columns=wanted)

    def __len__(self) -> int:
        return len(jax.tree.leaves(self.theta)[0])

    def __repr__(self) -> str:
        theta, x = jax.tree.map(np.shape, (self.theta, self.x))
        proposal = None if self.proposal is None else type(self.proposal).__name__
        return f"Simulations(theta={theta}, x={x}, proposal={proposal})"

    @property
    def failed(self) -> jax.Array:
        """Which runs gave NaN or infinity in ``x``, outside the padding that an entry called "mask" marks."""
        leaves = jax.tree.leaves(self.x)
        if not any(isinstance(leaf, np.ndarray) for leaf in leaves) or is_traced(leaves):
            return _find_failures_on_device(self.x)
        # Host data stays there, and a memory map is read a block at a time.
        size = max(_BLOCK_VALUES * len(self) // sum(leaf.size for leaf in leaves), 1)
        blocks = (
            jax.tree.map(lambda leaf, first=first: np.asarray(leaf[first : first + size]), self.x)
            for first in range(0, len(self), size)
        )
        return jax.device_put(np.concatenate([_find_failures(np, block) for block in blocks]))

    @property
    def num_failed(self) -> jax.Array:
        """How many runs failed."""
        return self.failed.sum()


def _copy_unless_mapped(array: Any) -> Any:
    """The caller may reuse a buffer. A file on disk may be too large to copy."""
    base = array
    while isinstance(base, np.ndarray):
        base = base.base
    return array.copy() if isinstance(array, np.ndarray) and not isinstance(base, mmap.mmap) else array


def _find_failures(xp: Any, x: Tree) -> Any:
    leaves = jax.tree.leaves(clear_padding(x))
    return ~xp.stack([xp.isfinite(leaf).reshape(len(leaf), -1).all(1) for leaf in leaves]).all(0)


@jit
def _find_failures_on_device(x: Tree) -> jax.Array:
    return _find_failures(jnp, x)


def join(*batches: Simulations) -> Simulations:
    """Pool batches. Their proposals become one mixture, weighted by size, so the correction stays right."""
    if not batches or not all(isinstance(batch, Simulations) for batch in batches):
        raise TypeError("join takes one or more Simulations, as separate arguments.")
    shapes = [jax.tree.map(lambda leaf: leaf.shape[1:], (batch.theta, batch.x)) for batch in batches]
    if any(shape != shapes[0] for shape in shapes):
        raise ValueError(f"The batches' (theta, x) differ in shape: {shapes}.")
    batches = tuple(batch.matched_to(*batches[0].columns) for batch in batches)
    proposal = batches[0].proposal
    if not all(same_law(batch.proposal, proposal) for batch in batches):
        if any(batch.proposal is None for batch in batches):
            raise ValueError(
                "Some batches have no proposal, so the pooled one can't be known. Give each its own."
            )
        one = jax.tree.map(lambda leaf: leaf[0], batches[0].theta)
        sizes = np.array([len(batch) for batch in batches])
        proposals = [as_law(batch.proposal, "proposal", batch.columns[0]).expand(one) for batch in batches]
        proposal = mix(proposals, sizes / sizes.sum())
    theta, x = jax.tree.map(
        lambda *leaves: concatenate(leaves), *[(batch.theta, batch.x) for batch in batches]
    )
    return Simulations(theta, x, proposal, columns=batches[0].columns)
