"""Figures, which need the ``plot`` extra. Each function returns a Matplotlib figure."""

from jaxsbi.plots.checks import boundary_map, coverage, ecdf, losses, recovery
from jaxsbi.plots.corner import corner
from jaxsbi.plots.pictures import images

__all__ = ["boundary_map", "corner", "coverage", "ecdf", "images", "losses", "recovery"]
