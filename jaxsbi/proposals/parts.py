"""The support, density and quantiles of one NumPyro distribution, where its own are not reliable.

NumPyro reports the last transform's codomain as a transformed distribution's support, and the first
component's as a mixture's. Its densities can be finite outside the support.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import ndtri
from numpyro.distributions import constraints, transforms

from jaxsbi.arrays import Shape, as_float
from jaxsbi.proposals.ranges import Range

_MONOTONE = (
    transforms.AffineTransform,
    transforms.ExpTransform,
    transforms.IdentityTransform,
    transforms.PowerTransform,
    transforms.SigmoidTransform,
    transforms.SoftplusTransform,
)
_MIXTURES = (dist.MixtureSameFamily, dist.MixtureGeneral)
_SAFE_QUANTILE = 1e-6  # at which no quantile function rounds its argument to 0 or 1


class FromDistrax(dist.Distribution):
    """Distrax declares no supports, so this one shows only through the density."""

    pytree_data_fields = ("base",)
    support = constraints.real

    def __init__(self, base: Any) -> None:
        self.base = base
        super().__init__(tuple(base.batch_shape), tuple(base.event_shape))

    @property
    def is_discrete(self) -> bool:
        return not jnp.issubdtype(self.base.dtype, jnp.floating)

    def sample(self, key: Any, sample_shape: Shape = ()) -> jax.Array:
        return self.base.sample(seed=key, sample_shape=sample_shape)

    def log_prob(self, value: Any, intermediates: Any = None) -> jax.Array:
        return self.base.log_prob(value)


class Concatenated(dist.Distribution):
    """A vector of independent scalar or vector distributions, each with a box as its support."""

    pytree_data_fields = ("components",)

    def __init__(self, components: Sequence[dist.Distribution]) -> None:
        self.components = tuple(components)
        super().__init__((), (sum(math.prod(part.shape()) for part in components),), validate_args=False)

    @property
    def support(self) -> Any:  # type: ignore[override]
        ends = zip(*map(bounds, self.components), strict=True)
        return constraints.independent(Range(*map(jnp.hstack, ends)), 1)

    @property
    def is_discrete(self) -> bool:
        return any(part.is_discrete for part in self.components)

    def _split(self, values: Any) -> list[tuple[dist.Distribution, jax.Array]]:
        ends = np.cumsum([0, *(math.prod(part.shape()) for part in self.components)])
        return [
            (part, values[..., start:end].reshape(values.shape[:-1] + part.shape()))
            for part, (start, end) in zip(self.components, itertools.pairwise(ends), strict=True)
        ]

    def _concatenate(self, pieces: Sequence[Any], batch_shape: Shape) -> jax.Array:
        return jnp.concatenate([as_float(piece).reshape(*batch_shape, -1) for piece in pieces], -1)

    def sample(self, key: Any, sample_shape: Shape = ()) -> jax.Array:
        pairs = zip(self.components, jax.random.split(key, len(self.components)), strict=True)
        return self._concatenate([sample(part, key, sample_shape) for part, key in pairs], sample_shape)

    def icdf(self, q: Any) -> jax.Array:
        return self._concatenate([quantile(*pair) for pair in self._split(q)], q.shape[:-1])

    def log_prob(self, value: Any, intermediates: Any = None) -> jax.Array:
        value = as_float(value)
        terms = (_Restricted(part).log_prob(piece) for part, piece in self._split(value))
        return functools.reduce(jnp.add, (term.reshape(*value.shape[:-1], -1).sum(-1) for term in terms))


class Permuted(dist.Distribution):
    """The distribution of ``value[order]``, for a vector whose support is a box."""

    pytree_data_fields = ("base", "order")

    def __init__(self, base: dist.Distribution, order: Any) -> None:
        self.base, self.order = base, np.asarray(order)
        super().__init__((), base.shape(), validate_args=False)

    @property
    def support(self) -> Any:  # type: ignore[override]
        return constraints.independent(Range(*(end[self.order] for end in bounds(self.base))), 1)

    def sample(self, key: Any, sample_shape: Shape = ()) -> jax.Array:
        return sample(self.base, key, sample_shape)[..., self.order]

    def log_prob(self, value: Any, intermediates: Any = None) -> jax.Array:
        original = as_float(value)[..., jnp.argsort(self.order)]
        return _Restricted(self.base).log_prob(original).reshape(*original.shape[:-1], -1).sum(-1)


class _Restricted(dist.Distribution):
    """A density that is zero outside the support, and outside that of every distribution within it."""

    def __init__(self, base: Any) -> None:
        self.base = base
        super().__init__(base.batch_shape, base.event_shape, validate_args=False)

    @property
    def support(self) -> Any:  # type: ignore[override]
        return constraints.independent(constraints.real, self.event_dim)

    def log_prob(self, value: Any, intermediates: Any = None) -> jax.Array:
        support = get_support(self.base)
        is_inside = support(value)
        is_kept = jnp.expand_dims(is_inside, range(-support.event_dim, 0))
        # The substitute keeps NaN out of gradients.
        value = jnp.where(is_kept, value, support.feasible_like(value))
        log_probs = _restrict_children(self.base).log_prob(value)
        is_inside = jnp.all(is_inside, range(support.event_dim - self.event_dim, 0))
        return jnp.where(is_inside & ~jnp.isnan(log_probs), log_probs, -jnp.inf)


def _restrict_children(part: Any) -> Any:
    options: dict[str, Any] = {"validate_args": False}
    if isinstance(part, dist.Independent):
        return dist.Independent(_Restricted(part.base_dist), part.reinterpreted_batch_ndims, **options)
    if isinstance(part, dist.ExpandedDistribution):
        return dist.ExpandedDistribution(_Restricted(part.base_dist), part.batch_shape)
    if isinstance(part, dist.FoldedDistribution):
        return dist.FoldedDistribution(_Restricted(part.base_dist), **options)
    if isinstance(part, dist.MixtureGeneral):
        components = list(map(_Restricted, part.component_distributions))
        return dist.MixtureGeneral(part.mixing_distribution, components, **options)
    if isinstance(part, dist.MixtureSameFamily):
        return dist.MixtureSameFamily(
            part.mixing_distribution, _Restricted(part.component_distribution), **options
        )
    if _overstates_support(part) and type(part).log_prob is dist.TransformedDistribution.log_prob:
        return dist.TransformedDistribution(_Restricted(part.base_dist), part.transforms, **options)
    return part


def unwrapped(part: dist.Distribution) -> dist.Distribution:
    """The distribution under any ``to_event`` and ``expand``."""
    while isinstance(part, dist.Independent | dist.ExpandedDistribution):
        part = part.base_dist
    return part


def list_components(part: dist.Distribution) -> list[dist.Distribution]:
    """The unwrapped components of a `Concatenated`, or else the one distribution."""
    base = unwrapped(part)
    return list(map(unwrapped, base.components)) if isinstance(base, Concatenated) else [base]


def elementwise(support: Any) -> Any:
    """The constraint under any ``to_event``."""
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support


def _is_real(support: Any) -> bool:
    return isinstance(elementwise(support), type(constraints.real))


def _list_transforms(transform: Any) -> list[Any]:
    if isinstance(transform, transforms.ComposeTransform):
        return [inner for part in transform.parts for inner in _list_transforms(part)]
    if isinstance(transform, transforms.IndependentTransform):
        return _list_transforms(transform.base_transform)
    return [transform]


def _overstates_support(part: Any) -> bool:
    """Whether it is a transformed distribution that may not fill its last transform's codomain."""
    if type(part).support is not dist.TransformedDistribution.support:
        return False
    chain = _list_transforms(transforms.ComposeTransform(part.transforms))
    return not (
        _is_real(part.base_dist.support)
        and is_unbounded(part.base_dist)
        and all(_is_real(transform.codomain) for transform in chain[:-1])
    )


def _is_monotone_image(part: Any) -> bool:
    """Whether `_overstates_support`, and its true support is the image of its base's box."""
    return (
        _overstates_support(part)
        and has_box_support(part.base_dist)
        and all(
            isinstance(transform, _MONOTONE) or isinstance(transform.inv, _MONOTONE)
            for transform in _list_transforms(transforms.ComposeTransform(part.transforms))
        )
    )


def has_no_gaps(part: dist.Distribution) -> bool:
    """Whether the density is known to be positive on all of `get_support`."""

    def check_component(base: Any) -> bool:
        if isinstance(base, dist.FoldedDistribution):
            return is_unbounded(base.base_dist)
        if _overstates_support(base):
            return _is_monotone_image(base) and has_no_gaps(base.base_dist)
        return not isinstance(base, (FromDistrax, Permuted, *_MIXTURES))

    return all(map(check_component, list_components(part)))


def is_unbounded(part: dist.Distribution) -> bool:
    """Whether the density is positive everywhere, or on all of a support that is not a box.

    A user's class may declare all the reals, and still return minus infinity.
    """
    return has_no_gaps(part) and all(
        type(base).__module__.startswith("numpyro.")
        and not _overstates_support(base)
        and (_is_real(base.support) or not has_box_support(base))
        for base in list_components(part)
    )


def has_box_support(part: dist.Distribution) -> bool:
    """Whether each coordinate has a range of its own, unlike those of a simplex or an ordered vector."""
    return elementwise(part.support).event_dim == 0


def get_fixed_mask(part: dist.Distribution) -> np.ndarray:
    """Which coordinates, flattened, are constants."""
    base = unwrapped(part)
    if isinstance(base, Concatenated):
        return np.resize(np.concatenate(list(map(get_fixed_mask, base.components))), math.prod(part.shape()))
    return np.full(math.prod(part.shape()), isinstance(base, dist.Delta))


def _derive_bounds(base: Any) -> tuple[jax.Array, jax.Array] | None:
    """The bounds of a distribution whose declared ones can be wrong, or else None."""
    if _is_monotone_image(base):
        ends = jax.vmap(transforms.ComposeTransform(base.transforms))(jnp.stack(bounds(base.base_dist)))
        return ends.min(0), ends.max(0)
    if not isinstance(base, _MIXTURES) or base.is_discrete or not has_box_support(base):
        return None
    if isinstance(base, dist.MixtureSameFamily):
        low, high = bounds(base.component_distribution)
        return low.min(base.mixture_dim), high.max(base.mixture_dim)
    lows, highs = zip(*map(bounds, base.component_distributions), strict=True)
    return functools.reduce(jnp.minimum, lows), functools.reduce(jnp.maximum, highs)


def get_support(part: dist.Distribution) -> Any:
    """The smallest constraint that is known to hold the support."""
    ends = _derive_bounds(unwrapped(part))
    return part.support if ends is None else constraints.independent(Range(*ends), part.event_dim)


def bounds(part: dist.Distribution) -> tuple[jax.Array, jax.Array]:
    """The lowest and highest value of each coordinate, infinite where the support states none."""
    support = elementwise(get_support(part))
    low, high = getattr(support, "lower_bound", -jnp.inf), getattr(support, "upper_bound", jnp.inf)
    return jnp.broadcast_to(as_float(low), part.shape()), jnp.broadcast_to(as_float(high), part.shape())


def clip_to_interior(values: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
    """Move values off the bounds, where a density can be zero or infinite."""
    tiny, (low, high) = jnp.finfo(low.dtype).tiny, jax.lax.stop_gradient((low, high))
    inner_low = jnp.maximum(jnp.nextafter(low, high), low + tiny)
    return jnp.clip(values, inner_low, jnp.minimum(jnp.nextafter(high, low), high - tiny))


def log_density(part: dist.Distribution, value: jax.Array) -> jax.Array:
    """The joint log-density of one sample, minus infinity outside the support."""
    with jax.default_matmul_precision("highest"):
        return jnp.sum(_Restricted(unwrapped(part)).log_prob(value))


def _repair_extremes(part: dist.Distribution, values: jax.Array) -> jax.Array:
    """Bring a sample that rounding put on a bound, or at infinity, inside the support."""
    if _is_real(get_support(part)) or not has_box_support(part) or part.is_discrete:
        return values
    base = unwrapped(part)
    # NumPyro computes these quantiles from a rescaled level, which can round to 0 or 1.
    if any(word in type(base).__name__ for word in ("Half", "Truncated")):
        low, high = (base.icdf(jnp.full(part.shape(), q)) for q in (_SAFE_QUANTILE, 1 - _SAFE_QUANTILE))
        values = jnp.where(jnp.isinf(values), jnp.where(values < 0, low, high), values)
    return clip_to_interior(values, *bounds(part))


def sample(part: dist.Distribution, key: jax.Array, sample_shape: Shape) -> jax.Array:
    """Independent samples, at full precision on accelerators too."""
    with jax.default_matmul_precision("highest"):
        return _repair_extremes(part, jnp.asarray(part.sample(key, sample_shape)))


def quantile(part: dist.Distribution, u: jax.Array) -> jax.Array:
    """Map uniform samples to samples of ``part``. Raises ``NotImplementedError`` where it has no such map."""
    base = unwrapped(part)
    if isinstance(base, dist.MultivariateNormal):
        return base.loc + jnp.einsum("...ij,...j->...i", base.scale_tril, ndtri(u), precision="highest")
    if isinstance(base, dist.Delta):
        return jnp.broadcast_to(base.v, u.shape)
    if isinstance(base, Concatenated):
        return base.icdf(u)
    if base.event_shape or base.is_discrete:
        raise NotImplementedError
    if type(base).icdf is dist.TransformedDistribution.icdf:
        chain = transforms.ComposeTransform(base.transforms)  # type: ignore[attr-defined]
        return _repair_extremes(part, chain(quantile(base.base_dist, jnp.where(chain.sign < 0, 1 - u, u))))  # type: ignore[attr-defined]
    return _repair_extremes(part, jnp.asarray(base.icdf(u)))
