"""Autoregressive mixtures: q(z | x) = ∏ᵢ q(zᵢ | z₁ … zᵢ₋₁, x), with a Gaussian mixture for each factor.

Each factor is cut off at the support's edge and renormalised, so no network has to learn a cliff.
To draw from a smaller box, each factor is cut to that box, and the masses that it keeps multiply
into an importance weight: the GHK simulator of Geweke, Hajivassiliou and Keane.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxsbi.arrays import clip, dot, soft_clip
from jaxsbi.estimators.base import Box, Estimator, Pace
from jaxsbi.estimators.lattice import Lattice
from jaxsbi.estimators.truncated import TruncatedMixture
from jaxsbi.networks.mlp import Activation, Weights, init_mlp, masked, mlp, on_columns
from jaxsbi.proposals.hypercube import open_uniform

# Of the outputs that bend a density, beside its centre and scale. So it strays from independent Gaussians
# only as far as the data insists.
_SHAPE_GAIN = 0.3
_MOST_MULTIPLIED = 32
_LEAN_CONTEXT = 16


class _Conditioner(NamedTuple):
    """Gives mixtures on the whole line.

    Attributes:
        every: Maps columns of z to all their mixtures.
        one: ``one(notes, index)`` gives that coordinate's, and a function that makes notes of its value.
        notes: How many arrays of them there are, each with a row for every coordinate.
    """

    every: Callable[[jax.Array], TruncatedMixture]
    one: Callable[[tuple, jax.Array], tuple[TruncatedMixture, Callable]]
    notes: int


class _Autoregressive(Estimator, kw_only=True):
    """Inside, each example is a column."""

    truncate: bool = True

    takes_lattices = True

    @property
    def takes_batches(self) -> bool:
        """Not if a subclass changes a method that `log_probs` would bypass."""
        bypassed = ("condition_on", "log_prob", "loss")
        return all(getattr(type(self), name) is getattr(_Autoregressive, name) for name in bypassed)

    def conditioner(self, x: jax.Array, dim: int) -> _Conditioner:
        """x has a column for each example, or one for all."""
        raise NotImplementedError

    def log_prob(self, z: jax.Array, x: jax.Array, support: Box) -> jax.Array:
        return self.log_probs(z[None], x[None], support)[0]

    def log_probs(self, z: jax.Array, x: jax.Array, support: Box) -> jax.Array:
        """For rows of z. There is one row of x and of the support for each, or one for all."""
        mixtures = self.conditioner(x.T, support.dim).every(z.T)
        if isinstance(support, Lattice):
            held, below, above = (each.T for each in support.cell(z))
            masses = mixtures.log_mass(z.T, below, above, support.cells.exist)
            return jnp.where(held, masses, mixtures.log_prob(z.T)).sum(0)
        if self.truncate:
            low, high = (jnp.broadcast_to(end, z.shape).T for end in support.intervals(z))
            mixtures = mixtures.within(low, high, True if support.bounded is None else support.bounded.any())
        return mixtures.log_prob(z.T).sum(0)

    def sample_within(
        self, key: jax.Array, x: jax.Array, support: Box, target: Box | None, n: int
    ) -> tuple[jax.Array, jax.Array]:
        """x and the boxes may also have a row for each draw. With no ``target``, nothing is cut."""
        conditioner = self.conditioner(jnp.atleast_2d(x).T, support.dim)

        def cut(mixture: TruncatedMixture, uniforms: jax.Array, ends: list) -> tuple[jax.Array, jax.Array]:
            return (mixture.within(*ends[:2]) if self.truncate else mixture).draw(uniforms, *ends[2:])

        def draw_coordinate(drawn: tuple, inputs: tuple[jax.Array, jax.Array]) -> tuple[tuple, jax.Array]:
            (z, notes), (i, uniforms) = drawn, inputs
            offset = jnp.zeros(n) if support.shear is None else dot(_picked(support.shear, i), z)
            mixture, note = conditioner.one(notes, i)
            if target is None:
                value, log_mass = mixture.draw_anywhere(uniforms)
            else:
                # The branch also keeps XLA from fusing the tail areas into one loop too large to vectorise.
                value, log_mass = jax.lax.cond(
                    True if target.bounded is None else target.bounded[i],
                    cut,
                    lambda mixture, uniforms, _: mixture.draw_anywhere(uniforms),
                    mixture,
                    uniforms,
                    [end.T[i] - offset for box in (support, target) for end in (box.low, box.high)],
                )
            value = support.snap(value, offset, lambda values: values[i])
            put = functools.partial(jax.lax.dynamic_update_index_in_dim, index=i, axis=0)
            return jax.tree.map(put, drawn, (value, note(value))), log_mass

        blank = jnp.zeros((support.dim, n))
        (z, _), log_masses = jax.lax.scan(
            draw_coordinate,
            (blank, (blank,) * conditioner.notes),
            (jnp.arange(support.dim), open_uniform(key, (support.dim, 2, n))),
        )
        return z.T, log_masses.sum(0)


def _picked(stacked: jax.Array, index: jax.Array) -> jax.Array:
    """Among a few, by a product: on a CPU, a slice stops every loop that reads it from vectorising."""
    if len(stacked) > _MOST_MULTIPLIED or stacked.shape[-1] > 256:
        return stacked[index]
    return jnp.tensordot(jnp.arange(len(stacked)) == index, stacked, 1, precision="highest")


class AutoregressiveMixture(_Autoregressive, kw_only=True):
    """One network reads x and gives a correlated Gaussian. A small head for each parameter reshapes it.

    The heads see the earlier parameters as that Gaussian's standard residuals, so they work at the
    posterior's own scale, however sharp it is.

    Attributes:
        width, depth: Units and residual layers of the network that reads x.
        context: How many of those units the heads see.
        head_width, head_depth: Units and residual layers of each head.
        components: Gaussians in each mixture.
        truncate: Cut the mixtures off at the proposal's bounds.
    """

    width: int = 64
    depth: int = 3
    context: int = 32
    head_width: int = 32
    head_depth: int = 2
    components: int = 8

    untrained_variance = 0.93

    @nn.nowrap
    def pace(self, on_grid: bool) -> Pace:
        return Pace(steps_per_root=20, evidence=True)

    @nn.compact
    def conditioner(self, x: jax.Array, dim: int) -> _Conditioner:
        context, earlier = min(self.context, self.width), jnp.tri(dim, k=-1)
        trunk = self.param("trunk", init_mlp, len(x), self.width, self.depth, 2 * dim)
        heads = self.param(
            "heads",
            init_mlp,
            dim + context,
            self.head_width,
            self.head_depth,
            2 + 3 * self.components,
            (dim,),
        )
        gates = min(_LEAN_CONTEXT, self.width)
        slopes = self.param("last", nn.initializers.zeros, (gates + 1, dim * dim), float)
        summary = mlp({k: v for k, v in trunk.items() if "last" not in k}, x, layer=on_columns)
        mean, log_sd = jnp.split(on_columns(trunk["last"], trunk["last_bias"], summary), 2)
        log_sd = clip(log_sd, -10.0, 4.0)
        slopes = (_SHAPE_GAIN * slopes.T.reshape(dim, dim, -1) * earlier[..., None]).swapaxes(1, 2)
        gate = jnp.pad(summary[-gates:], ((0, 1), (0, 0)), constant_values=1.0)
        # Joining the summary to the bias does its product once for all draws at one observation.
        heads = heads | {
            "first": heads["first"][:, :dim] * earlier[..., None],
            "first_bias": dot(heads["first"][:, dim:].mT, summary[:context]) + heads["first_bias"][..., None],
        }

        def head(weights: Weights, mean: Any, log_sd: Any, lean: Any, standard: Any) -> TruncatedMixture:
            outputs = _SHAPE_GAIN * mlp(weights, standard, layer=on_columns)
            centre = mean + jnp.exp(log_sd) * (lean + outputs[0])
            return TruncatedMixture.from_outputs(outputs[2:], centre, log_sd + outputs[1])

        def lean_on(residuals: jax.Array, slopes: jax.Array) -> jax.Array:
            if x.shape[1] == 1:
                return dot(dot(gate[:, 0], slopes), residuals)
            return jnp.sum(dot(slopes, residuals) * gate, -2)

        def every(z: jax.Array) -> TruncatedMixture:
            residuals = _residuals(z, mean, log_sd)
            lean = lean_on(residuals, slopes)
            return jax.vmap(head, (0, 0, 0, 0, None))(
                heads, mean, log_sd, lean, soft_clip(residuals - lean, 4.0)
            )

        def one(notes: tuple, index: jax.Array) -> tuple[TruncatedMixture, Callable]:
            weights, own, centre, scale = jax.tree.map(
                lambda a: _picked(a, index), (heads, slopes, mean, log_sd)
            )
            lean = lean_on(notes[0], own)

            def note(value: jax.Array) -> tuple[jax.Array, jax.Array]:
                residual = _residuals(value, centre, scale)
                return residual, soft_clip(residual - lean, 4.0)

            return head(weights, centre, scale, lean, notes[1]), note

        return _Conditioner(every, one, 2)


def _residuals(z: jax.Array, mean: jax.Array, log_sd: jax.Array) -> jax.Array:
    return clip((z - mean) * jnp.exp(-log_sd), -1e3, 1e3)


class MADE(_Autoregressive, kw_only=True):
    """One masked network gives every parameter's mixture.

    Attributes:
        width: Units in each layer.
        depth: Residual layers.
        components: Gaussians in each mixture.
        activation: The nonlinearity.
        truncate: Cut the mixtures off at the proposal's bounds.
    """

    width: int = 128
    depth: int = 3
    components: int = 10
    activation: Activation = jax.nn.silu

    @nn.compact
    def conditioner(self, x: jax.Array, dim: int) -> _Conditioner:
        weights = self.param(
            "network", init_mlp, dim + len(x), self.width, self.depth, dim * 3 * self.components
        )
        weights = masked(weights, jnp.arange(dim), dim)

        def outputs(z: jax.Array) -> jax.Array:
            inputs = jnp.concatenate([soft_clip(z, 6.0), jnp.broadcast_to(x, (len(x), z.shape[1]))])
            return mlp(weights, inputs, self.activation, on_columns).reshape(dim, -1, z.shape[1])

        return _Conditioner(
            lambda z: TruncatedMixture.from_outputs(outputs(z)),
            lambda notes, i: (TruncatedMixture.from_outputs(outputs(*notes)[i]), lambda value: (value,)),
            1,
        )
