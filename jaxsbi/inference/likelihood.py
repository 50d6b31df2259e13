"""A learnt likelihood, as users call it."""

import functools
import math
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from flax import struct
from numpyro.distributions import Distribution, constraints

from jaxsbi.arrays import Shape, Tree, as_columns, as_count, as_float, at_once, is_traced, require_key
from jaxsbi.compiling import call_padded, jit
from jaxsbi.inference import inputs
from jaxsbi.inference.audit import examine_prior
from jaxsbi.inference.conditional import Conditional, Reading
from jaxsbi.inference.coordinates import Coordinates, Region
from jaxsbi.inference.distribution import event_shape, named_sites
from jaxsbi.inference.levels import Levels
from jaxsbi.inference.tempering import TemperingInfo, temper
from jaxsbi.layout import Layout, aligned
from jaxsbi.proposals.laws import Law
from jaxsbi.proposals.ranges import Range
from jaxsbi.training.entries import Entries
from jaxsbi.training.preconditioner import Preconditioner, apply_preconditioner, invert_preconditioner

_CELL_POINTS = 16
_OUTSIDE = "outside the simulations, where the likelihood cannot be trusted."


class Likelihood(struct.PyTreeNode):
    """p(x | θ) for any θ, made by `fit_likelihood`. It includes the chance that a run does not fail."""

    of_x: Conditional  # of coded x, in runs that did not fail
    of_success: Conditional | None
    levels: Levels
    prior: Law | None
    proposal: Law | None
    theta_preconditioner: Preconditioner | None = struct.field(pytree_node=False)
    x_preconditioner: Preconditioner | None = struct.field(pytree_node=False)
    theta_entries: Entries = struct.field(pytree_node=False)
    x_entries: Entries = struct.field(pytree_node=False)
    given_names: tuple[str, ...] | None = struct.field(pytree_node=False)
    dequantised: bool = struct.field(pytree_node=False)  # whether the estimator saw cells only as noise
    is_discrete: bool = struct.field(pytree_node=False)  # false if not known

    @property
    def theta_layout(self) -> Layout:
        return self.theta_entries.layout

    @property
    def x_layout(self) -> Layout:
        return self.x_entries.layout

    @property
    def names(self) -> tuple[str, ...]:
        return self.theta_layout.named(self.given_names)

    def __repr__(self) -> str:
        theta, x = self.theta_layout.describe(), self.x_layout.describe()
        return f"Likelihood(theta={theta}, x={x}, estimator={self.of_x.model.describe()})"

    def observe(self, x: Any) -> Any:
        return inputs.observe(x, self.x_entries, self.x_preconditioner)

    def _parameters(self, theta: Any) -> Any:
        """Checked and flattened."""
        theta = inputs.observe(theta, self.theta_entries, self.theta_preconditioner)
        if not is_traced((theta, self)):
            with at_once():
                inputs.require_sound(self.of_x.sound)
                if np.any(jax.device_get(call_padded(functools.partial(_unfamiliar, self), theta))):
                    warnings.warn(f"theta lies {_OUTSIDE}", stacklevel=3)
        return theta

    def log_prob(self, x: Any, theta: Any) -> jax.Array:
        """Of each trial: a log-probability in discrete values, and a log-density in the rest.

        θ's batch axes lead x's, so one θ and ``(trials, *x)`` give ``(trials,)``.
        """
        x, theta = aligned(self.observe(x), self._parameters(theta), "x", "theta")
        return call_padded(functools.partial(_log_prob, self), x, theta)

    def sample(self, key: jax.Array, theta: Any, n: int) -> Tree:
        """n runs that did not fail for each θ, of shape ``(*batch, n, *x)``."""
        require_key(key)
        n = as_count(n, "n")
        x = call_padded(lambda theta: _sample(self, key, _read(self, theta)[0], n), self._parameters(theta))
        return self.x_layout.unflatten(invert_preconditioner(self.x_preconditioner, x))

    def failure_rate(self, theta: Any) -> jax.Array:
        """The chance that a run at θ fails."""
        return -jnp.expm1(_read(self, self._parameters(theta))[1])

    def distribution(self, theta: Any) -> LikelihoodDistribution:
        """A NumPyro distribution over x, flattened if it is a dict. Its batch shape is θ's."""
        # No warning here: NumPyro tries wild values on its way to a start.
        return LikelihoodDistribution(
            self, *_read(self, inputs.observe(theta, self.theta_entries, self.theta_preconditioner))
        )

    def sites(self, name: str, theta: Any, obs: Any = None) -> Tree:
        """In a NumPyro model, observe or draw x at the site ``name``, and record a dict's entries by name."""
        distribution, layout = self.distribution(theta), self.x_layout
        if obs is not None:
            flat = layout.flatten(obs)
            obs = flat.reshape((*flat.shape[:-1], *distribution.event_shape))
        return named_sites(layout, numpyro.sample(name, distribution, obs=obs))

    def log_likelihoods(self, theta: jax.Array, trials: jax.Array) -> jax.Array:
        """For rows of flat θ, the sum over the trials that `observe` gave."""
        trials = trials.reshape(-1, 1, trials.shape[-1])
        return _log_prob(self, trials, apply_preconditioner(self.theta_preconditioner, theta)).sum(0)

    def sample_posterior(
        self, key: jax.Array, x: Any, n: int, *, prior: Any = None, particles: int | None = None
    ) -> tuple[Tree, TemperingInfo]:
        """n draws of θ given x, whose leading axes are independent trials. Several modes are fine.

        Args:
            prior: Any that the simulations cover. By default, the one that `fit_likelihood` knew.
            particles: By default 4,096, or with over ten trials 1,024. Raise it to find rare modes.
        """
        require_key(key)
        layout, trials = self.theta_layout, self.observe(x)
        if not trials.size:
            raise ValueError("x holds no trials.")
        prior, proposal = inputs.resolve_laws(
            self.prior if prior is None else prior, self.proposal, layout, self.given_names
        )
        if prior is None or proposal is None:
            raise ValueError("These simulations name no distribution, so pass one as prior=...")
        covered = prior is proposal or examine_prior(prior, proposal, layout, self.given_names)[0]
        usual = max(4096 if math.prod(trials.shape[:-1]) <= 10 else 1024, 128 * layout.size)
        size = 2 * max(as_count(usual if particles is None else particles, "particles") // 2, 32)
        draws, info, strange_x, strange_theta = _sample_posterior(
            self, key, trials, prior, covered, as_count(n, "n"), size
        )
        if not is_traced(info):
            inputs.require_sound(self.of_x.sound)
            if not np.isfinite(info.log_evidence):
                raise ValueError("x cannot occur: a value is out of range, or lies between a count's levels.")
            if strange_x or strange_theta:
                warnings.warn(f"{'x' if strange_x else 'The posterior'} lies {_OUTSIDE}", stacklevel=2)
            elif not info.converged:
                warnings.warn("Sampling has not converged. Use more particles, or NUTS.", stacklevel=2)
        return draws, info


@jit
def _unfamiliar(likelihood: Likelihood, theta: jax.Array) -> jax.Array:
    return likelihood.of_x.unfamiliar_each(theta)


@jit
def _read(likelihood: Likelihood, theta: jax.Array) -> tuple[Reading, jax.Array]:
    """All that depends on θ alone: the reading, and the log-chance of success."""
    success = likelihood.of_success
    if success is None:
        return likelihood.of_x.read_each(theta), jnp.zeros(theta.shape[:-1])
    return likelihood.of_x.read_each(theta), success.log_unnormalised_each(
        jnp.ones(1), success.read_each(theta)
    )


@jit
def _log_density(likelihood: Likelihood, x: jax.Array, reading: Reading) -> jax.Array:
    x, preconditioner = as_float(x), likelihood.x_preconditioner
    log_slopes = 0.0 if preconditioner is None else preconditioner.compute_log_slopes(x)
    coded, log_determinant = likelihood.levels.encode(x, log_slopes)
    if not likelihood.dequantised:
        return likelihood.of_x.log_unnormalised_each(coded, reading) + log_determinant
    from scipy.stats import qmc  # slow to import

    # A cell's probability is the mean density over it.
    offsets = qmc.Sobol(x.shape[-1], seed=0).random(_CELL_POINTS) - 0.5
    offsets = offsets.reshape(_CELL_POINTS, *(1,) * max(x.ndim - 1, len(reading.batch_shape)), -1)
    each = likelihood.of_x.log_unnormalised_each(
        coded + likelihood.levels.cells.hold(coded) * offsets, reading
    )
    return jax.nn.logsumexp(each, 0) - math.log(_CELL_POINTS) + log_determinant


@jit
def _log_prob(likelihood: Likelihood, x: jax.Array, theta: jax.Array) -> jax.Array:
    reading, log_success = _read(likelihood, theta)
    return _log_density(likelihood, x, reading) + log_success


@functools.partial(jit, static_argnames="n")
def _sample(likelihood: Likelihood, key: jax.Array, reading: Reading, n: int) -> jax.Array:
    return likelihood.levels.decode(likelihood.of_x.sample_each(key, reading, n))


@functools.partial(jit, static_argnames=("n", "size"))
def _sample_posterior(
    likelihood: Likelihood, key: jax.Array, trials: jax.Array, prior: Law, covered: Any, n: int, size: int
) -> tuple[Tree, TemperingInfo, jax.Array, jax.Array]:
    layout, (start_key, key) = likelihood.theta_layout, jax.random.split(key)
    region = Region.of(Coordinates.of(layout, prior), prior)

    def target(points: jax.Array) -> tuple[jax.Array, jax.Array]:
        theta, log_prior = region.under(prior, points)
        return log_prior, likelihood.log_likelihoods(theta, trials)

    points, info = temper(
        key, target, jax.vmap(region.unconstrain)(as_columns(prior.sample(start_key, (size,)))), n
    )
    theta = jnp.where(covered, jax.vmap(region.constrain)(points)[0], jnp.nan)
    strange = (
        _unfamiliar(likelihood, apply_preconditioner(likelihood.theta_preconditioner, theta[:1024])).mean()
        > 0.01
    )
    info = info.replace(converged=info.converged & covered)
    return layout.unflatten(theta), info, likelihood.levels.is_unfamiliar(trials), strange


class _Counts(Range):
    is_discrete = True


class LikelihoodDistribution(Distribution):
    """Its draws are runs that did not fail. Its density includes the chance of that."""

    pytree_data_fields = ("likelihood", "reading", "log_success")

    def __init__(self, likelihood: Likelihood, reading: Reading, log_success: jax.Array) -> None:
        self.likelihood, self.reading, self.log_success = likelihood, reading, log_success
        super().__init__(reading.batch_shape, event_shape(likelihood.x_layout))

    @property
    def support(self) -> Any:  # type: ignore[override]
        likelihood, box = self.likelihood, self.likelihood.levels.bounds()
        if likelihood.x_preconditioner is not None:
            box = likelihood.x_preconditioner.invert_box(*box)
        ends = (as_float(end).reshape(self.event_shape) for end in box)
        return constraints.independent(
            (_Counts if likelihood.is_discrete else Range)(*ends), len(self.event_shape)
        )

    def sample(self, key: Any, sample_shape: Shape = ()) -> jax.Array:
        draws = _sample(self.likelihood, key, self.reading, math.prod(sample_shape))
        draws = as_float(invert_preconditioner(self.likelihood.x_preconditioner, draws))
        return jnp.moveaxis(draws, -2, 0).reshape(self.shape(sample_shape))

    def log_prob(self, value: Any, intermediates: Any = None) -> jax.Array:
        flat = Layout.of("x", np.empty((0, *self.event_shape))).flatten(value)
        x = apply_preconditioner(self.likelihood.x_preconditioner, flat)
        return _log_density(self.likelihood, x, self.reading) + self.log_success
