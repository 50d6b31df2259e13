"""The fitted posterior, as users call it."""

import contextlib
import functools
import math
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from flax import struct

from jaxsbi.arrays import Tree, as_count, at_once, is_traced, require_key
from jaxsbi.compiling import call_padded, jit
from jaxsbi.devices import Team, on_team
from jaxsbi.inference import inputs
from jaxsbi.inference.audit import examine_prior
from jaxsbi.inference.conditional import CHECK_CANDIDATES, MAX_TRUNCATED_MASS, Check, Conditional, Reading
from jaxsbi.inference.distribution import (
    InversePreconditioning,
    PosteriorDistribution,
    event_shape,
    named_sites,
)
from jaxsbi.inference.latent_sites import has_latent_sites, latent_sites
from jaxsbi.latent import Code
from jaxsbi.latent.model import LatentModel
from jaxsbi.layout import Layout, aligned
from jaxsbi.proposals.laws import Law, Product
from jaxsbi.training.entries import Entries
from jaxsbi.training.model import Model
from jaxsbi.training.preconditioner import Preconditioner, apply_preconditioner

_WORTH_SHARING = 4  # chunks of draws for each device


class Posterior(struct.PyTreeNode):
    """The posterior for any observation, made by `fit`.

    The trailing axes of x match training. The rest are batch axes, and they lead θ's.
    """

    conditional: Conditional
    theta_preconditioner: Preconditioner | None = struct.field(pytree_node=False)
    x_preconditioner: Preconditioner | None = struct.field(pytree_node=False)
    entries: Entries = struct.field(pytree_node=False)
    given_names: tuple[str, ...] | None = struct.field(pytree_node=False)
    corrected: bool = struct.field(pytree_node=False)

    @property
    def prior(self) -> Any:
        """The prior that this posterior is under, or None if none was stated."""
        law: Law | None = self.conditional.correction.prior
        return law.distributions if isinstance(law, Product) else law

    @property
    def theta_layout(self) -> Layout:
        return self.conditional.coordinates.layout

    @property
    def x_layout(self) -> Layout:
        return self.entries.layout

    @property
    def names(self) -> tuple[str, ...]:
        return self.theta_layout.named(self.given_names)

    @property
    def code(self) -> Code | None:
        """The fitted code, if the estimator was `Latent`."""
        model = self.conditional.model
        return model.code if isinstance(model, LatentModel) else None

    @property
    def has_quick_density(self) -> bool:
        """Whether there is a density, and it needs no solver."""
        model = self.conditional.model
        return isinstance(model, Model) and model.has_quick_density and bool(model.has_density)

    def __repr__(self) -> str:
        prior = jax.tree.map(
            lambda law: type(law).__name__, self.prior, is_leaf=lambda n: not isinstance(n, dict)
        )
        prior = "that of the simulations" if self.prior is None else prior
        prior = prior if self.corrected else f"the proposal, cut to the support of {prior}"
        names = self.given_names or self.theta_layout.columns
        named = f" named {', '.join(names[:8])}{', …' * (len(names) > 8)}" if names else ""
        return (
            f"Posterior(theta={self.theta_layout.describe()}{named}, x={self.x_layout.describe()}, "
            f"prior={prior}, estimator={self.conditional.model.describe()})"
        )

    def sample(self, key: jax.Array, x: Any, n: int, *, devices: Any = None) -> Tree:
        """n draws for each observation, of shape ``(*batch, n, *theta)``.

        Raises where the prior correction leaves too few candidates, or the posterior reaches beyond the
        simulations; under a trace the draws are NaN. ``devices`` is as for `fit`, and does not change them.
        """
        require_key(key)
        x, n = self.observe(x), as_count(n, "n")
        chunks = n * math.prod(x.shape[:-1]) / self.conditional.model.rows_per_chunk()
        team = Team.of(
            devices, chunks >= _WORTH_SHARING * jax.local_device_count() and not is_traced((self, key, x))
        )
        draws, unfamiliar, failed = call_padded(
            lambda x: team.bring_home(_sample(self.conditional, key, x, n=n, team=team)), x
        )
        self._report_failures(x, unfamiliar, failed)
        if self.theta_preconditioner is None:
            return draws
        return self.theta_layout.unflatten(self.theta_preconditioner.invert(self.theta_layout.flatten(draws)))

    def sample_codes(self, key: jax.Array, x: Any, n: int) -> jax.Array:
        """Draws of a `Latent` posterior's code, before decoding and before any prior correction."""
        require_key(key)
        if self.code is None:
            raise ValueError("This posterior has no code. Fit it with estimator=jaxsbi.Latent().")
        codes = _sample_codes(self.conditional, key, self.observe(x), as_count(n, "n"))
        return codes.reshape(*codes.shape[:-1], *self.code.shape)

    def log_prob(self, theta: Any, x: Any, *, normalize: bool = True) -> jax.Array:
        """The log-density in θ's units, minus infinity outside the prior.

        Normalising can cost a Monte Carlo integral for each observation, whose result is always the same.
        """
        self.require_density()
        theta = apply_preconditioner(self.theta_preconditioner, self.theta_layout.flatten(theta))
        theta, x = aligned(theta, self.observe(x), "theta", "x")
        settings = {"preconditioner": self.theta_preconditioner, "normalize": normalize}
        log_density, unfamiliar, failed = call_padded(
            functools.partial(_log_prob, self.conditional, **settings), theta, x
        )
        self._report_failures(x, unfamiliar, failed)
        return log_density

    def check(self, key: jax.Array, x: Any) -> Check:
        """How far to trust the posterior at each observation."""
        require_key(key)
        return call_padded(functools.partial(_check, self.conditional, key), self.observe(x))

    def with_steps(self, steps: int) -> Posterior:
        """The same posterior, drawn with this many solver steps. Nothing is trained again."""
        model = self.conditional.model
        if model.steps is None:
            raise ValueError("This posterior has no solver. Only FlowMatching and Diffusion take steps.")
        return self.replace(
            conditional=self.conditional.replace(model=model.with_steps(as_count(steps, "steps")))
        )

    def solver_error(self, key: jax.Array, x: Any, n: int = 128) -> jax.Array:
        """How far n draws move when the solver's steps are doubled, as a share of the posterior's width."""
        require_key(key)
        finer = self.with_steps(2 * (self.conditional.model.steps or 1))
        return _solver_error(self.conditional, finer.conditional, key, self.observe(x), as_count(n, "n"))

    def require_density(self) -> None:
        has_density = self.conditional.model.has_density
        if self.code is None and not is_traced(has_density) and not has_density:
            raise ValueError(
                "A picture or a long vector has no density if it has bounds or constant coordinates."
            )

    def _reading(self, x: Any) -> tuple[Reading, jax.Array]:
        """With its log-normaliser. Inside a model, known data is read once, not at each step of a sampler."""
        with contextlib.nullcontext() if is_traced((self, x)) else at_once():
            x = self.observe(x)
            reading, log_normaliser, unfamiliar, failed = _read(self.conditional, x, True)
            self._report_failures(x, unfamiliar, failed, stacklevel=4)
        return reading, log_normaliser

    def distribution(self, x: Any) -> dist.Distribution:
        """The posterior as a NumPyro distribution, over the flattened vector if θ is a dict."""
        law = PosteriorDistribution(self.conditional, *self._reading(x))
        if self.theta_preconditioner is None:
            return law
        return dist.TransformedDistribution(
            law, InversePreconditioning(self.theta_preconditioner, law.event_shape)
        )

    def sites(self, name: str, x: Any) -> Tree:
        """In a NumPyro model, draw θ at the site ``name``, and record a dict's entries by their names.

        A `Latent` posterior draws its code and its residual at sites of their own, and records θ.
        """
        if not has_latent_sites(self.conditional):
            return named_sites(self.theta_layout, numpyro.sample(name, self.distribution(x)))
        theta = latent_sites(name, self.conditional, self._reading(x)[0])
        theta = theta.reshape((*theta.shape[:-1], *event_shape(self.theta_layout)))
        return named_sites(self.theta_layout, numpyro.deterministic(name, theta))

    def with_prior(self, prior: Any, *, accept_truncation: bool = False) -> Posterior:
        """The posterior under another prior, which the simulations must cover. Nothing is trained again."""
        conditional, layout = self.conditional, self.theta_layout
        if conditional.correction.proposal is None or prior is None:
            raise ValueError("Changing the prior needs the new one, and the proposal that fit was given.")
        prior, proposal = inputs.resolve_laws(
            prior, conditional.correction.proposal, layout, self.given_names
        )
        covered, correction = examine_prior(prior, proposal, layout, self.given_names, accept_truncation)
        conditional = conditional.replace(
            correction=correction, sound=conditional.sound & covered, is_exact=False
        )
        return self.replace(conditional=conditional, corrected=True)

    def observe(self, x: Any) -> Any:
        """Check observations, and flatten them to what the estimator reads."""
        return inputs.observe(x, self.entries, self.x_preconditioner)

    def _report_failures(self, x: Any, unfamiliar: Any, failed: Any, stacklevel: int = 3) -> None:
        """Raise if any observation failed, and warn if any is out of distribution."""
        if is_traced((unfamiliar, failed)):
            return
        inputs.require_sound(self.conditional.sound)
        unfamiliar, failed = np.asarray(unfamiliar), np.asarray(failed)
        note = (
            f"{unfamiliar.sum()} of the observations lie" if unfamiliar.size > 1 else "The observation lies"
        )
        note += " outside the simulations, where the posterior cannot be trusted."
        if failed.any():
            index = np.unravel_index(failed.argmax(), failed.shape)
            cause = _explain_failure(_check(self.conditional, jax.random.key(0), x[index]), self.conditional)
            where = f" {failed.sum()} of {failed.size} observations failed, from index {failed.argmax()}."
            raise RuntimeError(cause + where * (failed.size > 1) + f" {note}" * bool(unfamiliar.any()))
        if unfamiliar.any():
            warnings.warn(note, stacklevel=stacklevel)


def _explain_failure(check: Check, conditional: Conditional) -> str:
    if conditional.correction.checks_truncation and check.truncated_mass > MAX_TRUNCATED_MASS:
        return (
            f"At least {check.truncated_mass:.0%} of the posterior at x lies where the proposal does not "
            "cover the prior. Simulate from a wider proposal, such as jaxsbi.defensive(proposal, prior), or "
            "leave that part out with posterior.with_prior(prior, accept_truncation=True)."
        )
    return (
        f"Importance sampling to the prior failed at x: its ESS is {check.ess:.1f} of {CHECK_CANDIDATES:,} "
        f"candidates, and {check.mass_in_prior:.2%} of the estimator's mass lies in the prior. Simulate "
        "nearer to x, or from the prior itself."
    )


@on_team("n")
def _sample(
    conditional: Conditional, key: jax.Array, x: jax.Array, *, n: int, team: Team
) -> tuple[Tree, jax.Array, jax.Array]:
    draws = conditional.sample_each(key, x, n, team)
    failed = jnp.isnan(draws).any((-2, -1))
    return conditional.coordinates.layout.unflatten(draws), conditional.unfamiliar_each(x), failed


@functools.partial(jit, static_argnames="normalize")
def _read(
    conditional: Conditional, x: jax.Array, normalize: bool
) -> tuple[Reading, jax.Array, jax.Array, jax.Array]:
    reading = conditional.read_each(x)
    values = conditional.log_normaliser_each(reading) if normalize else jnp.zeros(())
    failed = jnp.broadcast_to(jnp.isnan(values), x.shape[:-1])
    return reading, values, conditional.unfamiliar_each(x), failed


@functools.partial(jit, static_argnames=("preconditioner", "normalize"))
def _log_prob(
    conditional: Conditional,
    theta: jax.Array,
    x: jax.Array,
    preconditioner: Preconditioner | None,
    normalize: bool,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    reading, log_normaliser, unfamiliar, failed = _read(conditional, x, normalize)
    log_determinant = 0.0 if preconditioner is None else preconditioner.compute_log_slopes(theta).sum(-1)
    log_density = conditional.log_unnormalised_each(theta, reading) + log_determinant - log_normaliser
    return log_density, unfamiliar, failed


@jit
def _check(conditional: Conditional, key: jax.Array, x: jax.Array) -> Check:
    return conditional.over(functools.partial(conditional.check, key), x.shape[:-1], CHECK_CANDIDATES, x)


@functools.partial(jit, static_argnames="n")
def _solver_error(coarse: Conditional, fine: Conditional, key: jax.Array, x: jax.Array, n: int) -> jax.Array:
    def at(x: jax.Array) -> jax.Array:
        reading = coarse.read(x)
        ours, finer = (each.candidates(reading, key, n)[0] for each in (coarse, fine))
        width = jnp.abs(finer - finer.mean(0)).mean(0)
        varies = finer.max(0) > finer.min(0)
        return jnp.mean(jnp.abs(ours - finer).mean(0) / jnp.where(varies, width, 1.0), where=varies)

    return coarse.over(at, x.shape[:-1], n, x)


@functools.partial(jit, static_argnames="n")
def _sample_codes(conditional: Conditional, key: jax.Array, x: jax.Array, n: int) -> jax.Array:
    model: Any = conditional.model

    def at(x: jax.Array, key: jax.Array) -> jax.Array:
        reading = conditional.read(x)
        return conditional.or_nan(model.draw_codes(key, reading.content, n), reading)

    return conditional.over(at, x.shape[:-1], n, x, jax.random.split(key, x.shape[:-1]))
