"""A posterior at given observations, as a NumPyro distribution."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
from numpyro.distributions import Distribution, constraints, transforms

from jaxsbi.arrays import Shape, Tree, as_arrays, as_float
from jaxsbi.compiling import jit
from jaxsbi.inference.conditional import Conditional, Reading
from jaxsbi.inference.coordinates import Region
from jaxsbi.layout import Layout, by_path
from jaxsbi.proposals.ranges import Range
from jaxsbi.training.preconditioner import Preconditioner


def event_shape(layout: Layout) -> Shape:
    """An array's own shape, or that of a flattened dict."""
    return layout.shapes[0] if layout.is_array else (layout.size,)


def named_sites(layout: Layout, value: Any) -> Tree:
    """The value of a site in the user's structure. A dict's entries are recorded as sites too."""
    if layout.is_array:
        return value
    tree = layout.unflatten(value)
    return layout.structure.unflatten([numpyro.deterministic(*site) for site in by_path(tree, "").items()])


class PosteriorDistribution(Distribution):
    """Its batch shape is that of the observations, and its event is θ, flattened if θ is a dict."""

    pytree_data_fields = ("conditional", "reading", "log_normaliser")

    def __init__(self, conditional: Conditional, reading: Reading, log_normaliser: jax.Array) -> None:
        self.conditional, self.reading, self.log_normaliser = conditional, reading, log_normaliser
        super().__init__(reading.batch_shape, event_shape(conditional.coordinates.layout))

    @property
    def support(self) -> Any:  # type: ignore[override]
        coordinates = self.conditional.coordinates
        if coordinates.fixed_indices:
            if len(self.event_shape) > 1:
                return constraints.independent(constraints.real, len(self.event_shape))
            return Region(coordinates, *self.conditional.bounds())
        if any(coordinates.bijections):
            if not coordinates.layout.is_array:
                return Region(coordinates, *self.conditional.bounds())
            inner = coordinates.bijections[0].codomain
        else:
            inner = Range(*(end.reshape(self.event_shape) for end in self.conditional.bounds()))
        return constraints.independent(inner, len(self.event_shape) - inner.event_dim)

    def sample(self, key: Any, sample_shape: Shape = ()) -> jax.Array:
        draws = _sample(self.conditional, key, self.reading, math.prod(sample_shape))
        return jnp.moveaxis(draws, -2, 0).reshape(self.shape(sample_shape))

    def log_prob(self, value: Any, intermediates: Any = None) -> jax.Array:
        value = as_float(value)
        flat = value.reshape(*value.shape[: value.ndim - len(self.event_shape)], math.prod(self.event_shape))
        return _log_unnormalised(self.conditional, flat, self.reading) - self.log_normaliser


class InversePreconditioning(transforms.Transform):
    """Maps a posterior's own θ, as one event, to the user's units."""

    def __init__(self, preconditioner: Preconditioner, event_shape: Shape) -> None:
        self.preconditioner, self.event_shape = preconditioner, event_shape

    @property
    def domain(self) -> Any:  # type: ignore[override]
        return constraints.independent(constraints.real, len(self.event_shape))

    codomain = domain  # type: ignore[assignment]

    def _flatten(self, value: Any) -> Any:
        return value.reshape(*value.shape[: value.ndim - len(self.event_shape)], -1)

    def __call__(self, x: Any) -> Any:
        return self.preconditioner.invert(self._flatten(x)).reshape(x.shape)

    def _inverse(self, y: Any) -> Any:
        y = as_arrays(y, "value")
        return self.preconditioner.transform(self._flatten(y)).reshape(y.shape)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> jax.Array:
        return -self.preconditioner.compute_log_slopes(self._flatten(x)).sum(-1)

    def tree_flatten(self) -> Any:
        return (), ((), {"preconditioner": self.preconditioner, "event_shape": self.event_shape})


_sample = jit(Conditional.sample_each, static_argnames="n")
_log_unnormalised = jit(Conditional.log_unnormalised_each)
