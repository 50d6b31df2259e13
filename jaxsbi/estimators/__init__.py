"""Conditional generative models, one family a file."""

from jaxsbi.estimators.base import Box, Estimator, Pace
from jaxsbi.estimators.diffusion import Diffusion
from jaxsbi.estimators.ensemble import Ensemble
from jaxsbi.estimators.flow_matching import FlowMatching
from jaxsbi.estimators.flows import MAF, CouplingFlow, SplineFlow
from jaxsbi.estimators.gaussian import Gaussian
from jaxsbi.estimators.grids import Grid, Scene
from jaxsbi.estimators.mixtures import MADE, AutoregressiveMixture

__all__ = [
    "MADE",
    "MAF",
    "AutoregressiveMixture",
    "Box",
    "CouplingFlow",
    "Diffusion",
    "Ensemble",
    "Estimator",
    "FlowMatching",
    "Gaussian",
    "Grid",
    "Pace",
    "Scene",
    "SplineFlow",
]
