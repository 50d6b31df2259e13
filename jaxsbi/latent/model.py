"""Stage two: θ = g(c) + r, with a model of the code c given x, and one of the residual r given c and x."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxsbi.arrays import Tree, as_count, as_float, is_traced
from jaxsbi.compiling import jit
from jaxsbi.estimators import Ensemble, Estimator, FlowMatching, Gaussian
from jaxsbi.estimators.ensemble import DEFAULT_ESTIMATOR, as_ensemble
from jaxsbi.estimators.grids import picture_shape
from jaxsbi.latent.code import Code, as_recipe, decode_rows, encode_rows, learn_code
from jaxsbi.layout import Layout
from jaxsbi.proposals.ranges import Range, RangeTransform
from jaxsbi.training.feed import Feed
from jaxsbi.training.model import MOST_WHITENED, Bounds, Learner, Losses, Model, mirrored_into
from jaxsbi.training.scaling import Leaves

_ROUNDING = 1e-4  # in sd: a residual this small needs no model


@dataclasses.dataclass(frozen=True, init=False, eq=False)
class Latent:
    """Inference on a compact code of θ, for fields, images and long vectors.

    Args:
        estimator: The model of the code given x. By default `FlowMatching` for a spatial or long code,
            and otherwise `fit`'s own default.
        code: As for `fit_code`, or a code that is already fitted.
        residual: The model of what the decoder misses: true for `Gaussian`, any other estimator, or
            false for the paper's deterministic decoder.
        residual_steps: Its training steps, if they are to differ from those given to `fit`.
    """

    estimator: Ensemble | None
    code: Any
    residual: Ensemble | None
    residual_steps: int | None

    def __init__(
        self,
        estimator: Estimator | Ensemble | None = None,
        *,
        code: Any = None,
        residual: Estimator | bool = True,
        residual_steps: int | None = None,
    ) -> None:
        chosen = Gaussian() if residual is True else residual or None
        self.__dict__.update(
            estimator=None if estimator is None else as_ensemble(estimator),
            code=as_recipe(code),
            residual=None if chosen is None else as_ensemble(chosen),
            residual_steps=None if residual_steps is None else as_count(residual_steps, "residual_steps"),
        )


class LatentModel(struct.PyTreeNode):
    """A fitted `Latent`, with the interface of `Model`."""

    code: Code
    edges: RangeTransform  # from the whole line, where `codes` lives, to the range that the codes fill
    codes: Model
    residuals: Model | None
    bounds: Bounds

    has_density = False

    @property
    def is_reparameterised(self) -> bool:
        return all(model.is_reparameterised for model in (self.codes, self.residuals) if model is not None)

    @property
    def ordinary(self) -> jax.Array:
        return self.code.units.mean

    @property
    def steps(self) -> int | None:
        return self.codes.steps

    def describe(self) -> str:
        return f"{self.codes.describe()} on a code of {self.code.shape}"

    def with_steps(self, steps: int) -> LatentModel:
        return self.replace(codes=self.codes.with_steps(steps))

    def rows_per_chunk(self, for_density: bool = False) -> int:
        return min(self.codes.rows_per_chunk(), Gaussian().rows_per_chunk(self.code.layout.size, False))

    def draws_made_for(self, n: int) -> int:
        return self.codes.draws_made_for(n)

    def is_unfamiliar(self, leaves: Leaves) -> jax.Array:
        return self.codes.is_unfamiliar(leaves)

    def read(self, leaves: Leaves) -> Tree:
        return self.codes.read(leaves), leaves

    def draw_codes(self, key: jax.Array, reading: Tree, n: int) -> jax.Array:
        return self.edges(self.codes.draw(key, reading[0], self.codes.bounds, n)[0])

    def draw(self, key: jax.Array, reading: Tree, within: Bounds, n: int) -> tuple[jax.Array, jax.Array]:
        code_key, residual_key = jax.random.split(key)
        return self.complete(
            self.draw_codes(code_key, reading, n),
            reading,
            jax.random.split(residual_key, n),
            lambda residuals, key, read: residuals.draw(key, read, residuals.bounds, 1)[0][0],
            within,
        )

    def complete(
        self, codes: jax.Array, reading: Tree, chance: jax.Array, draw: Callable, within: Bounds
    ) -> tuple[jax.Array, jax.Array]:
        """Decode each code, and let ``draw`` add its residual from one row of ``chance``."""
        residuals = self.residuals
        theta = decode_rows(self.code, codes, restore=residuals is None)

        def refine(chance: jax.Array, code: jax.Array, guess: jax.Array) -> jax.Array:
            # Under vmap, whatever depends on x alone is still computed once.
            assert residuals is not None
            return draw(residuals, chance, residuals.read(_with_code(reading[1], code, self.code), guess))

        if residuals is not None:
            theta = jax.vmap(refine)(chance, codes, theta)
        return mirrored_into(self.bounds, within, theta)

    def log_prob(self, theta: jax.Array, reading: Tree) -> jax.Array:
        raise NotImplementedError("Latent has no density in θ. Use FlowMatching, or a flow, on θ itself.")


@functools.partial(jit, static_argnames="spatial")
def _without_edges(codes: jax.Array, spatial: bool) -> tuple[RangeTransform, jax.Array]:
    """Map to infinity any end where a vector code stops abruptly, as a bounded prior does."""
    low, high = jnp.full(codes.shape[1], -jnp.inf), jnp.full(codes.shape[1], jnp.inf)
    if not spatial and (count := len(codes) // 100) >= 10:
        ordered = jnp.sort(codes, 0)

        def edge(last: jax.Array, inner: jax.Array, otherwise: jax.Array) -> jax.Array:
            # The outer hundredth spans 0.03 sd of a uniform law, and over 0.7 of a normal one.
            gap = jnp.abs(last - inner) / codes.std(0)
            return jnp.where(
                (gap > 1e-4) & (gap < 0.15), last + (last - inner) * max(2 / count, 0.01), otherwise
            )

        low, high = edge(ordered[0], ordered[count], low), edge(ordered[-1], ordered[-1 - count], high)
    edges = RangeTransform(Range(low, high))
    return edges, edges.inv(codes)


@jit
def _largest_miss(code: Code, theta: jax.Array, guess: jax.Array) -> jax.Array:
    return jnp.max(jnp.abs(theta - guess) / code.units.sd)


def _with_code(leaves: Leaves, codes: jax.Array, code: Code) -> Leaves:
    """What the residual model reads. A U-Net sees the code in the decoded picture instead."""
    return leaves if picture_shape(code.layout) else [*leaves, codes]


def _code_block(code: Code, edges: RangeTransform, key: jax.Array, block: tuple) -> tuple:
    """A rare code beyond the edges becomes NaN, and so is left out."""
    return edges.inv(encode_rows(code, block[0], key)), block[1]


def _residual_block(code: Code, key: jax.Array, block: tuple) -> tuple:
    codes = encode_rows(code, block[0], key)
    return block[0], _with_code(block[1], codes, code), decode_rows(code, codes, restore=False)


def learn_latent(
    key: jax.Array,
    latent: Latent,
    learner: Learner,
    theta: jax.Array,
    leaves: Leaves,
    layout: Layout,
    bounds: Bounds,
    feed: Feed | None,
) -> tuple[LatentModel, Losses]:
    """Fit the code, freeze it, and fit the two models. The losses are those of the code's model."""
    keys, grid, theta = jax.random.split(key, 4), picture_shape(layout), as_float(theta)
    learner.form(as_ensemble(Gaussian()), layout.size, grid)  # bad settings must not wait for the code
    code = learn_code(keys[0], theta, layout, latent.code, learner.training, learner.run, feed)
    codes, spatial = encode_rows(code, theta, keys[1]), len(code.shape) > 1
    is_short = not spatial and code.shape[0] <= MOST_WHITENED // 8
    estimator = latent.estimator or (DEFAULT_ESTIMATOR if is_short else as_ensemble(FlowMatching()))
    edges, unbounded = _without_edges(codes, spatial)
    of_codes, losses = learner.at("code").learn(
        keys[2],
        estimator,
        unbounded,
        leaves,
        code.shape if spatial else None,
        feed=feed and feed.then(_code_block, code, edges),
    )
    ok = losses.ok & jnp.isfinite(code.error)
    guess = decode_rows(code, codes, restore=False)
    if latent.residual is None or (not is_traced(guess) and _largest_miss(code, theta, guess) < _ROUNDING):
        return LatentModel(code, edges, of_codes, None, bounds), losses.replace(ok=ok)
    steps = latent.residual_steps or learner.training.steps
    learner = dataclasses.replace(learner, training=dataclasses.replace(learner.training, steps=steps))
    if not grid:
        x = {
            "a": learner.x_layout.unflatten(np.empty((0, learner.x_layout.size))),
            "b": np.empty((0, *code.shape)),
        }
        learner = dataclasses.replace(learner, x_layout=Layout.of("x", x), summary={"a": learner.summary})
    residuals, of_residuals = learner.at("residual").learn(
        keys[3],
        latent.residual,
        theta,
        _with_code(leaves, codes, code),
        grid,
        guess=guess,
        feed=feed and feed.then(_residual_block, code),
    )
    return LatentModel(code, edges, of_codes, residuals, bounds), losses.replace(ok=ok & of_residuals.ok)
