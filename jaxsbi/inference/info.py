"""The record of a fit."""

import jax
from flax import struct

from jaxsbi.arrays import is_traced


class FitInfo(struct.PyTreeNode):
    """How a fit went. Losses are in whitened units, with one row for each member of the ensemble.

    Attributes:
        ok: False if a traced fit met a fault that an eager one would raise. The posterior then gives NaN.
        num_failed: Simulations left out because x held NaN or infinity.
        uncovered: The share of the prior where the proposal puts no simulations, or almost none.
        training_loss, validation_loss: At each validation; NaN once training had stopped.
        best_loss: The validation loss of the weights that were kept.
        weights: Each member's share of the ensemble.
    """

    ok: jax.Array
    num_failed: jax.Array
    uncovered: jax.Array
    training_loss: jax.Array
    validation_loss: jax.Array
    best_loss: jax.Array
    weights: jax.Array


def require_converged(info: FitInfo) -> None:
    if not is_traced(info) and not info.ok:
        raise RuntimeError("Training diverged: the loss is not finite. Use an optimiser with smaller steps.")
