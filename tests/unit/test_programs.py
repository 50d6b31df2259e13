"""A program's static part is the cache key of every compiled function that takes it."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, record_compilations
from jax.experimental.ode import odeint

from jaxsbi.programs import Program

THETA = np.ones(2, np.float32)


def get_cache_key(function):
    return jax.tree.structure(Program.trace(function, THETA))


@jax.jit
def run_program(program):
    return program(THETA)


@jax.jit
def differentiate_program(program):
    return jax.grad(lambda theta: program(theta).sum())(THETA)


def scale_in_jit(scale, theta):
    return jax.jit(lambda value: value * scale)(theta)


def scale_in_scan(scale, theta):
    return jax.lax.scan(lambda value, _: (scale_in_jit(scale, value), None), theta, length=1)[0]


def scale_in_cond(scale, theta):
    return jax.lax.cond(theta[0] > 0, lambda: scale_in_jit(scale, theta), lambda: theta)


def scale_in_while(scale, theta):
    return jax.lax.while_loop(lambda value: value[0] < 2, lambda value: scale_in_jit(scale, value), theta)


def scale_in_checkpoint(scale, theta):
    return jax.checkpoint(lambda value: scale_in_jit(scale, value))(theta)


def scale_in_odeint(scale, theta):
    return odeint(lambda value, time: scale * jnp.ones(2), 0 * theta, jnp.array([0.0, 1.0]))[-1]


def scale_in_root(scale, theta):
    def solve(residual, guess):
        return scale_in_jit(scale, theta)

    return jax.lax.custom_root(lambda value: value - scale * theta, theta, solve, lambda _, value: value)


def scale_by_literal(scale, theta):
    return theta * float(scale[0])


def scale_in_callback(scale, theta):
    return jax.pure_callback(lambda value: value * scale, theta, theta)


def scale_in_partial_callback(scale, theta):
    return jax.pure_callback(functools.partial(np.multiply, scale), theta, theta)


def scale_in_vmap_rule(scale, theta):
    function = jax.custom_batching.custom_vmap(lambda value: value)
    function.def_vmap(lambda size, is_batched, value: (value * scale, True))
    return function(theta)


def scale_jvp(scale, theta):
    function = jax.custom_jvp(lambda value, count: value)
    function.defjvp(lambda primals, tangents: (function(*primals), scale * tangents[0]))
    return function(theta, 3)


def scale_vjp(scale, theta):
    function = jax.custom_vjp(lambda value, count: value)
    function.defvjp(lambda value, count: (value, None), lambda _, cotangent: (scale * cotangent, None))
    return function(theta, 3)


def scale_nested_vjp(scale, theta):
    return jax.jit(lambda value: scale_vjp(scale, value))(theta)


@pytest.mark.parametrize(
    ("apply_scale", "evaluate"),
    [
        (scale_in_jit, run_program),
        (scale_in_scan, run_program),
        (scale_in_cond, run_program),
        (scale_in_while, run_program),
        (scale_in_checkpoint, run_program),
        (scale_in_odeint, run_program),
        (scale_in_root, run_program),
        (scale_by_literal, run_program),
        (scale_in_callback, run_program),
        (scale_in_partial_callback, run_program),
        (scale_in_vmap_rule, jax.jit(lambda program: jax.vmap(program)(THETA[None])[0])),
        (scale_jvp, differentiate_program),
        (scale_vjp, differentiate_program),
        (scale_nested_vjp, differentiate_program),
    ],
    ids=lambda value: value.__name__,
)
def test_a_changed_value_is_used_and_an_unchanged_one_compiles_nothing(apply_scale, evaluate):
    state = types.SimpleNamespace()

    def function(theta):
        return apply_scale(state.scale, theta)

    for value in (2, 3):
        state.scale = np.full(2, value, np.float32)
        np.testing.assert_allclose(evaluate(Program.trace(function, THETA)), value, rtol=1e-5)
    with record_compilations() as compilations:
        evaluate(Program.trace(function, THETA))
    assert not compilations


@pytest.mark.parametrize("apply_scale", [jnp.multiply, scale_in_jit, scale_in_callback])
def test_an_array_mutated_in_place_is_used(apply_scale):
    scale = np.ones(2, np.float32)
    function = functools.partial(apply_scale, scale)
    for value in (2, 3):
        scale[:] = value
        np.testing.assert_allclose(run_program(Program.trace(function, THETA)), value)


def test_a_persistent_rule_reads_the_current_attribute():
    state = types.SimpleNamespace()
    function = jax.custom_vjp(lambda value: value)
    function.defvjp(lambda value: (value, None), lambda _, cotangent: (state.scale * cotangent,))
    for state.scale in (2.0, 3.0):
        np.testing.assert_allclose(differentiate_program(Program.trace(function, THETA)), state.scale)


@pytest.mark.parametrize(
    ("first", "second"),
    [(1.0, 1.0000001), (0.0, -0.0), (np.zeros(5000), np.eye(1, 5000, 2500)[0]), (KEY, jax.random.key(1))],
    ids=["last bit", "sign of zero", "large array", "key"],
)
def test_nested_constants_are_compared_exactly(first, second):
    def function(theta):
        return jax.jit(lambda: constant)()

    constant = first
    cache_key = get_cache_key(function)
    assert get_cache_key(function) == cache_key
    constant = second
    assert get_cache_key(function) != cache_key


def sample_model(theta):
    def model():
        scale = numpyro.sample("scale", dist.Gamma(theta[0]))
        return numpyro.sample("x", dist.TruncatedNormal(0.0, scale, low=0.0))

    return numpyro.handlers.seed(model, KEY)()


def call_recursive_callback(theta):
    def halve(value):
        return halve(value / 2) if value[0] > 0.1 else value

    return jax.pure_callback(halve, theta, theta)


def call_failing_rule(theta):
    function = jax.custom_jvp(lambda value: value)
    function.defjvp(lambda primals, tangents: 1 / 0)
    return function(theta)


def call_rule_that_closes_over_theta(theta):
    function = jax.custom_jvp(lambda value: value * theta)
    function.defjvp(lambda primals, tangents: (primals[0] * theta, tangents[0] * theta))
    return function(theta)


@pytest.mark.parametrize(
    "function",
    [
        lambda theta: jax.random.poisson(KEY, jax.random.gamma(KEY, theta)),
        lambda theta: jax.nn.relu(jax.nn.softplus(theta)).at[0].add(jnp.nan).sort(),
        lambda theta: jnp.linalg.solve(jnp.diag(theta), theta),
        lambda theta: jax.debug.print("{}", theta),
        lambda theta: jax.debug.callback(lambda value: None, theta),
        sample_model,
        call_recursive_callback,
        call_failing_rule,
        call_rule_that_closes_over_theta,
    ],
)
def test_an_unchanged_function_keeps_its_cache_key(function):
    assert get_cache_key(function) == get_cache_key(function)


def test_rows_per_chunk_counts_nested_arrays():
    program = Program.trace(jax.jit(lambda theta: jnp.tile(theta, 500).sum()), THETA)
    assert program.rows_per_chunk(10_000) == 10
