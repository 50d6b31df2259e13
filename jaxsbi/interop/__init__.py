"""NumPyro models in, and ArviZ data out."""

from jaxsbi.interop.export import to_arviz
from jaxsbi.interop.models import Problem, from_numpyro

__all__ = ["Problem", "from_numpyro", "to_arviz"]
