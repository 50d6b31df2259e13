"""Between the user's arrays, or dicts of arrays, and flat vectors."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsbi.arrays import Shape, Tree, as_arrays, concatenate, is_traced

type Columns = tuple[str, ...] | None


def columns_of(value: Any) -> Columns:
    """The names of a table's columns, if each has its own."""
    columns = tuple(getattr(value, "columns", ()))
    return (
        columns
        if columns and all(isinstance(c, str) for c in columns) and len(set(columns)) == len(columns)
        else None
    )


@dataclasses.dataclass(frozen=True)
class Layout:
    """The structure and shapes of one θ or one x. Flat vectors hold a dict's entries in sorted order."""

    name: str
    structure: Any
    shapes: tuple[Shape, ...]
    columns: Columns = None  # if it was a table
    complex_leaves: tuple[int, ...] = ()  # their shapes end in an axis of the real and imaginary parts

    @classmethod
    def of(cls, name: str, rows: Tree, columns: Columns = None) -> Layout:
        """The layout of one row of ``rows``."""
        leaves, structure = jax.tree.flatten(rows)
        complex_leaves = tuple(i for i, leaf in enumerate(leaves) if leaf.dtype.kind == "c")
        shapes = tuple(leaf.shape[1:] + (2,) * (i in complex_leaves) for i, leaf in enumerate(leaves))
        return cls(name, structure, shapes, columns, complex_leaves)

    @classmethod
    def of_rows(cls, name: str, value: Any) -> Layout:
        """`of`, for a user's value."""
        rows = as_arrays(value, name)
        if not jax.tree.leaves(rows) or not all(leaf.ndim and leaf.size for leaf in jax.tree.leaves(rows)):
            raise ValueError(f"{name} needs rows along its first axis, but is empty or a scalar.")
        return cls.of(name, rows, columns_of(value))

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    @property
    def is_array(self) -> bool:
        return jax.tree_util.treedef_is_leaf(self.structure)

    def describe(self) -> Any:
        """The shape of each array, as the user passes it."""
        shapes = (shape[:-1] if i in self.complex_leaves else shape for i, shape in enumerate(self.shapes))
        return self.structure.unflatten(shapes)

    def _leaf_names(self) -> list[str]:
        paths = jax.tree.leaves_with_path(self.structure.unflatten(range(len(self.shapes))))
        return [self.name + jax.tree_util.keystr(path) for path, _ in paths]

    def labels(self) -> list[str]:
        """What to call each entry of the flat vector."""
        if self.columns and not self.complex_leaves:
            return list(self.columns)
        return [
            name + (str(list(index)) if index else "")
            for name, shape in zip(self._leaf_names(), self.shapes, strict=True)
            for index in np.ndindex(shape)
        ]

    def named(self, names: Sequence[str] | None) -> tuple[str, ...]:
        """The user's names for the entries of the flat vector, or else `labels`."""
        names = self.labels() if names is None else [names] if isinstance(names, str) else list(names)
        if len(names) != self.size:
            raise ValueError(f"names has {len(names)} entries, but {self.name} has {self.size} parameters.")
        return tuple(map(str, names))

    def arrays(self, value: Any) -> Tree:
        """`as_arrays`, matching a table's columns, or the labels of one of its rows, by name."""
        labels = getattr(value, "columns", None)
        labels = tuple(getattr(value, "keys", tuple)() if labels is None else labels)
        if self.columns and any(isinstance(label, str) for label in labels):
            if missing := [name for name in self.columns if name not in labels]:
                raise ValueError(
                    f"{self.name} lacks {missing}, which it had in training; it has {list(labels)}."
                )
            columns = [as_arrays(value[name], self.name)[..., None] for name in self.columns]
            return concatenate(columns, -1)
        return as_arrays(value, self.name)

    def flatten(self, value: Any) -> Any:
        """Check a value, and give it the shape ``(*batch, size)``. Host data stays on the host."""
        leaves, structure = jax.tree.flatten(self.arrays(value))
        if structure != self.structure:
            got = jax.tree.unflatten(structure, [leaf.shape for leaf in leaves])
            raise ValueError(f"{self.name} must be laid out as in training, {self.describe()}; got {got}.")
        leaves = [_split_complex(leaf) if i in self.complex_leaves else leaf for i, leaf in enumerate(leaves)]
        flat = [_flatten_leaf(*each) for each in zip(leaves, self.shapes, self._leaf_names(), strict=True)]
        if len({leaf.shape[:-1] for leaf in flat}) > 1:
            raise ValueError(
                f"The entries of {self.name} differ in batch shape: {[a.shape[:-1] for a in flat]}."
            )
        if len(flat) == 1:
            return flat[0]
        return concatenate(flat, axis=-1)

    def split(self, flat: Any) -> list[Any]:
        """The real arrays that flat vectors hold."""
        ends = np.cumsum([0, *map(math.prod, self.shapes)]).tolist()
        return [
            flat[..., start:end].reshape((*flat.shape[:-1], *shape))
            for (start, end), shape in zip(itertools.pairwise(ends), self.shapes, strict=True)
        ]

    def unflatten(self, flat: Any) -> Tree:
        """The inverse of `flatten`."""
        return self.structure.unflatten(
            leaf[..., 0] + 1j * leaf[..., 1] if i in self.complex_leaves else leaf
            for i, leaf in enumerate(self.split(flat))
        )


def _split_complex(leaf: Any) -> Any:
    return concatenate([leaf.real[..., None], leaf.imag[..., None]], -1)


def _flatten_leaf(leaf: Any, shape: Shape, name: str) -> Any:
    if leaf.dtype.kind == "c":
        raise TypeError(f"{name} is complex, but was real in training.")
    if shape == (1,) and leaf.shape[-1:] != (1,):
        return leaf[..., None]
    batch = leaf.shape[: max(leaf.ndim - len(shape), 0)]
    if leaf.shape != (*batch, *shape):
        raise ValueError(f"{name} must end in the shape that it had in training, {shape}; got {leaf.shape}.")
    return leaf.reshape(*batch, math.prod(shape))


def clear_padding(x: Tree) -> Tree:
    """Replace NaN and infinity by zero wherever an entry called ``"mask"`` marks its siblings as padding."""
    if not isinstance(x, dict):
        return x
    x = {name: clear_padding(entry) for name, entry in x.items()}
    if not hasattr(mask := x.get("mask"), "shape"):
        return x

    def clear_leaf(leaf: Any) -> Any:
        if leaf.shape[: mask.ndim] != mask.shape or not jnp.issubdtype(leaf.dtype, jnp.inexact):
            return leaf
        xp: Any = jnp if is_traced((leaf, mask)) else np
        is_data = (mask != 0).reshape(mask.shape + (1,) * (leaf.ndim - mask.ndim))
        return xp.where(is_data | xp.isfinite(leaf), leaf, 0)

    return jax.tree.map(clear_leaf, x)


def by_path(tree: Tree, name: str) -> dict[str, Any]:
    """Each array under its keys, joined by dots. A lone array goes under ``name``."""
    paths = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator=".") or name: leaf for path, leaf in paths}


def aligned(values: Any, given: Any, name: str, given_name: str) -> tuple[Any, Any]:
    """Two flat batches, with axes added so that they broadcast from the left: ``given``'s axes lead."""
    ndim = max(values.ndim, given.ndim)
    padded = [a.reshape(*a.shape[:-1], *(1,) * (ndim - a.ndim), a.shape[-1]) for a in (values, given)]
    try:
        np.broadcast_shapes(*(a.shape[:-1] for a in padded))
    except ValueError:
        raise ValueError(
            f"{name}'s batch shape {values.shape[:-1]} must start with that of {given_name}, "
            f"{given.shape[:-1]}."
        ) from None
    return padded[0], padded[1]
