"""A key that is equal for two jaxprs only if they compute the same function of their constants and inputs."""

import dataclasses
import functools
import hashlib
import types
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.hijax import HiPrim
from jax.extend import core

from jaxsbi.arrays import Tree
from jaxsbi.compiling import is_eager

_UNBOUND_CELL = types.CellType()


class _Reference:
    """Compares by identity, and keeps its target alive so that the address is not reused."""

    def __init__(self, target: Any) -> None:
        self.target = target

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Reference) and self.target is other.target


def fingerprint_equations(jaxpr: core.Jaxpr, with_rules: bool) -> tuple:
    """Everything that determines the jaxpr's result, except the values of its own constants."""
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    variables = [*inputs, *(variable for equation in jaxpr.eqns for variable in equation.outvars)]
    indices = {variable: index for index, variable in enumerate(variables)}

    def fingerprint_atom(atom: Any) -> Any:
        return (atom.aval, _fingerprint_array(atom.val)) if isinstance(atom, core.Literal) else indices[atom]

    equations = [
        (each.primitive, each.ctx, *map(fingerprint_atom, each.invars), _fingerprint_params(each, with_rules))
        for each in jaxpr.eqns
    ]
    avals = [variable.aval for variable in variables]
    return len(jaxpr.constvars), avals, equations, [*map(fingerprint_atom, jaxpr.outvars)]


# JAX caches the jaxprs of jitted functions, so most nested ones are visited once in a process.
_NESTED_FINGERPRINTS: weakref.WeakKeyDictionary[core.Jaxpr, dict[bool, tuple]] = weakref.WeakKeyDictionary()


def _fingerprint_nested(jaxpr: core.Jaxpr, with_rules: bool) -> tuple:
    """A nested jaxpr's constants are compiled in, so their values count."""
    cached = _NESTED_FINGERPRINTS.setdefault(jaxpr, {})
    if with_rules not in cached:
        cached[with_rules] = fingerprint_equations(jaxpr, with_rules), *map(_fingerprint_array, jaxpr.consts)
    return cached[with_rules]


def _fingerprint_array(value: Any) -> Any:
    if isinstance(value, jax.core.Tracer) and is_eager():
        return value.aval  # a rule closed over an intermediate of the function, so it has no value
    if isinstance(value, jax.core.Tracer | jax.Ref):
        return _Reference(value)
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        with jax.core.eval_context():
            value = jax.random.key_data(value)
    return hashlib.sha256(np.asarray(value).tobytes()).digest()


def _fingerprint_params(equation: core.JaxprEqn, with_rules: bool) -> tuple:
    transform, rule_names = _CUSTOM_RULES.get(equation.primitive.name, (None, ()))
    params = {
        name: _fingerprint_value(value, with_rules)
        for name, value in equation.params.items()
        if name not in rule_names
    }
    return params, _fingerprint_rule(equation, transform) if transform and with_rules else None


def _fingerprint_value(value: Any, with_rules: bool, parents: tuple[int, ...] = ()) -> Any:
    """A primitive's parameter. A callback reads mutable objects when it runs, so they count by identity."""
    if id(value) in parents:  # a recursive closure
        return parents.index(id(value))
    if isinstance(value, core.Jaxpr):
        return _fingerprint_nested(value, with_rules)
    if (components := _get_components(value)) is not None:
        return type(value), [
            _fingerprint_value(each, with_rules, (*parents, id(value))) for each in components
        ]
    if isinstance(value, float | complex | np.inexact):  # == confuses 0.0 with -0.0, and fails for NaN
        return type(value), _fingerprint_array(value)
    try:
        hash(value)
    except TypeError:
        return _Reference(value)
    return type(value), value


def _get_components(value: Any) -> tuple | None:
    """What defines an object that each trace builds anew, such as a lambda or JAX's wrapper around it."""
    if isinstance(value, tuple):
        return value
    if isinstance(value, types.FunctionType):
        defaults = value.__defaults__, tuple((value.__kwdefaults__ or {}).items())
        cells = [None if cell == _UNBOUND_CELL else cell.cell_contents for cell in value.__closure__ or ()]
        if value.__globals__.get("__name__", "").startswith("jax."):  # its dicts are never mutated
            cells = [tuple(each.items()) if isinstance(each, dict) else each for each in cells]
        return value.__code__, value.__globals__, defaults, *cells
    if isinstance(value, functools.partial):
        return value.func, value.args, tuple(value.keywords.items())
    if isinstance(value, HiPrim):  # such as custom_root's, which holds jaxprs
        return tuple(value.params.items()), value.in_tree, value.out_tree
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith("jax."):
        return tuple(getattr(value, field.name) for field in dataclasses.fields(value))
    return None


def _fingerprint_rule(equation: core.JaxprEqn, transform: Callable) -> Any:
    """A custom rule is Python that JAX runs later, so only a trace shows which values it reads."""
    constant_count = equation.params.get("num_consts", 0)

    def apply_rule(*inputs: Any) -> Any:
        params = equation.primitive.get_bind_params(equation.params)
        function = functools.partial(equation.primitive.bind, *inputs[:constant_count], **params)
        return transform(function, inputs[constant_count:])

    try:
        traced = jax.make_jaxpr(apply_rule)(*(atom.aval for atom in equation.invars))
    except Exception as error:  # a rule that raises matters only to a caller that uses it
        return type(error)
    # A rule usually calls its own function, so the rules within it are not expanded.
    return _fingerprint_nested(traced.jaxpr, with_rules=False)


def _apply_jvp(function: Callable, inputs: tuple) -> Any:
    return jax.jvp(function, inputs, _make_tangents(inputs))


def _apply_vjp(function: Callable, inputs: tuple) -> Any:
    outputs, pull_back = jax.vjp(function, *inputs)
    return outputs, pull_back(_make_tangents(outputs))


def _apply_vmap(function: Callable, inputs: tuple) -> Any:
    return jax.vmap(function)(*(jnp.stack([each, each]) for each in inputs))


def _make_tangents(primals: Tree) -> Tree:
    return jax.tree.map(
        lambda leaf: leaf if jnp.issubdtype(leaf.dtype, jnp.inexact) else np.zeros(leaf.shape, jax.float0),
        primals,
    )


# For each primitive: the transformation that runs its rule, and the parameters that hold the rule.
_CUSTOM_RULES: dict[str, tuple[Callable, tuple[str, ...]]] = {
    "custom_jvp_call": (_apply_jvp, ("jvp_jaxpr_fun",)),
    "custom_vjp_call": (_apply_vjp, ("fwd_jaxpr_thunk", "bwd", "out_trees")),
    "custom_vmap_call": (_apply_vmap, ("rule",)),
}
