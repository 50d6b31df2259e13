"""The classes and functions that a file can name. Loading looks nowhere else, but in what the user passes.

These names, and each class's fields, are the format. To change one, raise `FORMAT` and migrate old headers.
"""

import functools
import pkgutil
from typing import Any

import flax.linen as nn
import jax
import numpyro.distributions as dist
from numpyro.distributions import constraints, transforms

_OURS = {
    "estimators": "AutoregressiveMixture MADE Gaussian FlowMatching Diffusion Ensemble Box Grid",
    "estimators.flows": "MAF SplineFlow CouplingFlow",
    "estimators.ensemble": "FittedEnsemble",
    "estimators.lattice": "Cells",
    "estimators.summarised": "Summarised",
    "inference": "Posterior Likelihood FitInfo RoundsInfo",
    "inference.blobs": "Blobs",
    "inference.conditional": "Conditional",
    "inference.coordinates": "Coordinates Region",
    "inference.correction": "Correction",
    "inference.levels": "Levels",
    "inference.truncation": "Truncated",
    "latent": "Code InfoVAE",
    "latent.autoencoder": "Autoencoder",
    "latent.linear": "Projection Coarsening",
    "latent.model": "LatentModel",
    "layout": "Layout",
    "networks.nnx": "NNXSummary",
    "networks.summaries": "MLPSummary SetSummary SeriesSummary ConvSummary",
    "proposals.conversion": "Tabulated",
    "proposals.parts": "Concatenated Permuted",
    "proposals.laws": "Product Mixture",
    "proposals.ranges": "Range RangeTransform",
    "proposals.tailed": "TailedUniform",
    "simulation": "Simulations",
    "tasks.spectrum": "ReferencePrior",
    "training.entries": "Entries Entry",
    "training.features": "Features Channels",
    "training.linear": "Affine Scatter",
    "training.model": "Model",
    "training.preconditioner": "Preconditioner",
    "training.scaling": "Scaling Form",
    "training.warps": "Warp",
    "training.whitening": "Whitening",
    "training.wide": "Units WideWhitening",
}
_ACTIVATIONS = "celu elu gelu leaky_relu mish relu selu sigmoid silu softplus soft_sign tanh"
VOCABULARY = dist.Distribution, constraints.Constraint, transforms.Transform


@functools.cache
def known() -> dict[str, Any]:
    ours = {
        name: pkgutil.resolve_name(f"jaxsbi.{module}:{name}")
        for module, names in _OURS.items()
        for name in names.split()
    }
    libraries = {"numpyro": dist, "constraints": constraints, "transforms": transforms, "flax": nn}
    theirs = {
        f"{prefix}.{name}": value
        for prefix, module in libraries.items()
        for name, value in vars(module).items()
        if not name.startswith("_")
        and (
            isinstance(value, constraints.Constraint)
            or (isinstance(value, type) and issubclass(value, (*VOCABULARY, nn.Module)))
        )
    }
    return ours | theirs | {f"jax.{name}": getattr(jax.nn, name) for name in _ACTIVATIONS.split()}


@functools.cache
def _names() -> dict[int, str]:
    return {id(value): name for name, value in reversed(known().items())}


def name_of(value: Any) -> str | None:
    return _names().get(id(value))


def own_name(value: Any) -> str:
    """Without its module, which differs between a script and a notebook."""
    return f"own.{value.__name__}"
