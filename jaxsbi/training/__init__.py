"""The training loop, and the scaling that makes it blind to units."""

from jaxsbi.training.loop import History, Run, train
from jaxsbi.training.settings import Training
from jaxsbi.training.steps import Rows, State, start, step

__all__ = ["History", "Rows", "Run", "State", "Training", "start", "step", "train"]
