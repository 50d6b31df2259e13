"""Distributions to simulate from, and what they cost."""

from jaxsbi.proposals.budget import crossover_dimension, edge_share, tail_share, widest_fraction
from jaxsbi.proposals.laws import defensive, latin_hypercube
from jaxsbi.proposals.tailed import TailedUniform

__all__ = [
    "TailedUniform",
    "crossover_dimension",
    "defensive",
    "edge_share",
    "latin_hypercube",
    "tail_share",
    "widest_fraction",
]
