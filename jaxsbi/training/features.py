"""Scaling x: a warp for each plain column, and one for each channel of a set, a series or a picture."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxsbi.arrays import Tree, soft_clip
from jaxsbi.estimators.grids import Grid
from jaxsbi.networks.summaries import Summary
from jaxsbi.training.entries import Entry
from jaxsbi.training.warps import Warp, choose_warp, median_and_spread, quantiles

QUANTILE_ROWS = 4096
USUAL = 6.0  # warped values beyond this many sd are outliers
USUAL_UNBENT = 30.0


class Features(struct.PyTreeNode):
    """The warps of x, and the region that the training data fills."""

    warp: Warp
    median: jax.Array
    varies: jax.Array
    low: jax.Array  # the observed range, in x's own units
    high: jax.Array

    @classmethod
    def of(cls, warp: Warp, levels: jax.Array) -> Features:
        median, low, high = median_and_spread(levels)[0], levels[0], levels[-1]
        # A column that moves by a rounding error or two is constant.
        return cls(warp, median, high - low > 4 * jnp.finfo(low.dtype).eps * jnp.abs(median), low, high)

    def warped(self, x: jax.Array, usual: float = USUAL) -> jax.Array:
        return jnp.where(self.varies, soft_clip(self.warp(x), usual), 0.0)

    def straight(self, x: jax.Array, usual: float = 3.0) -> jax.Array:
        """x without the bend, for the structure that is simple in the original units."""
        standard = jnp.clip((x - self.median) / self.warp.spread, -1e18, 1e18)
        return jnp.where(self.varies, soft_clip(standard, usual), 0.0)

    def outside(self, x: jax.Array) -> jax.Array:
        low, high, value = self.warp(self.low), self.warp(self.high), self.warp(x)
        beyond = jnp.maximum(low - value, value - high) > (high - low) / 8
        return jnp.where(self.varies, beyond, jnp.abs(x - self.median) > 1e-4 * jnp.abs(self.median))


def with_extremes(levels: jax.Array, values: jax.Array, valid: jax.Array) -> jax.Array:
    """Quantiles of a subsample, with the range of all valid values: a rare event may miss the subsample."""
    axes = tuple(range(values.ndim - 1))
    low, high = jnp.where(valid, values, jnp.inf).min(axes), jnp.where(valid, values, -jnp.inf).max(axes)
    return levels.at[0].set(low).at[-1].set(high)


class Channels(struct.PyTreeNode):
    """The scaling of one `Entry`, which is the same at every position."""

    entry: Entry = struct.field(pytree_node=False)
    features: tuple[Features, ...]
    modes: Grid | None  # of a picture that goes to a U-Net

    @classmethod
    def fit(cls, entry: Entry, rows: Sequence[jax.Array], num_valid: jax.Array, adaptive: bool) -> Channels:
        def fit_array(values: jax.Array) -> Features:
            present = jax.vmap(lambda leaves: entry.present(leaves, values.shape[1:]))(rows)
            present = present.reshape(len(values), -1) & (jnp.arange(len(values)) < num_valid)[:, None]
            values = values.reshape(*present.shape, -1)
            count = int(np.clip(2**24 // values.shape[-1], 256, QUANTILE_ROWS))
            picks = (
                jnp.arange(count) % num_valid,
                np.random.RandomState(0).randint(present.shape[1], size=count),
            )
            levels = quantiles(values[picks][jnp.argsort(~present[picks])], present[picks].sum())
            levels = with_extremes(jnp.nan_to_num(levels, posinf=0.0), values, present[..., None])
            return Features.of(choose_warp(levels, -jnp.inf, jnp.inf, adaptive and _bends(entry)), levels)

        arrays = jax.vmap(entry.arrays)(rows)
        features = tuple(map(fit_array, arrays))
        if entry.network is not None:
            return cls(entry, features, None)
        some = arrays[0][jnp.arange(max(2**22 // arrays[0][0].size, 64)) % num_valid]
        return cls(entry, features, Grid.of(features[0].warped(some, USUAL_UNBENT)))

    def arguments(self, leaves: Sequence[jax.Array]) -> tuple[Tree, ...]:
        """What the entry's network is called with, for one observation."""
        entry, usual = self.entry, USUAL if _bends(self.entry) else USUAL_UNBENT
        arrays = [each.warped(a, usual) for each, a in zip(self.features, entry.arrays(leaves), strict=True)]
        if self.modes is not None:
            # A whitened copy shows detail that a blur has made too faint for gradient descent to find.
            white = self.modes.from_modes(self.modes.to_modes(arrays[0]) * jnp.exp(-self.modes.log_sd))
            return (jnp.concatenate([arrays[0], soft_clip(white, USUAL)], -1),)
        if not isinstance(entry.network, Summary):
            shaped = [array.reshape(leaves[i].shape) for array, i in zip(arrays, entry.leaves, strict=True)]
            return (entry.structure.unflatten(shaped),)
        mask = jnp.asarray(entry.present(leaves, arrays[0].shape), arrays[0].dtype)
        return jnp.concatenate(arrays, -1) * mask[..., None], mask

    def is_unfamiliar(self, leaves: Sequence[jax.Array]) -> jax.Array:
        pairs = zip(self.features, self.entry.arrays(leaves), strict=True)
        return jnp.stack(
            [jnp.any(f.outside(a).any(-1) & self.entry.present(leaves, a.shape)) for f, a in pairs]
        ).any()


def _bends(entry: Entry) -> bool:
    return isinstance(entry.network, Summary) and entry.network.bends
