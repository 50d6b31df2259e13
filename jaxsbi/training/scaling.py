"""What the networks see in place of θ and x."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxsbi.arrays import Shape, as_float, find_first_copies, soft_clip
from jaxsbi.compiling import jit
from jaxsbi.estimators.grids import Scene
from jaxsbi.estimators.lattice import Cells
from jaxsbi.training.entries import Entries
from jaxsbi.training.features import QUANTILE_ROWS, USUAL, USUAL_UNBENT, Channels, Features, with_extremes
from jaxsbi.training.linear import Affine, Moments, Sample, Scatter
from jaxsbi.training.steps import Rows
from jaxsbi.training.warps import choose_warp, quantiles
from jaxsbi.training.whitening import Whitening
from jaxsbi.training.wide import WideWhitening

_SPARE_COLUMNS = 8  # beyond those that θ can explain; fewer say little about a noise level

type Leaves = Sequence[jax.Array]
"""The arrays of x, in the order of its layout."""


@dataclasses.dataclass(frozen=True)
class Form:
    """The choices that shapes and settings make."""

    entries: Entries
    grid: Shape | None  # of θ, if the estimator takes it as a picture
    wide: bool
    adaptive: bool  # if not, θ and x are only standardised
    # Whether x stands in θ's place. Noise is usually simple in x's own units and axes, so those change less.
    of_data: bool = False


class Scaling(struct.PyTreeNode):
    """Maps one x to what an estimator reads, and one flat θ to z and back."""

    form: Form = struct.field(pytree_node=False)
    theta: Whitening | WideWhitening
    x: Features
    channels: tuple[Channels, ...]
    sphering: Affine  # whitens warped x
    usual_distance: jax.Array
    scatter: Scatter | None

    def read(self, leaves: Leaves, guess: Any = None) -> tuple[jax.Array | Scene, jax.Array]:
        """The features, and the prediction that z is the residual of."""
        x = self.form.entries.columns(leaves)
        vector = self.x.warped(x)
        prediction, further = self.theta.predict(_with_scatter(vector, x, self.x, self.scatter), guess)
        if self.form.adaptive:
            # However many columns x has, together they weigh as much as a few summaries.
            columns = min(2 / len(x), 1) ** 0.5 * jnp.concatenate([vector, self.x.straight(x)])
            vector = jnp.concatenate([columns, *further])
        if not self.channels and not self.form.grid:
            return vector, prediction
        entries = tuple(each.arguments(leaves) for each in self.channels if each.entry.network is not None)
        images = tuple(each.arguments(leaves)[0] for each in self.channels if each.entry.network is None)
        return Scene(vector, entries, images, prediction if self.form.grid else None), prediction

    def is_unfamiliar(self, leaves: Leaves) -> jax.Array:
        """Whether x lies clearly outside the training data, in one entry or in their combination."""
        x = self.form.entries.columns(leaves)
        near = jnp.linalg.norm(self.sphering(self.x.warped(x))) <= 1.5 * self.usual_distance
        return jnp.stack(
            [self.x.outside(x).any(), ~near, *(c.is_unfamiliar(leaves) for c in self.channels)]
        ).any()


def _with_scatter(warped: jax.Array, x: jax.Array, features: Features, scatter: Scatter | None) -> jax.Array:
    if scatter is None:
        return warped
    return jnp.concatenate([warped, soft_clip(scatter(features.straight(x, USUAL_UNBENT)), USUAL)], -1)


def valid_rows(theta: jax.Array, leaves: Leaves) -> jax.Array:
    return jnp.stack([jnp.isfinite(a).reshape(len(a), -1).all(1) for a in (theta, *leaves)]).all(0)


@functools.partial(jit, static_argnames=("form", "validation", "most_held_out", "shuffle"))
def prepare(
    key: jax.Array,
    theta: jax.Array,
    leaves: Leaves,
    guess: jax.Array | None,
    bounds: tuple[jax.Array, jax.Array],
    cells: Cells | None,
    wider: Moments | None,
    form: Form,
    validation: float,
    most_held_out: int,
    shuffle: bool,
    variance: float,
) -> tuple[Scaling, Rows]:
    """Shuffle the rows, choose the scaling and apply it, as one program."""
    # A likelihood's target is x, whose repeats are ordinary.
    priorities, has_repeats = draw_priorities(key, theta, not form.of_data and not form.wide)
    (theta, leaves, guess), num_valid = _valid_first(priorities if shuffle else None, theta, leaves, guess)
    row, dither_key = jnp.arange(len(theta)), jax.random.fold_in(key, 1)
    num_held_out = jnp.clip(jnp.floor(validation * num_valid).astype(int), 1, most_held_out)
    x = jax.vmap(form.entries.columns)(leaves)
    theta_warp, features = _fit_warps(theta[:, :0] if form.wide else theta, x, bounds, num_valid, form)
    warped, used = features.warped(x), (row >= num_held_out) & (row < num_valid)
    sample = _without_outliers(used, warped)
    whitening: Whitening | WideWhitening
    scatter = None
    if form.wide:
        held_out = Sample(as_float(row < num_held_out))
        whitening = WideWhitening.fit(dither_key, theta, warped, guess, sample, held_out, form.grid)
    elif form.adaptive:
        if x.shape[1] >= 2 * theta.shape[1] + _SPARE_COLUMNS:
            scatter = Scatter.fit(features.straight(x, USUAL_UNBENT), theta_warp(theta), sample)
        columns = _with_scatter(warped, x, features, scatter)
        whitening = Whitening.fit(
            theta_warp, theta_warp(theta), columns, sample, wider, not form.of_data, variance
        )
        whitening = whitening.replace(cells=cells)
    else:
        whitening = Whitening.standard(theta_warp, x.shape[1])
    channels = tuple(Channels.fit(entry, leaves, num_valid, form.adaptive) for entry in form.entries.entries)
    scaling = Scaling(form, whitening, features, channels, *_familiar(warped, sample, num_held_out), scatter)
    scaled = _scaled(scaling, bounds, dither_key, theta, leaves, guess)
    return scaling, Rows(*scaled, num_held_out, num_valid, has_repeats & shuffle)


def _without_outliers(used: jax.Array, warped: jax.Array) -> Sample:
    return Sample(used * jnp.where(jnp.abs(warped).max(1) < USUAL, 1.0, 1e-3))


def block_moments(scaling: Scaling, key: jax.Array, block: tuple) -> Moments:
    """A last stage for a feed, whose sums let `prepare` find fainter summaries on a second call."""
    assert isinstance(scaling.theta, Whitening)
    (theta, leaves, _), num_valid = _valid_first(None, *block)
    x = jax.vmap(scaling.form.entries.columns)(leaves)
    warped = scaling.x.warped(x)
    sample = _without_outliers(jnp.arange(len(x)) < num_valid, warped)
    return Moments.of(_with_scatter(warped, x, scaling.x, scaling.scatter), scaling.theta.warp(theta), sample)


def scale_block(scaling: Scaling, bounds: tuple[jax.Array, jax.Array], key: jax.Array, block: tuple) -> Rows:
    """The last stage of a feed. A block holds flat θ, x's arrays, and perhaps a guess."""
    block, num_valid = _valid_first(None, *block)
    return Rows(*_scaled(scaling, bounds, key, *block), jnp.zeros_like(num_valid), num_valid)


def draw_priorities(key: jax.Array, theta: jax.Array, group: bool = True) -> tuple[jax.Array, jax.Array]:
    """What `prepare` sorts the rows by, to hold out the first; and whether many rows repeat a θ.

    With ``group``, runs at one θ share a priority. Otherwise validation would reward memorising those θ.
    """
    priorities = jax.random.uniform(key, (len(theta),))
    if not group:
        return priorities, jnp.zeros((), bool)
    first = find_first_copies(as_float(theta))
    has_repeats = jnp.mean(first != jnp.arange(len(theta))) > 0.1
    return jnp.where(has_repeats, priorities[first], priorities), has_repeats


def _valid_first(
    priorities: jax.Array | None, theta: jax.Array, leaves: Leaves, guess: Any = None
) -> tuple[tuple, jax.Array]:
    """Sorted by any priorities. Copies of the first valid row stand in for the others."""
    arrays = jax.tree.map(as_float, (theta, leaves, guess))
    valid = valid_rows(*arrays[:2])
    order = jnp.argsort(~valid if priorities is None else jnp.where(valid, priorities, 2.0))
    order = jnp.where(jnp.arange(len(order)) < valid.sum(), order, order[0])
    return jax.tree.map(lambda array: array[order], arrays), valid.sum()


def _scaled(
    scaling: Scaling,
    bounds: tuple[jax.Array, jax.Array],
    key: jax.Array,
    theta: jax.Array,
    leaves: Leaves,
    guess: Any,
) -> tuple[jax.Array, Any, Any]:
    read, predictions = jax.vmap(scaling.read)(leaves, guess)
    return scaling.theta.targets(key, theta, predictions), read, scaling.theta.box(*bounds, predictions)


def _fit_warps(
    theta: jax.Array, x: jax.Array, bounds: tuple[jax.Array, jax.Array], num_valid: jax.Array, form: Form
) -> tuple[Any, Features]:
    """Of θ and x together, which compiles the search once."""
    dim = theta.shape[1]
    levels = quantiles(jnp.concatenate([theta, x], 1)[:QUANTILE_ROWS], jnp.minimum(num_valid, QUANTILE_ROWS))
    levels = levels.at[:, dim:].set(with_extremes(levels[:, dim:], x, jnp.array(True)))
    lows, highs = (jnp.pad(end[:dim], (0, x.shape[1]), constant_values=jnp.inf) for end in bounds)
    reluctant = form.of_data & (np.arange(levels.shape[1]) < dim)
    warps = choose_warp(levels, lows, highs, form.adaptive, reluctant)
    theta_warp, x_warp = (jax.tree.map(lambda a, s=s: a[s], warps) for s in (slice(dim), slice(dim, None)))
    return theta_warp, Features.of(x_warp, levels[:, dim:])


def _familiar(warped: jax.Array, sample: Sample, num_held_out: jax.Array) -> tuple[Affine, jax.Array]:
    """A map that whitens warped x, and the distance from the centre that nearly all new rows lie within."""
    centre = sample.mean(warped)
    sphering = Affine(centre, sample.sphering(warped - centre, 1e-4)[1].T, jnp.zeros(()))
    distances = jnp.linalg.norm(sphering(warped[:QUANTILE_ROWS]), axis=1, keepdims=True)
    usual = quantiles(distances, jnp.minimum(num_held_out, QUANTILE_ROWS))[-3, 0]
    return sphering, jnp.maximum(usual, np.sqrt(warped.shape[1]) + 1.5)
