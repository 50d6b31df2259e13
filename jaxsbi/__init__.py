"""Simulation-based inference in compiled JAX."""

from jaxsbi import diagnostics, latent, plots, proposals, tasks
from jaxsbi.estimators import (
    MADE,
    MAF,
    AutoregressiveMixture,
    CouplingFlow,
    Diffusion,
    Ensemble,
    Estimator,
    FlowMatching,
    Gaussian,
    SplineFlow,
)
from jaxsbi.inference import (
    Likelihood,
    Posterior,
    fit,
    fit_emulator,
    fit_likelihood,
    fit_rounds,
    nuts,
    refine,
    truncate,
)
from jaxsbi.interop import from_numpyro, to_arviz
from jaxsbi.latent import Latent
from jaxsbi.networks.summaries import ConvSummary, MLPSummary, SeriesSummary, SetSummary
from jaxsbi.proposals import TailedUniform, defensive, latin_hypercube
from jaxsbi.simulation import Simulations, join, simulate, simulate_external
from jaxsbi.storage import load, save
from jaxsbi.validation import boundary, predict, validate

__version__ = "0.5.0"

__all__ = [
    "MADE",
    "MAF",
    "AutoregressiveMixture",
    "ConvSummary",
    "CouplingFlow",
    "Diffusion",
    "Ensemble",
    "Estimator",
    "FlowMatching",
    "Gaussian",
    "Latent",
    "Likelihood",
    "MLPSummary",
    "Posterior",
    "SeriesSummary",
    "SetSummary",
    "Simulations",
    "SplineFlow",
    "TailedUniform",
    "boundary",
    "defensive",
    "diagnostics",
    "fit",
    "fit_emulator",
    "fit_likelihood",
    "fit_rounds",
    "from_numpyro",
    "join",
    "latent",
    "latin_hypercube",
    "load",
    "nuts",
    "plots",
    "predict",
    "proposals",
    "refine",
    "save",
    "simulate",
    "simulate_external",
    "tasks",
    "to_arviz",
    "truncate",
    "validate",
]
