"""The default estimator's optimiser: second-order steps, and a penalty on each layer that sets itself.

The steps are SOAP's (Vyas et al. 2025): Adam in the eigenbasis of each matrix's gradients. In that basis,
Adam's second moments also estimate the loss's curvature. That gives the number of weights which the data
determines, and MacKay's (1992) rule turns it into the penalty that maximises the evidence. So a sharp
problem is not held back, and a noisy one does not overfit.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct, traverse_util

from jaxsbi.arrays import Tree, dot

_MOMENTUM, _SQUARES, _PRODUCTS = 0.9, 0.99, 0.95  # decays of the moving averages
_RECORD_EVERY, _REFRESH_EVERY = 4, 50
_MOST_WORK = 2**28  # size³ of the eigenproblems on one side of a layer
_PENALTY_RANGE = (1e-2, 1e6)
# In e-folds over the whole run. A faster penalty prunes weights that have yet to learn, and a slower one
# lets the network memorise its rows for good.
_PENALTY_SPEED = 30.0
_GAIN = 1.5  # on MacKay's penalty
# Both keep rounding from steering. They are shares of the products' trace, and of the gradient's norm.
_RAMP, _FLOOR = 1e-5, 1e-6


class _Layer(struct.PyTreeNode):
    """What is kept for a matrix, or a stack of them. Each pair is for its inputs and its outputs."""

    momentum: jax.Array
    squares: jax.Array
    products: tuple[Any, Any]
    bases: tuple[Any, Any]  # None for a side that is not rotated
    penalty: jax.Array

    @classmethod
    def of(cls, matrix: jax.Array, by_output: bool) -> _Layer:
        """``by_output`` gives each output a penalty of its own, so that a needless one can vanish."""
        *stack, inputs, outputs = matrix.shape

        def identity(size: int) -> jax.Array | None:
            affordable = math.prod(stack) * size**3 <= _MOST_WORK
            return jnp.broadcast_to(jnp.eye(size), (*stack, size, size)) if affordable else None

        bases, zeros = (identity(inputs), None if by_output else identity(outputs)), jnp.zeros_like(matrix)
        penalty = jnp.ones((*stack, 1, outputs if by_output else 1))
        return cls(zeros, zeros, optax.tree.zeros_like(bases), bases, penalty)

    def rotate(self, matrix: jax.Array, back: bool = False) -> jax.Array:
        left, right = jax.tree.map(jnp.matrix_transpose, self.bases) if back else self.bases
        matrix = matrix if left is None else dot(left, matrix)
        return matrix if right is None else dot(matrix, right.mT)

    def record(self, gradient: jax.Array) -> _Layer:
        pairs = zip(self.products, (gradient, gradient.mT), strict=True)
        return self.replace(
            products=tuple(None if old is None else _PRODUCTS * old + dot(g, g.mT) for old, g in pairs)
        )

    def refresh(self, weights: jax.Array, to_curvature: jax.Array, most_change: jax.Array) -> _Layer:
        """New bases and a new penalty."""
        axes, curvature = (-2,) if self.penalty.shape[-1] > 1 else (-2, -1), self.squares * to_curvature
        determined = jnp.sum(curvature / (curvature + self.penalty), axes, keepdims=True)
        wanted = _GAIN * determined / (jnp.sum(weights**2, axes, keepdims=True) + 1e-12)
        penalty = jnp.clip(wanted, self.penalty / most_change, self.penalty * most_change)
        return self.replace(
            bases=jax.tree.map(_eigenbasis, self.products), penalty=jnp.clip(penalty, *_PENALTY_RANGE)
        )

    def step(
        self, gradient: jax.Array, weights: jax.Array, count: jax.Array, rate: Any, rows: Any, floor: Any
    ) -> tuple:
        """The change of the weights, and the new state."""
        momentum = _MOMENTUM * self.momentum + (1 - _MOMENTUM) * gradient
        squares = _SQUARES * self.squares + (1 - _SQUARES) * self.rotate(gradient) ** 2
        pull = self.penalty / rows
        slope = self.rotate(momentum / (1 - _MOMENTUM**count) + pull * weights)
        # With the penalty in the divisor, even a huge one moves a weight no further than to zero.
        change = -rate * slope / (jnp.sqrt(squares / (1 - _SQUARES**count)) + rate * pull + floor)
        return self.rotate(change, back=True), self.replace(momentum=momentum, squares=squares)


def _eigenbasis(products: jax.Array) -> jax.Array:
    """As rows."""

    def whole(matrices: jax.Array) -> jax.Array:
        return jnp.linalg.eigh(matrices, symmetrize_input=False)[1].mT

    # A faint ramp splits the directions that hold almost nothing, whose basis is otherwise arbitrary.
    trace = jnp.trace(products, axis1=-2, axis2=-1)[..., None, None]
    products += trace * jnp.diag(jnp.linspace(0.0, _RAMP, products.shape[-1]))
    # On a CPU, a batch waits for XLA's threads, and deadlocks if each of those runs a batch of its own.
    in_turn = jnp.vectorize(jax.custom_batching.sequential_vmap(whole), signature="(n,n)->(n,n)")
    return jax.lax.platform_dependent(products, cpu=in_turn, default=whole)


def _matrices(params: Tree) -> dict[str, jax.Array]:
    """Each kernel with its bias as a last row."""
    flat = traverse_util.flatten_dict(params, sep="/")
    return {
        name: jnp.concatenate([kernel, flat[f"{name}_bias"][..., None, :]], -2)
        if f"{name}_bias" in flat
        else kernel
        for name, kernel in flat.items()
        if not name.endswith("_bias")
    }


def _shaped_like(params: Tree, matrices: dict[str, jax.Array]) -> Tree:
    def part(path: tuple, leaf: jax.Array) -> jax.Array:
        name = "/".join(path)
        if name.endswith("_bias"):
            return matrices[name.removesuffix("_bias")][..., -1, :]
        return matrices[name][..., : leaf.shape[-2], :]

    return traverse_util.path_aware_map(part, params)


@jax.custom_batching.custom_vmap
def _for_all_copies(due: jax.Array) -> jax.Array:
    """Copies step together. Unless ``vmap`` is told so, it runs both sides of every branch."""
    return due


@_for_all_copies.def_vmap
def _(size: int, batched: Any, due: jax.Array) -> tuple[jax.Array, bool]:
    return _for_all_copies(due.any()), False


class _State(NamedTuple):
    steps_taken: jax.Array
    usual_norm: jax.Array
    layers: dict[str, _Layer]


def evidence_soap(schedule: Callable, steps: Any, rows: Any, batch_size: int) -> optax.GradientTransformation:
    """For the weights of `init_mlp`, and a loss that is the mean negative log-density of so many rows."""

    def init(params: Tree) -> _State:
        layers = {name: _Layer.of(w, name.endswith("last")) for name, w in _matrices(params).items()}
        return _State(jnp.zeros((), int), jnp.full((), 10.0, float), layers)

    def update(gradients: Tree, state: Any, params: Tree = None) -> tuple[Tree, _State]:
        (count, usual_norm, layers), weights = state, _matrices(params)
        # Only spikes are clipped, since the curvature is read from the gradients' size.
        norm = optax.tree.norm(gradients) + 1e-20
        allowed = jnp.minimum(norm, 2 * usual_norm)
        gradients = _matrices(optax.tree.scale(allowed / norm, gradients))
        most_change = jnp.where(count > steps / 20, jnp.exp(_PENALTY_SPEED * _REFRESH_EVERY / steps), 1.0)

        def record(layers: dict[str, _Layer]) -> dict[str, _Layer]:
            return {name: layer.record(gradients[name]) for name, layer in layers.items()}

        def refresh(layers: dict[str, _Layer]) -> dict[str, _Layer]:
            return {
                name: layer.refresh(weights[name], rows * batch_size, most_change)
                for name, layer in layers.items()
            }

        young = count < _REFRESH_EVERY
        for due, work in (
            (young | (count % _RECORD_EVERY == 0), record),
            ((count + 1) % jnp.where(young, 10, _REFRESH_EVERY) == 0, refresh),
        ):
            layers = jax.lax.cond(_for_all_copies(due), work, lambda same: same, layers)
        changes, rate = {}, schedule(count)
        for name, layer in layers.items():
            changes[name], layers[name] = layer.step(
                gradients[name], weights[name], count + 1, rate, rows, _FLOOR * usual_norm
            )
        return _shaped_like(params, changes), _State(count + 1, 0.9 * usual_norm + 0.1 * allowed, layers)

    return optax.GradientTransformation(init, update)
