"""Running a JAX simulator on many draws."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxsbi.arrays import Tree, as_arrays, as_count, is_traced, require_key
from jaxsbi.compiling import jit
from jaxsbi.devices import Team, on_team
from jaxsbi.programs import Program
from jaxsbi.proposals.laws import Law, as_law
from jaxsbi.simulation.pairs import Simulations

_WORTH_SHARING = 4096  # runs for each device

type Simulator = Callable[[jax.Array, Tree], Tree]


def simulate(
    key: jax.Array,
    proposal: Any,
    simulator: Simulator,
    n: int,
    *,
    stratify: bool = True,
    chunk_size: int | None = None,
    devices: Any = None,
) -> Simulations:
    """Draw n parameters from ``proposal`` and run the simulator on each.

    Args:
        key: Random key.
        proposal: A NumPyro or Distrax distribution, a dict of them, or a `defensive` mixture.
        simulator: ``simulator(key, theta) -> x`` for one draw, in JAX. NaN in x marks a failed run.
        n: Number of simulations.
        stratify: Draw a Latin hypercube where the proposal has a quantile function.
        chunk_size: Runs at a time. By default, as many as keep each intermediate array near 16 MB.
            It does not change the result.
        devices: How many share the runs, or a list. By default, this host's if there are enough runs.
    """
    require_key(key)
    law, n = as_law(proposal, "proposal"), as_count(n, "n")
    program = trace_simulator(simulator, key, jax.eval_shape(_draw_one, key, law))
    chunk_size = program.rows_per_chunk() if chunk_size is None else as_count(chunk_size, "chunk_size")
    team = Team.of(
        devices,
        n >= min(chunk_size, _WORTH_SHARING) * jax.local_device_count()
        and not is_traced((key, law, program)),
    )
    theta, x = team.bring_home(
        _run(key, law, program, n=n, stratify=stratify, chunk_size=chunk_size, team=team)
    )
    data = Simulations(theta, x, proposal)
    warn_of_failures(data)
    return data


def warn_of_failures(data: Simulations, details: str = "") -> None:
    if not is_traced(data.x) and (failure_count := np.count_nonzero(data.failed)):
        message = f"{failure_count} of {len(data)} simulations failed: their x holds NaN or infinity."
        warnings.warn(message + details, stacklevel=3)


def trace_simulator(simulator: Simulator, key: jax.Array, theta: Tree) -> Program:
    """The simulator as a `Program`, or an error that says why it cannot be one."""
    if not callable(simulator):
        raise TypeError(f"simulator must be a function of (key, theta); got {type(simulator).__name__}.")

    def run_once(key: jax.Array, theta: Tree) -> Tree:
        return as_arrays(simulator(_replace_rbg_key(key), theta), "The simulator's output")

    try:
        return Program.trace(run_once, key, theta, like=simulator)
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise TypeError(
            "The simulator must be traceable: use jax.numpy and jax.random, and no Python branch on theta. "
            "For other code, use simulate_external."
        ) from error


def _replace_rbg_key(key: jax.Array) -> jax.Array:
    """Under ``vmap``, RBG draws every row from the first row's key, so results would depend on the chunks."""
    if jax.random.key_impl(key) not in ("rbg", "unsafe_rbg"):
        return key
    return jax.random.wrap_key_data(jax.random.key_data(key)[:2], impl="threefry2x32")


@jit
def _draw_one(key: jax.Array, law: Law) -> Tree:
    return law.sample(key)


@on_team("n", "stratify", "chunk_size")
def _run(
    key: jax.Array, law: Law, simulator: Program, *, n: int, stratify: bool, chunk_size: int, team: Team
) -> tuple[Tree, Tree]:
    theta_key, noise_key = jax.random.split(key)
    theta = law.stratified(theta_key, n) if stratify else law.sample(theta_key, (n,))
    return theta, team.map(simulator, (jax.random.split(noise_key, n), theta), chunk_size)
