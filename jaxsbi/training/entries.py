"""Which network reads each entry of x. All of this is settled by shapes, before anything is traced."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxsbi.arrays import Shape, Tree, as_float, is_traced
from jaxsbi.estimators.grids import grid_shape
from jaxsbi.layout import Layout, clear_padding
from jaxsbi.networks.nnx import NNXSnapshot, NNXSummary, is_nnx_module
from jaxsbi.networks.summaries import ConvSummary, SeriesSummary, SetSummary, Summary, channels_last

MOST_FEATURES = 4096
"""Values of x that no summary network reads."""
MOST_VALUES = 2**20
_MOST_POOLED = 256  # channels
_LAGS = (1, 2, 3, 4, 8, 16)


@dataclasses.dataclass(frozen=True)
class Entry:
    """Arrays of x that go to one network, or with no network, a picture that goes to a U-Net."""

    network: nn.Module | None
    structure: Any
    leaves: tuple[int, ...]
    shapes: tuple[Shape, ...]  # of each leaf, as (*positions, channels)
    mask: int | None = None

    def arrays(self, leaves: Sequence[Any]) -> list[Any]:
        """Of one observation."""
        return [leaves[i].reshape(shape) for i, shape in zip(self.leaves, self.shapes, strict=True)]

    def present(self, leaves: Sequence[Any], shape: Shape) -> Any:
        """Which positions of one of the `arrays` hold data."""
        return np.ones(shape[:-1], bool) if self.mask is None else leaves[self.mask] != 0


@dataclasses.dataclass(frozen=True)
class Entries:
    """The layout of x, split into entries with a network and plain columns."""

    layout: Layout
    entries: tuple[Entry, ...]
    plain: tuple[int, ...]

    @classmethod
    def of(cls, layout: Layout, summary: Any, on_grid: bool) -> Entries:
        """Follow the user's ``summary``. Other pictures go to θ's U-Net, or if large, to a `ConvSummary`."""
        entries = list(_chosen(summary, layout.structure.unflatten(range(len(layout.shapes))), {}, layout))
        taken = {i for entry in entries for i in (*entry.leaves, entry.mask)}
        plain = [i for i in range(len(layout.shapes)) if i not in taken]

        def size() -> int:
            return sum(math.prod(layout.shapes[i]) for i in plain)

        if on_grid or size() > MOST_FEATURES:
            for i in list(plain):
                if shape := grid_shape(layout.shapes[i]):
                    entries.append(Entry(None if on_grid else ConvSummary(), None, (i,), (shape,)))
                    plain.remove(i)
        if size() > MOST_FEATURES:
            raise ValueError(
                f"{layout.name} has {size():,} values a simulation, but fit takes at most {MOST_FEATURES:,} "
                "without a summary network. Pass one, such as summary=jaxsbi.SeriesSummary()."
            )
        return cls(layout, tuple(entries), tuple(plain))

    @property
    def networks(self) -> tuple[nn.Module, ...]:
        return tuple(entry.network for entry in self.entries if entry.network is not None)

    @property
    def set_leaves(self) -> set[int]:
        return {i for entry in self.entries if isinstance(entry.network, SetSummary) for i in entry.leaves}

    def columns(self, leaves: Sequence[jax.Array]) -> jax.Array:
        """One observation's plain values; then each other entry's count, and its channels' moments."""
        columns = [leaves[i].ravel() for i in self.plain]
        for entry in self.entries:
            for values in entry.arrays(leaves):
                present = jnp.ravel(entry.present(leaves, values.shape))[:, None]
                lags = _LAGS if isinstance(entry.network, SeriesSummary) else ()
                columns += _moments(values.reshape(-1, values.shape[-1])[:, :_MOST_POOLED], present, lags)
            if entry.mask is not None:
                columns.append(as_float(present.sum(0)))
        return jnp.concatenate(columns)

    def flatten(self, x: Any) -> Any:
        """`Layout.flatten`, after bringing masked entries to the training length with zeros as padding."""
        leaves, structure = jax.tree.flatten(clear_padding(self.layout.arrays(x)))
        if structure == self.layout.structure:
            for mask in {entry.mask for entry in self.entries if entry.mask is not None}:
                _tidy(leaves, mask, [entry for entry in self.entries if entry.mask == mask], self.layout)
        return self.layout.flatten(jax.tree.unflatten(structure, leaves))


def _moments(values: jax.Array, present: jax.Array, lags: Sequence[int]) -> list[jax.Array]:
    """Means, sds and autocorrelations. They give the linear prediction something to read."""
    if len(values) == 1:
        return [values[0]]
    weights = present / jnp.maximum(present.sum(), 1)
    mean = (weights * values).sum(0)
    deviations = jnp.where(present, values - mean, 0.0)
    unit = jax.lax.stop_gradient(jnp.abs(deviations).max(0))  # squares must not overflow
    deviations = deviations / jnp.where(unit > 0, unit, 1.0)
    squares = (deviations**2).sum(0) + 1e-12
    correlations = [
        (deviations[lag:] * deviations[:-lag]).sum(0) / squares for lag in lags if lag < len(values)
    ]
    return [mean, unit * jnp.sqrt(squares * weights.max()), *correlations]


def _chosen(summary: Any, indices: Tree, siblings: Mapping, layout: Layout) -> Iterator[Entry]:
    """The entries that ``summary`` asks for, in a part of x whose leaves are replaced by their indices."""
    if isinstance(summary, Mapping):
        if not isinstance(indices, Mapping) or not set(summary) <= set(indices):
            raise ValueError(f"summary names {list(summary)}, but {layout.name} is {layout.describe()}.")
        for name, network in summary.items():
            yield from _chosen(network, indices[name], indices, layout)
    elif isinstance(summary, nn.Module):
        yield _entry(summary.clone(), indices, siblings, layout)
    elif is_nnx_module(summary):
        yield _entry(NNXSummary(NNXSnapshot.from_module(summary)), indices, siblings, layout)
    elif summary is not None:
        raise TypeError(
            f"summary must be a Flax module such as jaxsbi.SetSummary(), or a dict of them; got {summary!r}."
        )


def _entry(network: nn.Module, indices: Tree, siblings: Mapping, layout: Layout) -> Entry:
    mask, name = None, getattr(network, "mask", None) if isinstance(network, Summary) else None
    if name is not None:
        own = indices if isinstance(indices, Mapping) else {}
        mask = {**siblings, **own}.get(name)
        if mask is None and name != "mask":
            raise ValueError(f"There is no mask called {name!r} in {layout.describe()}.")
        indices = {field: entry for field, entry in own.items() if field != name} or indices
    leaves, structure = jax.tree.flatten(indices)
    given = [layout.shapes[i] for i in leaves]
    if isinstance(network, Summary):
        axes = network.position_axes
        positions = {shape[:axes] for shape in given} | ({layout.shapes[mask]} if mask is not None else set())
        if len(positions) > 1 or min(map(len, given)) < axes:
            raise ValueError(
                f"{type(network).__name__} needs arrays that agree on their first {axes} axes, as must any "
                f"mask; but {layout.name} is {layout.describe()}."
            )
    return Entry(network, structure, tuple(leaves), tuple(channels_last(network, s) for s in given), mask)


def _tidy(leaves: list[Any], mask: int, entries: list[Entry], layout: Layout) -> None:
    """Replace the mask and the arrays that it covers. Too many trials are an error, or NaN under a trace."""
    covered = [i for entry in entries for i in entry.leaves]
    present, (length,) = leaves[mask] != 0, layout.shapes[mask]
    if not present.ndim or any(leaves[i].shape[: present.ndim] != present.shape for i in covered):
        raise ValueError(f"The mask's shape, {present.shape}, must start that of each array that it covers.")
    xp: Any = jnp if is_traced(leaves) else np
    axis, excess = present.ndim - 1, present.shape[-1] - length
    compacts = excess > 0 and all(isinstance(entry.network, SetSummary) for entry in entries)
    order = xp.argsort(~present, axis=-1, stable=True) if compacts else None

    def rearranged(values: Any) -> Any:
        tail = (1,) * (values.ndim - present.ndim)
        values = xp.where(present.reshape(present.shape + tail), values, 0)
        if order is not None:
            values = xp.take_along_axis(values, order.reshape(order.shape + tail), axis)
        values = xp.pad(values, [(0, max(-excess, 0) * (i == axis)) for i in range(values.ndim)])
        return values[(slice(None),) * axis + (slice(length),)]

    kept = rearranged(present.astype(np.float32))
    lost = kept.sum(-1, keepdims=True) < present.sum(-1, keepdims=True)
    if xp is np and lost.any():
        raise ValueError(
            f"The simulations had room for {length} trials or steps, but {layout.name} has more."
        )
    for i in covered:
        leaves[i] = rearranged(leaves[i])
    leaves[mask] = xp.where(lost, np.nan, kept)
