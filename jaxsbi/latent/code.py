"""Stage one: a code for θ, fitted on θ alone."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxsbi.arrays import Shape, Tree, as_arrays, as_float, dot, is_traced, map_in_chunks, require_key
from jaxsbi.compiling import jit
from jaxsbi.estimators.base import Box
from jaxsbi.estimators.grids import picture_shape
from jaxsbi.latent.autoencoder import Autoencoder, InfoVAE, shrinkage
from jaxsbi.latent.linear import (
    PCA,
    Coarsening,
    LowPass,
    Projection,
    fit_coarsening,
    fit_projection,
    leading_axes,
)
from jaxsbi.layout import Layout
from jaxsbi.training import Rows, Run, Training, train
from jaxsbi.training.entries import MOST_VALUES
from jaxsbi.training.feed import Feed
from jaxsbi.training.wide import Units, require_resolved

MIN_EXAMPLES = 10
_MOST_COMPONENTS = 64
_MOST_CODE_VALUES = 4096
_LOSSLESS = 1e-4  # of the variance
_GOOD_ENOUGH = 0.05
_WORTH_LEARNING = 0.7  # of the linear code's error

type Coder = Projection | Coarsening | Autoencoder


class Code(struct.PyTreeNode):
    """A fitted code. Its methods take any batch axes, and θ in the user's structure and units.

    Attributes:
        shape: Of one code.
        error: The share of θ's variance that a reconstruction misses, on held-out examples.
    """

    layout: Layout = struct.field(pytree_node=False)
    shape: Shape = struct.field(pytree_node=False)
    units: Units
    coder: Coder
    error: jax.Array

    def __repr__(self) -> str:
        kind = {Projection: PCA, Coarsening: LowPass, Autoencoder: InfoVAE}[type(self.coder)].__name__
        return f"Code({kind}, theta={self.layout.describe()}, shape={self.shape})"

    def encode(self, theta: Any, key: jax.Array | None = None) -> jax.Array:
        """The mean code, or with a key, a draw of the encoder."""
        flat = self.layout.flatten(theta)
        return encode_rows(self, flat.reshape(-1, flat.shape[-1]), key).reshape(*flat.shape[:-1], *self.shape)

    def decode(self, codes: Any) -> Tree:
        flat = Layout.of("codes", np.empty((0, *self.shape))).flatten(codes)
        theta = decode_rows(self, flat.reshape(-1, flat.shape[-1]), restore=True)
        return self.layout.unflatten(theta.reshape(*flat.shape[:-1], -1))

    def reconstruct(self, theta: Any) -> Tree:
        return self.decode(self.encode(theta))


def _each(function: Any, rows: jax.Array, dim: int) -> Any:
    return map_in_chunks(function, rows, max(2**16 // dim, 1))


@jit
def encode_rows(code: Code, theta: jax.Array, key: jax.Array | None) -> jax.Array:
    mean, sd = _each(
        lambda one: code.coder.encode(code.units.standardise(one)), as_float(theta), theta.shape[1]
    )
    return mean if key is None else mean + sd.reshape(len(mean), -1) * jax.random.normal(key, mean.shape)


@functools.partial(jit, static_argnames="restore")
def decode_rows(code: Code, codes: jax.Array, restore: bool) -> jax.Array:
    """Without ``restore``, bounds and constants are left for the residual model to impose."""
    standard = _each(code.coder.decode, as_float(codes), code.layout.size)
    return code.units.restore(standard) if restore else code.units.unclipped(standard)


def fit_code(
    key: jax.Array,
    theta: Any,
    code: Any = None,
    *,
    progress: bool = True,
    devices: Any = None,
    checkpoint: Any = None,
    checkpoint_every: float = 60.0,
    **training: Any,
) -> Code:
    """Fit a code to draws of θ, which need no simulations. `Latent` can reuse it.

    Args:
        key: Random key.
        theta: Examples along the first axis.
        code: A `PCA`, a `LowPass` or an `InfoVAE`; or the size or shape of an `InfoVAE`. By default the
            data chooses the size, and an `InfoVAE` is kept only if it clearly beats the linear code.
        progress, devices, checkpoint, checkpoint_every, **training: As for `fit`.
    """
    require_key(key)
    theta = as_arrays(theta, "theta")
    layout = Layout.of("theta", theta)
    flat = layout.flatten(theta)
    if flat.ndim != 2 or len(flat) < MIN_EXAMPLES or layout.size > MOST_VALUES:
        raise ValueError(
            f"A code needs {MIN_EXAMPLES} or more rows of at most {MOST_VALUES:,} values; got {flat.shape}."
        )
    if not is_traced(flat) and not np.isfinite(flat).all():
        raise ValueError("theta holds NaN or infinity.")
    require_resolved(flat, "theta")
    return learn_code(
        key,
        flat,
        layout,
        as_recipe(code),
        Training(**training),
        Run.of(progress, devices, checkpoint, checkpoint_every),
    )


def as_recipe(code: Any) -> Any:
    if code is None or isinstance(code, PCA | LowPass | Code):
        return code
    if not isinstance(code, InfoVAE | int | np.integer | tuple | list):
        raise TypeError(
            f"code must be a size, a shape, PCA, LowPass, InfoVAE or a fitted code; got {code!r}."
        )
    network = code if isinstance(code, InfoVAE) else InfoVAE(code)
    return network.clone(size=network.shape)


def learn_code(
    key: jax.Array,
    theta: jax.Array,
    layout: Layout,
    recipe: Any,
    training: Training,
    run: Run,
    feed: Feed | None = None,
) -> Code:
    """`fit_code` on checked, flat rows."""
    if isinstance(recipe, Code):
        if (recipe.layout.structure, recipe.layout.shapes) != (layout.structure, layout.shapes):
            raise ValueError(f"The code is for {recipe.layout.describe()}, but theta is {layout.describe()}.")
        return recipe
    grid, (order_key, training_key) = picture_shape(layout), jax.random.split(key)
    units, z = _standardise(order_key if feed is None or feed.is_fresh else None, theta, grid)
    feed = feed and feed.then(_standardised_block, units)
    held_out = max(min(math.floor(training.validation * len(z)), 256 if grid else 1000), 1)

    def fitted(recipe: Any) -> Code:
        shape = _checked_shape(recipe, layout, grid, len(z) - held_out)
        if isinstance(recipe, InfoVAE):
            network = recipe.clone(theta_shape=grid or (layout.size,))
            coder: Coder = _train(training_key, network, z, held_out, training, run.at("autoencoder"), feed)
        else:
            coder = _fit_linear(z, held_out, shape, grid)
        return Code(layout, shape, units, coder, _error(coder, z[:held_out]))

    if recipe is not None:
        return fitted(recipe)
    if is_traced(z):
        raise ValueError("Under jit or vmap the data cannot choose a code's shape. Pass Latent(code=...).")
    if grid is None:
        linear, size = fitted(PCA(_enough_components(z[held_out:]))), None
    else:
        linear, size = _coarsest_good_enough(fitted, grid)
    # A linear code is easier to infer, and the residual model repairs a small loss.
    if linear.error < 2 * _GOOD_ENOUGH:
        return linear
    learnt = fitted(InfoVAE(size or linear.shape))
    return learnt if learnt.error < _WORTH_LEARNING * linear.error else linear


def _checked_shape(recipe: Any, layout: Layout, grid: Shape | None, examples: int) -> Shape:
    shape = (
        (recipe.size,) if isinstance(recipe, PCA) else recipe.shape if isinstance(recipe, InfoVAE) else None
    )
    if shape is not None and len(shape) == 1:
        if shape[0] > min(layout.size, examples):
            raise ValueError(
                f"A code of {shape[0]} values needs at least as many parameters, and examples to train on; "
                f"there are {layout.size} and {examples}."
            )
        return shape
    if grid is None:
        raise ValueError(f"A spatial code needs a θ of (rows, columns[, channels]); got {layout.describe()}.")
    if shape is not None:
        shrinkage(grid, shape)
        return shape
    if recipe.rows > grid[0] or recipe.columns > grid[1]:
        raise ValueError(f"{recipe} is finer than theta, {grid[:2]}.")
    return (recipe.rows, recipe.columns, grid[2])


def _enough_components(z: jax.Array) -> int:
    """All that there are, if they are few. Otherwise enough for most of the variance."""
    lost = np.asarray(_lost_by_components(z, min(_MOST_COMPONENTS, *z.shape)))
    lossless = lost[-1] < _LOSSLESS and (lost >= _LOSSLESS).sum() < z.shape[1] // 2
    return min(1 + int((lost >= (_LOSSLESS if lossless else _GOOD_ENOUGH)).sum()), len(lost))


def _coarsest_good_enough(fitted: Any, grid: Shape) -> tuple[Code, Shape]:
    """A `LowPass` code, and the shape of an `InfoVAE` with as many values."""

    def sides(factor: int) -> Shape:
        return math.ceil(grid[0] / factor), math.ceil(grid[1] / factor)

    factor = 2
    while math.prod(sides(factor)) * grid[2] > _MOST_CODE_VALUES and max(sides(factor)) > 1:
        factor *= 2
    code = fitted(LowPass(*sides(factor)))
    while (
        min(sides(2 * factor)) >= 8 and (coarser := fitted(LowPass(*sides(2 * factor)))).error < _GOOD_ENOUGH
    ):
        code, factor = coarser, 2 * factor
    return code, (*sides(2 * factor), 4 * grid[2])


@functools.partial(jit, static_argnames="grid")
def _standardise(key: jax.Array | None, theta: jax.Array, grid: Shape | None) -> tuple[Units, jax.Array]:
    units = Units.fit(as_float(theta), grid)
    return units, units.standardise(
        as_float(theta if key is None else theta[jax.random.permutation(key, len(theta))])
    )


def _rows(z: jax.Array, held_out: int) -> Rows:
    return Rows(z, None, Box(jnp.zeros(0), jnp.zeros(0), None), jnp.asarray(held_out), jnp.asarray(len(z)))


def _standardised_block(units: Units, key: jax.Array, block: tuple) -> Rows:
    return _rows(units.standardise(as_float(block[0])), 0)


@functools.partial(jit, static_argnames="count")
def _lost_by_components(z: jax.Array, count: int) -> jax.Array:
    return 1 - jnp.cumsum(jnp.sum(dot(z, leading_axes(z, count)) ** 2, 0)) / jnp.sum(z**2)


@functools.partial(jit, static_argnames=("held_out", "shape", "grid"))
def _fit_linear(z: jax.Array, held_out: int, shape: Shape, grid: Shape) -> Coder:
    return (
        fit_projection(z[held_out:], *shape) if len(shape) == 1 else fit_coarsening(z[held_out:], grid, shape)
    )


@jit
def _error(coder: Coder, z: jax.Array) -> jax.Array:
    missed = _each(lambda one: jnp.mean((one - coder.decode(coder.encode(one)[0])) ** 2), z, z.shape[1])
    return missed.mean() / jnp.mean(z**2)


@functools.partial(jit, static_argnames=("held_out", "size"))
def _principal_start(z: jax.Array, held_out: int, size: int) -> Tree:
    axes = fit_projection(z[held_out:], size).axes
    return {"axes": axes, "sd": jnp.maximum(dot(z, axes).std(0), 1e-2)}


def _train(
    key: jax.Array,
    network: InfoVAE,
    z: jax.Array,
    held_out: int,
    training: Training,
    run: Run,
    feed: Feed | None,
) -> Autoencoder:
    spatial = len(network.shape) > 1
    given = None if spatial else _principal_start(z, held_out, *network.shape)
    plan = training.plan(feed.count if feed else len(z), z.shape[1], network.pace(spatial))
    history = train(
        key,
        network,
        _rows(z, held_out),
        plan.validating_on(len(z), training.validation),
        1,
        run,
        given=given,
        feed=feed,
    )
    return Autoencoder(network, jax.tree.map(lambda leaf: leaf[0], history.params))
