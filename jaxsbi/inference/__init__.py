"""Fitting posteriors and likelihoods, and sampling from them."""

from jaxsbi.inference.conditional import Check
from jaxsbi.inference.fit import fit, fit_emulator
from jaxsbi.inference.fit_likelihood import fit_likelihood
from jaxsbi.inference.info import FitInfo
from jaxsbi.inference.likelihood import Likelihood
from jaxsbi.inference.mcmc import NutsInfo, nuts
from jaxsbi.inference.posterior import Posterior
from jaxsbi.inference.refine import RefineInfo, refine
from jaxsbi.inference.rounds import RoundsInfo, fit_rounds
from jaxsbi.inference.tempering import TemperingInfo
from jaxsbi.inference.truncation import truncate

__all__ = [
    "Check",
    "FitInfo",
    "Likelihood",
    "NutsInfo",
    "Posterior",
    "RefineInfo",
    "RoundsInfo",
    "TemperingInfo",
    "fit",
    "fit_emulator",
    "fit_likelihood",
    "fit_rounds",
    "nuts",
    "refine",
    "truncate",
]
