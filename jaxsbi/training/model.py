"""A conditional model of flat θ: an ensemble trained on scaled rows, with that scaling around it."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxsbi.arrays import Shape, Tree, map_in_chunks
from jaxsbi.compiling import jit
from jaxsbi.estimators import Ensemble, Estimator, Gaussian
from jaxsbi.estimators.ensemble import FittedEnsemble
from jaxsbi.estimators.lattice import Cells
from jaxsbi.estimators.summarised import Summarised
from jaxsbi.layout import Layout
from jaxsbi.training.entries import Entries
from jaxsbi.training.feed import Feed
from jaxsbi.training.loop import History, Run, train
from jaxsbi.training.scaling import Form, Leaves, Scaling, block_moments, prepare, scale_block
from jaxsbi.training.settings import Training
from jaxsbi.training.steps import Rows
from jaxsbi.training.wide import Units, WideWhitening

MOST_WHITENED = 256
"""Parameters that get a full covariance."""
_COMPARED_ROWS = _ROWS_IN_CACHE = 512
_ROWS_PER_COLUMN = 500  # of x; with fewer in memory, the linear summaries gain from a pass over the rest

type Bounds = tuple[jax.Array, jax.Array]


class Model(struct.PyTreeNode):
    """Methods take one observation, or what `read` made of it."""

    scaling: Scaling
    ensemble: FittedEnsemble
    bounds: Bounds  # the box that holds every θ that training could show

    @property
    def dim(self) -> int:
        return self.bounds[0].shape[-1]

    @property
    def is_reparameterised(self) -> bool:
        return all(estimator.is_reparameterised for estimator in self.ensemble.kinds)

    @property
    def has_density(self) -> Any:
        """Not where draws pile up on a bound or a constant, nor where they are mirrored."""
        whitening = self.scaling.theta
        return not isinstance(whitening, WideWhitening) or _is_smooth(whitening.units, self.bounds)

    @property
    def has_quick_density(self) -> bool:
        return all(map(_has_density, self.ensemble.kinds)) and self.steps is None

    def describe(self) -> str:
        size = self.ensemble.ensemble.size
        kinds = (type(_inner(kind)).__name__ for kind in self.ensemble.kinds)
        return " + ".join(f"{size} × {kind}" if size > 1 else kind for kind in kinds)

    @property
    def ordinary(self) -> jax.Array:
        return self.scaling.theta.ordinary

    def rows_per_chunk(self, for_density: bool = False) -> int:
        return min(estimator.rows_per_chunk(self.dim, for_density) for estimator in self.ensemble.kinds)

    def draws_made_for(self, n: int) -> int:
        return n * self.ensemble.ensemble.size

    def with_steps(self, steps: int) -> Model:
        kinds = [estimator.with_steps(steps) for estimator in self.ensemble.kinds]
        return self.replace(
            ensemble=self.ensemble.replace(ensemble=Ensemble(kinds, self.ensemble.ensemble.size))
        )

    @property
    def steps(self) -> int | None:
        """The solver's, if any estimator has one."""
        return max((getattr(_inner(kind), "steps", 0) for kind in self.ensemble.kinds), default=0) or None

    def is_unfamiliar(self, leaves: Leaves) -> jax.Array:
        return self.scaling.is_unfamiliar(leaves)

    def read(self, leaves: Leaves, guess: jax.Array | None = None) -> Tree:
        """All the work that depends on x alone."""
        features, prediction = self.scaling.read(leaves, guess)
        return self.ensemble.condition_on(
            features, self.scaling.theta.box(*self.bounds, prediction)
        ), prediction

    def draw(self, key: jax.Array, reading: Tree, within: Bounds, n: int) -> tuple[jax.Array, jax.Array]:
        """n values of θ, and log-weights that stand for the model's mass in a box."""
        (encoded, prediction), whitening = reading, self.scaling.theta
        support, target = (whitening.box(*ends, prediction) for ends in (self.bounds, within))
        z, log_mass = self.ensemble.sample_within(key, encoded, support, target, n)
        theta = whitening.unwhiten(z, prediction)
        if self.scaling.form.wide:
            theta, log_mass = mirrored_into(self.bounds, within, theta)
        return theta, jnp.where(jnp.isfinite(z).all(1), log_mass, -jnp.inf)

    def draw_each(self, key: jax.Array, leaves: Leaves) -> jax.Array:
        """One θ for each row of x, from copies of an estimator that takes batches, with no bounds."""
        ((estimator,), (params,)), size = (
            (self.ensemble.kinds, self.ensemble.params),
            self.ensemble.ensemble.size,
        )
        count = len(leaves[0])
        chunks = size * math.ceil(count / (size * _ROWS_IN_CACHE))

        def draw(chunk: jax.Array) -> jax.Array:
            # Neighbouring rows go to different copies.
            own = jnp.minimum(jnp.arange(math.ceil(count / chunks)) * chunks + chunk, count - 1)
            features, predictions = jax.vmap(self.scaling.read)([leaf[own] for leaf in leaves])
            box = self.scaling.theta.box(*self.bounds, predictions)
            member: Any = estimator.bind(jax.tree.map(lambda leaf: leaf[chunk % size], params))
            z, _ = member.sample_within(jax.random.fold_in(key, chunk), features, box, None, len(own))
            return self.scaling.theta.unwhiten(z, predictions)

        return jax.lax.map(draw, jnp.arange(chunks)).swapaxes(0, 1).reshape(-1, self.dim)[:count]

    @property
    def takes_noise(self) -> bool:
        """Whether `from_noise` works: one member, whose draws are a smooth map of normal noise."""
        (first, *others), size = self.ensemble.kinds, self.ensemble.ensemble.size
        return size == 1 and not others and isinstance(_inner(first), Gaussian)

    def from_noise(self, noise: jax.Array, reading: Tree) -> jax.Array:
        (encoded, prediction), whitening = reading, self.scaling.theta
        z = self.ensemble.from_noise(noise, encoded, whitening.box(*self.bounds, prediction))
        return whitening.unwhiten(z, prediction)[0]

    def log_prob(self, theta: jax.Array, reading: Tree) -> jax.Array:
        encoded, prediction = reading
        z, log_determinant = self.scaling.theta.whiten(theta, prediction)
        support = self.scaling.theta.box(*self.bounds, prediction)
        log_density = self.ensemble.log_prob(jnp.clip(z, -1e9, 1e9), encoded, support) + log_determinant
        return jnp.where(self.has_density, log_density, jnp.nan)


@jit
def _is_smooth(units: Units, bounds: Bounds) -> jax.Array:
    return jnp.isnan(units.constant).all() & jnp.isinf(jnp.stack([units.low, units.high, *bounds])).all()


def mirrored_into(bounds: Bounds, within: Bounds, theta: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Rows brought inside ``bounds``, and log-weights that keep only those ``within`` a smaller box.

    A smooth model blurs an edge, and a mirror undoes that. Rejection would fail in so many dimensions.
    """
    low, high = bounds
    theta = jnp.clip(
        jnp.where(theta < low, 2 * low - theta, jnp.where(theta > high, 2 * high - theta, theta)), low, high
    )
    return theta, jnp.where(jnp.all((within[0] <= theta) & (theta <= within[1]), 1), 0.0, -jnp.inf)


class Losses(struct.PyTreeNode):
    """The record of training, with one row for each member of the ensemble."""

    training: jax.Array
    validation: jax.Array
    best: jax.Array
    weights: jax.Array
    ok: jax.Array


@dataclasses.dataclass(frozen=True)
class Learner:
    """Everything about a fit but the data, the key and the estimator."""

    x_layout: Layout
    summary: Any = None
    training: Training = dataclasses.field(default_factory=Training)
    adaptive: bool = True
    run: Run = dataclasses.field(default_factory=Run)
    of_data: bool = False  # whether the roles are swapped, to learn a likelihood
    length: int = 1  # multiplies the steps

    def at(self, stage: str) -> Learner:
        return dataclasses.replace(self, run=self.run.at(stage))

    def form(self, ensemble: Ensemble, dim: int, grid: Shape | None, guessed: bool = False) -> Form:
        """Raises if θ or x is too large."""
        for estimator in ensemble.estimators:
            if dim > estimator.most_parameters:
                raise ValueError(
                    f"{type(estimator).__name__} takes at most {estimator.most_parameters:,} parameters, but "
                    f"there are {dim:,}. Use jaxsbi.Latent with a smaller code, or jaxsbi.FlowMatching."
                )
        grid = grid if all(estimator.takes_grids for estimator in ensemble.estimators) else None
        entries = Entries.of(self.x_layout, self.summary, grid is not None)
        return Form(
            entries, grid, guessed or grid is not None or dim > MOST_WHITENED, self.adaptive, self.of_data
        )

    def learn(
        self,
        key: jax.Array,
        ensemble: Ensemble,
        theta: jax.Array,
        leaves: Leaves,
        grid: Shape | None = None,
        bounds: Bounds | None = None,
        guess: jax.Array | None = None,
        cells: Cells | None = None,
        feed: Feed | None = None,
    ) -> tuple[Model, Losses]:
        """Fit to flat θ. ``grid`` is its shape as a picture, and ``guess`` a prediction to start from.

        With a ``feed``, these rows only set the scaling, and the first of them validate.
        """
        (count, dim), form = theta.shape, self.form(ensemble, theta.shape[1], grid, guess is not None)
        bounds = bounds or (jnp.full(dim, -jnp.inf), jnp.full(dim, jnp.inf))
        networks = form.entries.networks
        kinds = [Summarised(kind, networks) if networks else kind for kind in ensemble.estimators]
        plans = [
            self.training.plan(
                feed.count if feed else count, dim, kind.pace(form.grid is not None), self.of_data
            )
            for kind in kinds
        ]
        order_key, *keys = jax.random.split(key, 1 + len(kinds))
        plans = [plan.validating_on(count, self.training.validation).longer(self.length) for plan in plans]
        most_held_out = max(plan.most_held_out for plan in plans)
        streams = feed is not None and not feed.is_fresh
        prepared = functools.partial(
            prepare,
            order_key,
            theta,
            leaves,
            guess,
            bounds,
            cells,
            form=form,
            validation=self.training.validation,
            most_held_out=most_held_out,
            shuffle=not streams,
            variance=min(kind.untrained_variance for kind in ensemble.estimators),
        )
        scaling, rows = prepared(None)
        if (
            feed
            and streams
            and form.adaptive
            and not form.wide
            and count < _ROWS_PER_COLUMN * len(scaling.x.median)
        ):
            del rows
            scaling, rows = prepared(feed.then(block_moments, scaling).total(order_key))
        feed = feed and feed.then(scale_block, scaling, bounds)
        histories = [
            train(
                key,
                kind,
                rows,
                plan,
                ensemble.size,
                self.run.at(f"member{i}"),
                type(_inner(kind)).__name__,
                feed=feed,
            )
            for i, (key, kind, plan) in enumerate(zip(keys, kinds, plans, strict=True))
        ]
        params = tuple(history.params for history in histories)
        # Unlike losses say nothing about which member is better, but densities do.
        by_density = len(kinds) > 1 and any(map(_has_own_loss, kinds)) and all(map(_has_density, kinds))
        scores = (
            [_log_density(*pair, rows) for pair in zip(kinds, params, strict=True)] if by_density else None
        )
        log_weights, losses = summarise_histories(
            [history.replace(params=None) for history in histories], scores
        )
        return Model(
            scaling, FittedEnsemble(Ensemble(kinds, ensemble.size), params, log_weights), bounds
        ), losses


def _inner(estimator: Estimator) -> Estimator:
    return estimator.estimator if isinstance(estimator, Summarised) else estimator


def _has_own_loss(estimator: Estimator) -> bool:
    return type(_inner(estimator)).loss is not Estimator.loss


def _has_density(estimator: Estimator) -> bool:
    return type(_inner(estimator)).log_prob is not Estimator.log_prob


@functools.partial(jit, static_argnames="estimator")
def _log_density(estimator: Estimator, params: Tree, rows: Rows) -> jax.Array:
    """The first copy's mean, over rows that it held out."""
    model, first = estimator.bind(jax.tree.map(lambda leaf: leaf[0], params)), jnp.arange(_COMPARED_ROWS)

    def at(i: jax.Array) -> jax.Array:
        z, x, support = rows.example(i)
        return model.log_prob(z, model.condition_on(x, support), support)

    each = map_in_chunks(at, first, estimator.rows_per_chunk(rows.z.shape[1], True))
    return jnp.mean(each, where=first < rows.num_held_out)


@jit
def summarise_histories(histories: list[History], scores: list[jax.Array] | None) -> tuple[jax.Array, Losses]:
    log_weights = jax.nn.log_softmax(
        jnp.stack(scores or [-history.best_loss.mean() for history in histories])
    )
    copies, checks = len(histories[0].best_loss), max(h.training_loss.shape[1] for h in histories)

    def stacked(curves: list[jax.Array]) -> jax.Array:
        return jnp.concatenate(
            [jnp.pad(c, ((0, 0), (0, checks - c.shape[1])), constant_values=jnp.nan) for c in curves]
        )

    validation = stacked([history.validation_loss for history in histories])
    return log_weights, Losses(
        stacked([history.training_loss for history in histories]),
        validation,
        jnp.concatenate([history.best_loss for history in histories]),
        jnp.repeat(jnp.exp(log_weights) / copies, copies),
        jnp.isfinite(validation).any(1).all(),  # the best loss may be that of the untrained weights
    )
