"""How to train."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct

from jaxsbi.arrays import Tree, as_count
from jaxsbi.estimators import Pace
from jaxsbi.training.evidence import evidence_soap

_LIKELIHOOD_ROOM = 3000
_PATIENCE = 20
_HEAVY_BATCH, _PICTURE_COST = 2048, 64  # in rows of a vector


@dataclasses.dataclass(frozen=True)
class Training:
    """The settings that `fit` takes as keywords. Those left at ``None`` follow the estimator and the data.

    Attributes:
        optimizer: Any Optax optimiser. By default AdamW, with clipping, warm-up and cosine decay.
        steps: The most gradient steps to take, rounded up to a multiple of ``check_every``.
        batch_size: Simulations in each step.
        validation: The share of simulations held out to choose the best weights.
        check_every: Steps between validations.
        patience: Stop after this many validations without a new best.
        averaging: The decay of the weights' moving average. Zero keeps the latest weights.
    """

    optimizer: optax.GradientTransformation | None = None
    steps: int | None = None
    batch_size: int | None = None
    validation: float = 0.1
    check_every: int | None = None
    patience: int | None = None
    averaging: float = 0.99

    def __post_init__(self) -> None:
        if self.optimizer is not None and not isinstance(self.optimizer, optax.GradientTransformation):
            raise TypeError(
                f"optimizer must be an Optax optimiser, such as optax.adam(1e-3); got {self.optimizer!r}."
            )
        for name in ("steps", "batch_size", "check_every", "patience"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, as_count(getattr(self, name), name))
        if not 0 < self.validation < 1:
            raise ValueError(f"validation must lie strictly between 0 and 1; got {self.validation}.")
        if not 0 <= self.averaging < 1:
            raise ValueError(f"averaging must be at least 0 and below 1; got {self.averaging}.")

    def plan(self, num_simulations: int, dim: int, pace: Pace, of_data: bool = False) -> Plan:
        """Fill in what was left open."""
        steps = self.steps or round(pace.steps_per_root * math.sqrt(max(num_simulations, 1000)))
        # The room to overfit shrinks with the simulations. A posterior's grows with its pairs of parameters,
        # but a likelihood reads only θ, and each further value of x tells it more about the same function.
        room = _LIKELIHOOD_ROOM if of_data else 200 * dim**2
        decay = min(room / num_simulations, 2.0) if pace.weight_decay is None else pace.weight_decay
        batch_size = self.batch_size or min(pace.batch_size, math.ceil(num_simulations / 4))
        # A few rows are overfitted within a few steps, so they are validated sooner.
        check_every = min(
            self.check_every or math.ceil(min(steps / 40, num_simulations * 12.8 / pace.batch_size)), steps
        )
        return Plan(
            optimizer=self.optimizer,
            rate=pace.rate * (1.5 if of_data and pace.evidence else 1.0),
            muon=pace.muon,
            evidence=pace.evidence,
            rows=float(num_simulations),
            weight_decay=decay,
            checks=math.ceil(steps / check_every),
            check_every=check_every,
            batch_size=batch_size,
            most_held_out=min(math.ceil(self.validation * num_simulations), pace.held_out),
            is_heavy=batch_size * (_PICTURE_COST if pace.muon else 1) >= _HEAVY_BATCH,
            # A penalty that sets itself undoes early overfitting, if it is given the whole run.
            patience=self.patience or (steps if pace.evidence and self.optimizer is None else _PATIENCE),
            averaging=self.averaging,
        )


class Plan(struct.PyTreeNode):
    """`Training` with every choice made. Plans that differ only in their leaves share one compiled loop."""

    rate: float
    weight_decay: float
    rows: float
    check_every: int
    patience: int
    averaging: float
    optimizer: optax.GradientTransformation | None = struct.field(pytree_node=False)
    muon: bool = struct.field(pytree_node=False)
    evidence: bool = struct.field(pytree_node=False)
    checks: int = struct.field(pytree_node=False)
    batch_size: int = struct.field(pytree_node=False)
    most_held_out: int = struct.field(pytree_node=False)
    is_heavy: bool = struct.field(pytree_node=False)  # whether a step has enough work for several devices
    keeps_last: bool = False  # on fresh rows nothing overfits, and a few held-out ones would choose by chance
    pieces: int = 1  # blocks between two validations

    def validating_on(self, loaded: int, share: float) -> Plan:
        """With no more held-out rows than that share of those in memory."""
        return self.replace(most_held_out=min(self.most_held_out, math.ceil(share * loaded)))

    def longer(self, times: int) -> Plan:
        return self.replace(check_every=self.check_every * times)

    def make_optimizer(self) -> optax.GradientTransformation:
        if self.optimizer is not None:
            return self.optimizer
        steps = self.checks * self.check_every
        warm_up = steps // 20

        def schedule(count: Any) -> jax.Array:
            falling = (1 + jnp.cos(jnp.pi * (count - warm_up) / (steps + 1 - warm_up))) / 2
            return self.rate * (
                0.01 + 0.99 * jnp.where(count < warm_up, count / jnp.maximum(warm_up, 1), falling)
            )

        if self.evidence:
            return evidence_soap(schedule, steps, self.rows, self.batch_size)
        if self.muon:
            update = optax.contrib.muon(schedule, weight_decay=self.weight_decay, consistent_rms=0.2)
        else:
            update = optax.adamw(schedule, weight_decay=self.weight_decay, mask=_decaying)
        return optax.chain(optax.clip_by_global_norm(1.0), update)


def _decaying(params: Tree) -> Tree:
    """Biases and output layers are spared, so that decay smooths a posterior without widening it."""
    return jax.tree.map_with_path(
        lambda path, _: not jax.tree_util.keystr(path, simple=True).endswith(("bias", "last")), params
    )
