"""Running a user's NumPyro model as a prior or as a simulator, and refusing what can be neither."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.ops.provenance import eval_provenance
from numpyro.primitives import Messenger

from jaxsbi.arrays import Shape, Tree, is_traced

type Site = dict[str, Any]

_CENSORED = (dist.LeftCensoredDistribution, dist.RightCensoredDistribution, dist.IntervalCensoredDistribution)
_MASKED_REASON = "it is masked or scaled. Leave missing values out by indexing."


def refusal(name: str, reason: str) -> ValueError:
    return ValueError(f"The site {name!r} is not supported: {reason}")


def expanded(distribution: Any, shape: Shape) -> dist.Distribution:
    """Repeated so that a draw has this shape, as NumPyro broadcasts a site against its value."""
    return distribution.expand(
        jnp.broadcast_shapes(shape[: len(shape) - distribution.event_dim], distribution.batch_shape)
    )


def _walk_distributions(value: Any) -> Iterator[dist.Distribution]:
    """Yield a distribution and all that it wraps, such as base distributions and mixture components."""
    if isinstance(value, dist.Distribution):
        yield value
        value = list(vars(value).values())
    if isinstance(value, list | tuple):
        for entry in value:
            yield from _walk_distributions(entry)


def _require_consistent_sampler(name: str, distribution: Any) -> None:
    """Raise if ``log_prob`` has a term that ``sample`` ignores."""
    for part in _walk_distributions(distribution):
        if isinstance(part, dist.Unit):
            raise refusal(name, "numpyro.factor adds to the density, and no simulation can follow it.")
        if isinstance(part, dist.MaskedDistribution):
            raise refusal(name, _MASKED_REASON)
        if isinstance(part, _CENSORED):
            raise refusal(
                name,
                f"{type(part).__name__}.sample ignores the censoring. Simulate it explicitly: sample the "
                "uncensored value in a site named in `nuisance`, censor it in a numpyro.deterministic site, "
                "such as jnp.minimum(value, limit), and name that site in `observed`.",
            )


def _require_no_density_offset(name: str, distribution: Any) -> None:
    """Under a trace, an offset that depends on a parameter is a tracer, even where its value is zero."""
    for part in _walk_distributions(distribution):
        if isinstance(part, dist.Delta) and (is_traced(part.log_density) or np.any(part.log_density)):
            raise refusal(
                name,
                "Delta.sample ignores log_density, which adds to the density like numpyro.factor. "
                "Remove it, and express that term as a proper prior or an observed site.",
            )


class _Rewrite(Messenger):
    """Forgets the observations, and swaps the distributions of chosen sites."""

    def __init__(self, model: Model) -> None:
        self.model = model
        super().__init__(model.function)

    def process_message(self, site: Site) -> None:
        if site["type"] != "sample":
            return
        name = site["name"]
        if site.get("_control_flow_done"):  # `scan` has drawn it already, out of any handler's reach
            if site["is_observed"] or name in self.model.replaced:
                raise refusal(
                    name, "inside scan, a site can be neither observed nor replaced. Name it in `observed`."
                )
            return
        _require_no_density_offset(name, site["fn"])
        if name in self.model.replaced:
            site["fn"], site["kwargs"]["sample_shape"] = self.model.replaced[name], ()
        elif name in self.model.data:
            site["kwargs"]["sample_shape"] = ()
            site.update(fn=expanded(site["fn"], self.model.data[name]), value=None, is_observed=False)


@dataclasses.dataclass(frozen=True)
class Model:
    """A model with its arguments bound, and the role of each site."""

    function: Callable[[], Any]
    data: Mapping[str, Shape]
    nuisance: tuple[str, ...] = ()
    replaced: Mapping[str, dist.Distribution] = dataclasses.field(default_factory=dict)

    def run(self, key: jax.Array, values: Mapping[str, Any]) -> dict[str, Site]:
        """The sites in the model's order. Those without a value are drawn."""
        fixed = handlers.substitute(_Rewrite(self), data=dict(values))
        return dict(handlers.trace(handlers.seed(fixed, key)).get_trace())

    def parameters(self, key: jax.Array, values: Mapping[str, Any]) -> dict[str, Site]:
        return {
            name: site
            for name, site in self.run(key, values).items()
            if site["type"] == "sample" and name not in self.data and name not in self.nuisance
        }

    def draw(self, key: jax.Array) -> Tree:
        return {name: site["value"] for name, site in self.parameters(key, {}).items()}

    def simulate(self, key: jax.Array, theta: Tree) -> Tree:
        sites = self.run(key, theta)
        return {name: sites[name]["value"] for name in self.data}

    def distributions(self, theta: Tree, key: jax.Array | None = None) -> dict[str, dist.Distribution]:
        """Each parameter's, given the others."""
        sites = self.parameters(jax.random.key(0) if key is None else key, theta)
        return {name: expanded(site["fn"], jnp.shape(site["value"])) for name, site in sites.items()}


def sources(function: Callable[[jax.Array, Tree], Mapping[str, Any]], theta: Tree) -> dict[str, set[str]]:
    """The parameters that each entry of ``function(key, theta)`` depends on; "" stands for the key."""

    def leaves(**inputs: Any) -> dict[str, list[Any]]:
        return {name: jax.tree.leaves(value) for name, value in function(inputs.pop(""), inputs).items()}

    found = eval_provenance(leaves, **{"": jax.random.key(0)}, **theta)
    return {name: set().union(*each) for name, each in found.items()}


def require_supported(name: str, site: Site, is_parameter: bool) -> None:
    """Raise for a site that a simulation would silently treat otherwise than NumPyro's own inference."""
    if site["type"] in ("param", "mutable"):
        raise refusal(
            name, "numpyro.param has no prior. Give it one with numpyro.sample, or make it a constant."
        )
    if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
        raise refusal(name, "a plate cannot be subsampled.")
    if site["type"] != "sample":
        return
    _require_consistent_sampler(name, site["fn"])
    _require_no_density_offset(name, site["fn"])
    if site["scale"] is not None:
        raise refusal(name, _MASKED_REASON)
    if is_parameter and site["fn"].is_discrete:
        raise refusal(name, f"it is discrete. Pass nuisance=[{name!r}] to integrate over it, or observe it.")


class NamingFailures(Messenger):
    """Tries each site before NumPyro does, so that one that cannot be drawn is named."""

    def process_message(self, site: Site) -> None:
        if site["type"] in ("sample", "plate"):
            require_supported(site["name"], site, False)
        if site["type"] == "sample" and not site.get("_control_flow_done"):
            try:
                jax.eval_shape(lambda key: site["fn"].sample(key), jax.random.key(0))
            except NotImplementedError:
                raise refusal(site["name"], "its distribution cannot be sampled. Use a proper one.") from None
