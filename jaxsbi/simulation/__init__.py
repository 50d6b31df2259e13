"""Running simulators, and keeping their output with the distribution that it came from."""

from jaxsbi.simulation.external import simulate_external
from jaxsbi.simulation.pairs import Simulations, join
from jaxsbi.simulation.run import simulate

__all__ = ["Simulations", "join", "simulate", "simulate_external"]
