"""Users' functions as arguments of compiled code."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
from flax import struct
from jax.extend import core

from jaxsbi.arrays import Tree
from jaxsbi.jaxpr_fingerprints import fingerprint_equations


@dataclasses.dataclass(frozen=True)
class _Code:
    identity: int
    fingerprint: tuple = dataclasses.field(hash=False, repr=False)
    outputs: Any
    jaxpr: core.Jaxpr = dataclasses.field(compare=False)
    function: Callable = dataclasses.field(compare=False)  # keeps `identity` from being reused


class Program(struct.PyTreeNode):
    """A traced function, with the arrays that it closes over as leaves.

    As a static argument, the function itself would make a second call silently reuse the old value of
    any global or attribute that it reads. Two programs share compiled code only if all but their leaves
    is equal: equations, nested constants, callbacks and custom rules.
    """

    code: _Code = struct.field(pytree_node=False)
    constants: list[Any]

    @classmethod
    def trace(cls, function: Callable, *arguments: Tree, like: Callable | None = None) -> Program:
        """Trace at these shapes. ``like`` is the user's function, if ``function`` only wraps it."""
        # JAX remembers the trace of a function that it has seen, so it gets a new one.
        traced, outputs = jax.make_jaxpr(lambda *values: function(*values), return_shape=True)(*arguments)
        original = like or function
        identity = id(getattr(original, "__self__", original))  # a bound method is a new object each time
        fingerprint = fingerprint_equations(traced.jaxpr, with_rules=True)
        code = _Code(identity, fingerprint, jax.tree.structure(outputs), traced.jaxpr, original)
        return cls(code, traced.consts)

    def __call__(self, *arguments: Tree) -> Tree:
        outputs = jax.core.eval_jaxpr(self.code.jaxpr, self.constants, *jax.tree.leaves(arguments))
        return self.code.outputs.unflatten(outputs)

    def rows_per_chunk(self, values: int = 2**22) -> int:
        """How many calls can share a ``vmap`` before its largest array holds this many values."""
        return max(values // _largest_array(self.code.jaxpr), 1)


def _largest_array(jaxpr: core.Jaxpr) -> int:
    sizes = [math.prod(getattr(value.aval, "shape", ())) for step in jaxpr.eqns for value in step.outvars]
    return max([1, *sizes, *map(_largest_array, core.subjaxprs(jaxpr))])
