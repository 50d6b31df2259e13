"""Training rivals for the same wall-clock time, at the same size."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jaxsbi
from jaxsbi.estimators import Grid, Scene
from jaxsbi.latent import InfoVAE

CODE_SHARE = 0.3
_CHECKS = 4  # validations in each run
_FEW, _MORE = 8, 88  # steps of the timing runs


def timed(function: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return jax.block_until_ready(function()), time.perf_counter() - start


def within(seconds: float, train: Callable[..., Any]) -> tuple[Any, float, int]:
    """What ``train`` gives in about that time, once compiled; its time and steps."""

    def run(steps: int) -> tuple[Any, float]:
        return timed(functools.partial(train, steps=steps, check_every=steps // _CHECKS))

    run(_FEW)
    few, steps = run(_FEW)[1], _MORE
    result, took = run(steps)
    for _ in range(3):
        if 0.8 < took / seconds < 1.2:
            break
        each = max(took - few, 0.05 * few) / max(steps - _FEW, 1)
        steps = _FEW * max(round(1 + (seconds - few) / each / _FEW), 2)
        result, took = run(steps)
    return result, took, steps


def size_of(posterior: jaxsbi.Posterior) -> int:
    """Every trained weight, the autoencoder's included."""
    model = posterior.conditional.model
    parts = [model] if posterior.code is None else [model.codes, model.residuals]
    weights = [part.ensemble.params for part in parts if part is not None]
    coder = getattr(posterior.code and posterior.code.coder, "params", None)
    return sum(leaf.size for leaf in jax.tree.leaves((weights, coder)))


def of_size(size: int, make: Callable[[int], Any], data: jaxsbi.Simulations) -> Any:
    """``make(width)``, at the width whose size is nearest."""

    def size_at(width: int) -> int:
        few = jax.tree.map(lambda leaf: leaf[:64], data)
        return size_of(
            jax.eval_shape(lambda: jaxsbi.fit(jax.random.key(0), few, estimator=make(width), steps=1)[0])
        )

    # Size is a quadratic in the width.
    widths = jnp.arange(4, 1024)
    sizes = jnp.polyval(
        jnp.polyfit(jnp.array([32.0, 64, 96]), jnp.array([size_at(w) for w in (32, 64, 96)], float), 2),
        widths,
    )
    return make(int(widths[jnp.abs(sizes - size).argmin()]))


class Joint(jaxsbi.Estimator):
    """The ablation of freezing: the autoencoder and the code's model train on the sum of their losses."""

    autoencoder: InfoVAE
    estimator: jaxsbi.FlowMatching

    most_parameters = 2**20
    takes_grids = is_reparameterised = True

    @property
    def steps(self) -> int:
        return self.estimator.steps

    def pace(self, on_grid: bool) -> Any:
        return self.estimator.pace(on_grid)

    def rows_per_chunk(self, dim: int, for_density: bool) -> int:
        return self.estimator.rows_per_chunk(dim, for_density)

    def _space(self) -> Grid:
        blank = Grid.of(jnp.ones((1, *self.autoencoder.shape)))
        return blank.replace(channels=jnp.eye(len(blank.channels)), log_sd=jnp.zeros(blank.shape))

    def condition_on(self, x: Scene, support: Grid) -> Any:
        return self.estimator.condition_on(x.replace(guess=jnp.zeros(self.autoencoder.shape)), self._space())

    def loss(self, key: jax.Array, z: jax.Array, x: Any, support: Grid) -> jax.Array:
        code, reconstruction = self.autoencoder.code_and_loss(jax.random.fold_in(key, 0), z)
        return reconstruction + self.estimator.loss(key, code, x, self._space()) / len(code) / 100

    def sample(self, key: jax.Array, x: Any, support: Grid, n: int) -> jax.Array:
        return jax.vmap(self.autoencoder.expand)(self.estimator.sample(key, x, self._space(), n))


class AffineCoupling(jaxsbi.MAF):
    """The flow for target space, where splines over 2,080 coordinates take seconds a step on a CPU."""

    most_parameters = 4096

    def num_ranks(self, dim: int) -> int:
        return 2
