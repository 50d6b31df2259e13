"""Distrax and SciPy distributions, and lists of distributions, as NumPyro ones."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import ndtr, ndtri
from numpyro.distributions import constraints
from scipy import special

from jaxsbi.arrays import Shape, as_float
from jaxsbi.proposals.hypercube import open_uniform
from jaxsbi.proposals.parts import Concatenated, FromDistrax, has_box_support

_MAX_SCORE, _KNOT_COUNT = 5.5, 2049  # float32 has no quantile level beyond that normal score

# SciPy's families in their standard form, by their shape parameters.
_STANDARD_FAMILIES: dict[str, Callable[..., dist.Distribution]] = {
    "beta": dist.Beta,
    "cauchy": dist.Cauchy,
    "expon": dist.Exponential,
    "gamma": dist.Gamma,
    "halfcauchy": dist.HalfCauchy,
    "halfnorm": dist.HalfNormal,
    "laplace": dist.Laplace,
    "lognorm": lambda s: dist.LogNormal(0.0, s),
    "loguniform": dist.LogUniform,
    "reciprocal": dist.LogUniform,
    "t": dist.StudentT,
    "bernoulli": dist.Bernoulli,
    "binom": lambda n, p: dist.Binomial(n.astype(int), p),
    "poisson": dist.Poisson,
}


class Tabulated(dist.Distribution):
    """A scalar distribution, interpolated between its quantiles at evenly spaced normal scores."""

    pytree_data_fields = ("knots", "log_densities")

    def __init__(self, knots: Any, log_densities: Any) -> None:
        self.knots, self.log_densities = as_float(knots), as_float(log_densities)
        super().__init__(validate_args=False)

    @property
    def support(self) -> Any:  # type: ignore[override]
        return constraints.interval(self.knots[0], self.knots[-1])

    def _get_scores(self) -> jax.Array:
        return jnp.linspace(-_MAX_SCORE, _MAX_SCORE, len(self.knots))

    def cdf(self, value: Any) -> jax.Array:
        return ndtr(jnp.interp(as_float(value), self.knots, self._get_scores()))

    def icdf(self, q: Any) -> jax.Array:
        return jnp.interp(ndtri(as_float(q)), self._get_scores(), self.knots)

    def sample(self, key: Any, sample_shape: Shape = ()) -> jax.Array:
        return self.icdf(open_uniform(key, sample_shape))

    def log_prob(self, value: Any, intermediates: Any = None) -> jax.Array:
        return jnp.interp(as_float(value), self.knots, self.log_densities, -jnp.inf, -jnp.inf)


def _is_from_library(part: Any, package: str) -> bool:
    return any(base.__module__.startswith(f"{package}.") for base in type(part).__mro__)


def is_foreign(part: Any) -> bool:
    """Whether it is a distribution of Distrax or SciPy."""
    return _is_from_library(part, "distrax") or _is_from_library(part, "scipy.stats")


def as_numpyro(part: Any, name: str) -> dist.Distribution:
    """Convert a NumPyro, Distrax or SciPy distribution, or a list with one for each column."""
    if isinstance(part, dist.Distribution):
        return part
    if _is_from_library(part, "distrax"):
        return _convert_distrax(part, name)
    if _is_from_library(part, "scipy.stats"):
        return _convert_scipy(part, name)
    if isinstance(part, list | tuple) and part:
        return concatenate_distributions({f"{name}[{i}]": entry for i, entry in enumerate(part)})
    raise TypeError(
        f"{name} must be a NumPyro, Distrax or SciPy distribution, or a list or dict of them; "
        f"got {type(part).__name__}."
    )


def concatenate_distributions(entries: dict[str, Any]) -> Concatenated:
    """One distribution of a vector. The keys name its entries in errors."""
    components = {name: as_numpyro(entry, name) for name, entry in entries.items()}
    for name, part in components.items():
        if len(part.shape()) > 1 or not has_box_support(part):
            raise ValueError(
                f"{name} must be a scalar or vector with a range for each coordinate; got "
                f"{type(part).__name__} of shape {part.shape()}. Make theta a dict to use it."
            )
    return Concatenated(list(components.values()))


def _convert_distrax(part: Any, name: str) -> dist.Distribution:
    """Common families gain their support and quantiles."""
    match type(part).__name__:
        case "Independent":
            return as_numpyro(part.distribution, name)
        case "Uniform":
            return dist.Uniform(part.low, part.high)
        case "Normal":
            return dist.Normal(part.loc, part.scale)
        case "Beta":
            return dist.Beta(part.alpha, part.beta)
        case "Gamma":
            return dist.Gamma(part.concentration, part.rate)
        case "Dirichlet":
            return dist.Dirichlet(part.concentration)
        case "Deterministic":
            return dist.Delta(part.loc)
    return FromDistrax(part)


def _convert_scipy(part: Any, name: str) -> dist.Distribution:
    """Common families exactly, and any other continuous scalar one as a `Tabulated`."""
    match type(part).__name__:
        case "multivariate_normal_frozen":
            return dist.MultivariateNormal(as_float(part.mean), as_float(part.cov))
        case "dirichlet_frozen":
            return dist.Dirichlet(as_float(part.alpha))
    if callable(part) and hasattr(part, "freeze"):
        raise TypeError(f"{name} must be a frozen SciPy distribution, as in scipy.stats.norm(0, 1).")
    if hasattr(part, "kwds") and (exact := _convert_frozen(part)) is not None:
        return exact
    compute_quantiles = getattr(part, "ppf", None) or getattr(part, "icdf", None)
    is_discrete = hasattr(getattr(part, "dist", None), "pmf") or "Discrete" in str(type(part).__mro__)
    if compute_quantiles is None or is_discrete or np.ndim(compute_quantiles(0.5)):
        family = getattr(getattr(part, "dist", None), "name", type(part).__name__)
        raise TypeError(
            f"{name} is SciPy's {family}, which converts only if it is continuous and scalar. "
            "Pass a list with one for each column, or a NumPyro distribution."
        )
    knots = compute_quantiles(special.ndtr(np.linspace(-_MAX_SCORE, _MAX_SCORE, _KNOT_COUNT)))
    return Tabulated(knots, np.nan_to_num(part.logpdf(knots), neginf=-100.0, posinf=100.0))


def _convert_frozen(part: Any) -> dist.Distribution | None:
    family, names = part.dist.name, [*(part.dist.shapes or "").replace(",", " ").split(), "loc", "scale"]
    values = {"loc": 0.0, "scale": 1.0} | dict(zip(names, part.args, strict=False)) | part.kwds
    *shapes, loc, scale = np.broadcast_arrays(*(np.asarray(values[name], float) for name in names))
    match family:
        case "norm":
            return dist.Normal(as_float(loc), as_float(scale))
        case "uniform":
            return dist.Uniform(as_float(loc), as_float(loc + scale))
        case "truncnorm":
            ends = (loc + scale * shape for shape in shapes)
            low, high = (None if np.isinf(end).all() else as_float(end) for end in ends)
            return dist.TruncatedNormal(as_float(loc), as_float(scale), low=low, high=high)
    if family not in _STANDARD_FAMILIES:
        return None
    standard = _STANDARD_FAMILIES[family](*map(as_float, shapes)).expand(loc.shape)
    if not loc.any() and (scale == 1).all():
        return standard
    if standard.is_discrete:
        return None
    return dist.TransformedDistribution(
        standard, dist.transforms.AffineTransform(as_float(loc), as_float(scale))
    )
