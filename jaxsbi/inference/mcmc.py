"""The No-U-Turn sampler of BlackJAX, with warm-up, constraints and a verdict on convergence."""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.flatten_util import ravel_pytree
from numpyro.distributions import constraints
from numpyro.distributions.transforms import biject_to

from jaxsbi.arrays import Tree, as_arrays, as_count, as_float, is_traced, require_key
from jaxsbi.compiling import jit
from jaxsbi.devices import ALONE, Team, on_team
from jaxsbi.inference.transport import Transport, fit_transport
from jaxsbi.programs import Program
from jaxsbi.proposals import parts
from jaxsbi.proposals.conversion import as_numpyro

MOST_RHAT = 1.01
MIN_ESS_PER_CHAIN = 100
MOST_DIVERGENT_SHARE = 0.001
_MOST_DENSE = 64  # parameters for which a full mass matrix is learnt


class NutsInfo(struct.PyTreeNode):
    """How sampling went.

    Attributes:
        converged: Every R-hat is below 1.01, every effective size is at least 100 a chain, and at most
            one transition in a thousand diverged.
        rhat: The rank-normalised split R-hat (Vehtari et al. 2021), in θ's structure.
        ess: The bulk effective sample size, in θ's structure.
        divergences: Divergent transitions after warm-up.
        steps: The mean number of gradients for each draw.
    """

    converged: jax.Array
    rhat: Tree
    ess: Tree
    divergences: jax.Array
    steps: jax.Array


class _Settings(struct.PyTreeNode):
    num_draws: int = struct.field(pytree_node=False)
    num_chains: int = struct.field(pytree_node=False)
    num_warmup: int = struct.field(pytree_node=False)
    target_acceptance: Any


class _Space(struct.PyTreeNode):
    """One constraint for each array of θ. Intervals stay as they are, and the rest become unbounded."""

    supports: list[Any]

    @classmethod
    def of(cls, support: Any, position: Tree) -> _Space:
        if isinstance(position, Mapping):
            support = support or {}
            if not isinstance(support, Mapping) or not support.keys() <= position.keys():
                raise ValueError(f"support must be a dict with names from position: {', '.join(position)}.")
            return cls(
                [s for name in sorted(position) for s in cls.of(support.get(name), position[name]).supports]
            )
        if support is not None and not isinstance(support, constraints.Constraint):
            support = parts.get_support(as_numpyro(support, "support"))
        return cls([parts.elementwise(support or constraints.real)])

    def _bijections(self) -> list[Any]:
        return [
            biject_to(constraints.real if isinstance(s, constraints.interval) else s) for s in self.supports
        ]

    def to_box(self, theta: Tree) -> tuple[jax.Array, Callable]:
        """θ as a flat point, and the way back, which also gives its log-determinant."""
        leaves, structure = jax.tree.flatten(theta)
        flat, unravel = ravel_pytree(
            [to.inv(leaf) for to, leaf in zip(self._bijections(), leaves, strict=True)]
        )

        def from_box(point: jax.Array) -> tuple[Tree, jax.Array]:
            pairs = list(zip(self._bijections(), unravel(point), strict=True))
            log_slope = sum(to.log_abs_det_jacobian(leaf, to(leaf)).sum() for to, leaf in pairs)
            return jax.tree.unflatten(structure, [to(leaf) for to, leaf in pairs]), as_float(log_slope)

        return flat, from_box

    def bounds(self, theta: Tree) -> tuple[jax.Array, jax.Array]:
        ends = []
        for support, to, leaf in zip(self.supports, self._bijections(), jax.tree.leaves(theta), strict=True):
            is_interval = isinstance(support, constraints.interval)
            pair = (support.lower_bound, support.upper_bound) if is_interval else (-jnp.inf, jnp.inf)
            ends.append([jnp.broadcast_to(as_float(end), to.inverse_shape(leaf.shape)) for end in pair])
        low, high = (ravel_pytree(side)[0] for side in zip(*ends, strict=True))
        return low, high


def nuts(
    key: jax.Array,
    log_density: Callable[..., jax.Array],
    position: Any,
    *,
    support: Any = None,
    observations: Any = None,
    num_draws: int = 4000,
    num_chains: int = 4,
    num_warmup: int = 300,
    target_acceptance: Any = 0.9,
    devices: Any = None,
) -> tuple[Tree, NutsInfo]:
    """Draws of shape ``(num_draws, *theta)``, chain after chain. An eager call warns unless they converged.

    Args:
        key: Random key.
        log_density: ``log_density(theta)``, up to a constant. With ``observations``, it also gets x.
        position: One θ inside the support, an array or a dict. The search for the bulk starts there.
        support: A NumPyro constraint or a distribution that has one, or a dict of them like ``position``.
        observations: Values of x along the first axis, which then leads the draws and the info.
        num_draws: Draws from all chains together.
        num_chains: Chains, which run in one ``vmap``.
        num_warmup: Steps in which each chain adapts its step size and mass matrix.
        target_acceptance: Raise it towards 1 to cure divergences with smaller steps.
        devices: How many share the observations, or else the chains; or a list. By default, this host's.
    """
    require_key(key)
    settings = _Settings(
        as_count(num_draws, "num_draws"),
        as_count(num_chains, "num_chains"),
        as_count(num_warmup, "num_warmup"),
        target_acceptance,
    )
    if settings.num_chains < 2 or settings.num_draws < 8 * settings.num_chains:
        raise ValueError("R-hat needs 2 or more chains, with 8 or more draws each.")
    if not is_traced(target_acceptance) and not 0 < target_acceptance < 1:
        raise ValueError(f"target_acceptance must lie strictly between 0 and 1; got {target_acceptance}.")
    position = jax.tree.map(as_float, as_arrays(position, "position"))
    observed = (
        () if observations is None else (jax.tree.map(jnp.asarray, as_arrays(observations, "observations")),)
    )
    if any(leaf.ndim == 0 or not len(leaf) for leaf in jax.tree.leaves(observed)):
        raise ValueError("observations needs one row an observation, but is empty or a scalar.")
    first = jax.tree.map(lambda leaf: leaf[0], observed)
    space = _Space.of(support, position)
    target = Program.trace(log_density, position, *first)
    _require_start(*_start(target, space, position, first))
    inputs = key, target, space, position, observed, settings
    team = Team.of(devices, not is_traced(inputs))
    draws, info = team.bring_home(_run(*inputs, team=team))
    if not is_traced(info) and not np.all(info.converged):
        rhat, ess = (np.concatenate([np.ravel(v) for v in jax.tree.leaves(t)]) for t in (info.rhat, info.ess))
        warnings.warn(
            f"NUTS has not converged: R-hat reaches {rhat.max():.3f}, the effective sample size falls to "
            f"{ess.min():.0f}, and {np.sum(info.divergences)} transitions diverged. Do not use the draws.",
            stacklevel=2,
        )
    return draws, info


@jit
def _start(target: Program, space: _Space, position: Tree, first: tuple) -> tuple[jax.Array, jax.Array]:
    point, (low, high) = space.to_box(position)[0], space.bounds(position)
    return target(position, *first), jnp.all((low < point) & (point < high))


def _require_start(value: jax.Array, inside: jax.Array) -> None:
    if jnp.shape(value):
        raise ValueError(f"log_density must return a scalar; got shape {jnp.shape(value)}. Sum its terms.")
    if not is_traced(inside) and not inside:
        raise ValueError("position must be finite, and strictly inside the support.")
    if not is_traced(value) and not np.isfinite(float(value)):
        raise ValueError(f"log_density is {value} at position. Start where it is finite.")


@on_team()
def _run(
    key: jax.Array,
    target: Program,
    space: _Space,
    position: Tree,
    observed: tuple,
    settings: _Settings,
    *,
    team: Team,
) -> tuple[Tree, NutsInfo]:
    # Importing BlackJAX starts the backend and makes arrays, so it waits until here, outside any trace.
    with jax.ensure_compile_time_eval():
        import blackjax

    (start, from_box), unflatten = space.to_box(position), ravel_pytree(position)[1]

    def at_observation(inputs: tuple) -> tuple[Tree, NutsInfo]:
        def in_box(point: jax.Array) -> jax.Array:
            theta, log_slope = from_box(point)
            return as_float(target(theta, *inputs[1:])) + log_slope

        keys = jax.random.split(inputs[0], 1 + settings.num_chains)
        chunk_size = min(target.rows_per_chunk(), 512)
        transport = fit_transport(keys[0], in_box, start, *space.bounds(position), chunk_size)
        chain = functools.partial(_chain, blackjax, in_box, transport, settings)
        points, divergent, steps = (ALONE if observed else team).map(chain, keys[1:], settings.num_chains)
        flat = jax.vmap(jax.vmap(lambda point: ravel_pytree(from_box(point)[0])[0]))(points)
        rhat, ess = (f(flat).reshape(-1) for f in (blackjax.diagnostics.rhat, blackjax.diagnostics.ess_bulk))
        converged = (rhat < MOST_RHAT).all() & (ess >= MIN_ESS_PER_CHAIN * settings.num_chains).all()
        converged &= divergent.mean() <= MOST_DIVERGENT_SHARE
        info = NutsInfo(converged, unflatten(rhat), unflatten(ess), divergent.sum(), steps.mean())
        return jax.vmap(unflatten)(flat.reshape(-1, flat.shape[-1])[: settings.num_draws]), info

    if not observed:
        return at_observation((key,))
    keys = jax.random.split(key, len(jax.tree.leaves(observed)[0]))
    # Chains in one vmap all wait for the longest trajectory. Only an accelerator has the width to spare.
    chains = 1 if jax.default_backend() == "cpu" else min(target.rows_per_chunk(), 1024)
    return team.map(at_observation, (keys, *observed), max(chains // settings.num_chains, 1))


def _chain(
    blackjax: Any, in_box: Callable, transport: Transport, settings: _Settings, key: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """One chain's points, divergences and step counts."""

    @jax.jit  # traced once, though BlackJAX calls it in many places
    def log_density(u: jax.Array) -> jax.Array:
        point, log_slope = transport(u)
        return in_box(point) + log_slope

    start_key, warmup_key, draw_key = jax.random.split(key, 3)
    start = jax.random.uniform(start_key, transport.mean.shape, minval=-2.0, maxval=2.0)
    warmup = blackjax.window_adaptation(
        blackjax.nuts,
        log_density,
        is_mass_matrix_diagonal=len(start) > _MOST_DENSE,
        target_acceptance_rate=settings.target_acceptance,
        adaptation_info_fn=blackjax.adaptation.base.get_filter_adapt_info_fn(),
    )
    (state, tuned), _ = warmup.run(warmup_key, start, settings.num_warmup)
    kernel = blackjax.nuts(log_density, **tuned)

    def advance(state: Any, key: jax.Array) -> tuple[Any, tuple]:
        state, info = kernel.step(key, state)
        return state, (state.position, info.is_divergent, info.num_integration_steps)

    length = -(-settings.num_draws // settings.num_chains)
    positions, divergent, steps = jax.lax.scan(advance, state, jax.random.split(draw_key, length))[1]
    return jax.vmap(transport)(positions)[0], divergent, steps
