"""A NumPyro model as a prior and a simulator."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers

from jaxsbi.arrays import Tree, as_arrays, as_key, is_traced
from jaxsbi.compiling import jit
from jaxsbi.proposals.conversion import as_numpyro
from jaxsbi.proposals.joint import Joint, prior_of
from jaxsbi.proposals.sites import Model, NamingFailures, Site, expanded, refusal, require_supported, sources

_TRIAL_DRAWS = 4096


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """What `from_numpyro` makes of a model. θ and x are dicts, with the sites' names.

    Attributes:
        prior: A dict of distributions, or one joint law if some parameters depend on others.
        observed: The x that the model was given.
        dims: The names of each site's plates, for `to_arviz`.
    """

    prior: Any
    observed: dict[str, Any]
    dims: dict[str, list[str]]
    _model: Model = dataclasses.field(repr=False)
    _example: Tree = dataclasses.field(repr=False)

    def simulator(self, key: jax.Array, theta: Tree) -> Tree:
        """The data sites at one θ, which may lie outside the prior."""
        return self._model.simulate(as_key(key), theta)

    def log_likelihood(self, theta: Tree, x: Tree) -> jax.Array:
        """The model's own, for one θ. It needs a density at every data site, and no nuisance site."""
        sites = self._model.run(jax.random.key(0), {**theta, **x})
        for name in (*self._model.nuisance, *self._model.data):
            if name in self._model.nuisance or sites[name]["type"] != "sample":
                raise ValueError(f"The model has no exact likelihood, because of the site {name!r}.")
        return jax.tree.reduce(
            jnp.add, [sites[name]["fn"].log_prob(x[name]).sum() for name in self._model.data]
        )

    def proposal(self, sites: Mapping[str, Any]) -> Any:
        """The prior, with these distributions in place of some sites. Later sites follow their draws."""
        replaced = {}
        for name, given in sites.items():
            if name not in self._example:
                raise ValueError(f"The model has no parameter {name!r}, only {', '.join(self._example)}.")
            part, shape = as_numpyro(given, f"The proposal of {name!r}"), self._example[name].shape
            if part.shape() not in ((), shape[len(shape) - len(part.shape()) :]):
                raise ValueError(f"{name!r} has shape {shape}, but its proposal has {part.shape()}.")
            replaced[name] = expanded(part, shape)
        model = dataclasses.replace(self._model, replaced=replaced)
        proposal = prior_of(model, model.draw(jax.random.key(0)), model.function)
        if isinstance(proposal, Joint) and not is_traced(invalid := _invalid_shares(proposal)):
            for name in proposal.order:
                if invalid[name] > 0.001:
                    raise ValueError(
                        f"The distribution of {name!r} is invalid at {invalid[name]:.1%} of the proposal's "
                        "draws. "
                        "Keep its parents where they make sense, with TailedUniform(..., limits=...)."
                    )
        return proposal


@jit
def _invalid_shares(joint: Joint) -> Tree:
    each = jax.vmap(joint.log_densities)(joint.sample(jax.random.key(0), (_TRIAL_DRAWS,)))
    return jax.tree.map(lambda values: jnp.mean(values == -jnp.inf), each)


def _survey(function: Callable[[], Any]) -> dict[str, Site]:
    return dict(handlers.trace(handlers.seed(NamingFailures(function), 0)).get_trace())


def from_numpyro(
    model: Callable,
    *args: Any,
    observed: Mapping[str, Any] | Sequence[str] = (),
    nuisance: Sequence[str] = (),
    **kwargs: Any,
) -> Problem:
    """Split a model into a prior and a simulator. Call it with the arguments that `MCMC.run` would get.

    Args:
        model: A NumPyro model. Its observed sites are x, and its other sample sites are θ.
        observed: Further sites that are data, as names or as a dict of values. They may be deterministic.
        nuisance: Sites to integrate over, such as discrete ones. The simulator draws them.
    """
    if not callable(model):
        raise TypeError(f"model must be a NumPyro model, which is a function; got {type(model).__name__}.")
    observed = [observed] if isinstance(observed, str) else observed
    nuisance = [nuisance] if isinstance(nuisance, str) else nuisance
    function = functools.partial(model, *args, **kwargs)
    sites = _survey(function)
    drawn = {name: site for name, site in sites.items() if site["type"] in ("sample", "deterministic")}
    if unknown := [name for name in (*observed, *nuisance) if name not in drawn]:
        raise ValueError(f"The model has no site {unknown[0]!r}, only {', '.join(drawn)}.")
    values = {name: site["value"] for name, site in drawn.items() if site.get("is_observed")}
    values = as_arrays(values | (dict(observed) if isinstance(observed, Mapping) else {}), "observed")
    data = {name: _shape_of(drawn[name], values.get(name)) for name in (*values, *observed)}
    parameters = [n for n, site in drawn.items() if site["type"] == "sample" and n not in (*data, *nuisance)]
    for name, site in sites.items():
        require_supported(name, site, name in parameters)
    if not data or not parameters:
        raise ValueError(
            f"The model has no {'parameters' if data else 'data'}. Pass the observations as you would to "
            "MCMC.run, or name their sites with observed=[...]."
        )
    bound = Model(function, data, tuple(nuisance))
    example = {name: drawn[name]["value"] for name in parameters}

    def observations(key: jax.Array, theta: Tree) -> Tree:
        trace = handlers.trace(handlers.seed(handlers.substitute(function, data=theta), key)).get_trace()
        return {name: site["value"] for name, site in trace.items() if site.get("is_observed")}

    for name, found in sources(observations, example).items():
        if found:
            raise refusal(name, "its observed value depends on a parameter. Move that into its distribution.")
    jax.eval_shape(bound.simulate, jax.random.key(0), example)  # raises for a site that cannot be rewritten
    values = {
        name: value if value.shape == data[name] else np.broadcast_to(value, data[name])
        for name, value in values.items()
    }
    dims = {name: plates for name, site in drawn.items() if (plates := _plates(site))}
    return Problem(prior_of(bound, example, function), values, dims, bound, example)


def _shape_of(site: Site, value: Any) -> tuple[int, ...]:
    own = site["fn"].shape() if site["type"] == "sample" else ()
    return jnp.broadcast_shapes(own, np.shape(site["value"]), () if value is None else value.shape)


def _plates(site: Site) -> list[str]:
    """Names for the leading axes of a site, if each of them is a plate."""
    frames = sorted(site.get("cond_indep_stack", ()), key=lambda frame: frame.dim)
    fits = tuple(frame.size for frame in frames) == np.shape(site["value"])[: len(frames)]
    return [frame.name for frame in frames] if fits else []
