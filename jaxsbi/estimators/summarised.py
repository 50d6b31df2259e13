"""Summary networks in front of an estimator, as one module that trains as a whole."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxsbi.arrays import as_columns, soft_clip
from jaxsbi.estimators.base import Box, Estimator, Pace
from jaxsbi.estimators.grids import Grid, Scene


class Summarised(Estimator):
    """Joins each network's output to the features that the estimator reads."""

    estimator: Estimator
    networks: tuple[nn.Module, ...]

    @property
    def is_reparameterised(self) -> bool:  # type: ignore[override]
        return self.estimator.is_reparameterised

    @nn.nowrap
    def pace(self, on_grid: bool) -> Pace:
        pace = self.estimator.pace(on_grid)
        pace = Pace() if pace.evidence else pace  # that optimiser knows only the estimator's own layers
        # A row costs far more than without the networks, so the batches are smaller.
        return dataclasses.replace(
            pace,
            rate=min(pace.rate, 5e-3),
            batch_size=min(pace.batch_size, 64),
            held_out=min(pace.held_out, 1000),
        )

    @nn.nowrap
    def rows_per_chunk(self, dim: int, for_density: bool) -> int:
        return self.estimator.rows_per_chunk(dim, for_density)

    @nn.nowrap
    def with_steps(self, steps: int) -> Summarised:
        return self.clone(estimator=self.estimator.with_steps(steps))

    def condition_on(self, x: Scene, support: Box) -> Any:
        summaries = [network(*arguments) for network, arguments in zip(self.networks, x.entries, strict=True)]
        vector = jnp.concatenate([x.vector, soft_clip(as_columns(summaries, 0), 6.0)])
        return self.estimator.condition_on(
            x.replace(vector=vector) if isinstance(support, Grid) else vector, support
        )

    def log_prob(self, z: jax.Array, x: Any, support: Box) -> jax.Array:
        return self.estimator.log_prob(z, x, support)

    def loss(self, key: jax.Array, z: jax.Array, x: Any, support: Box) -> jax.Array:
        return self.estimator.loss(key, z, x, support)

    def from_normal(self, noise: jax.Array, x: Any, support: Box) -> jax.Array:
        return self.estimator.from_normal(noise, x, support)

    def sample_within(
        self, key: jax.Array, x: Any, support: Box, target: Box, n: int
    ) -> tuple[jax.Array, jax.Array]:
        return self.estimator.sample_within(key, x, support, target, n)
