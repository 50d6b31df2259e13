"""``jit``, tuned for programs whose compilation is much of the wait, with a bound on how many are kept."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jaxsbi.arrays import Tree, at_once

CPU_OPTIONS: dict[str, Any] = {"xla_backend_optimization_level": 1}
# A program holds up to several hundred memory maps, and Linux allows a process 65,530.
MAX_PROGRAMS, MAX_TOTAL_PROGRAMS = 32, 160

with at_once():
    _EAGER = get_opaque_trace_state()


def is_eager() -> bool:
    """Whether the caller runs outside every ``jit``, ``vmap`` and ``grad``."""
    return bool(get_opaque_trace_state() == _EAGER)


class ProgramPool:
    """Counts the programs of several functions. Past a limit, it frees those of the one that has most."""

    def __init__(self) -> None:
        self.counts: collections.Counter[Any] = collections.Counter()

    def wrap(self, transform: Callable[[Callable], Callable], function: Callable) -> Callable:
        """``transform(function)``, built on first use, and again after its programs are freed."""

        @functools.cache
        def build_compiled() -> Callable:
            # JAX's caches hold this closure weakly, so dropping it frees every program.
            @functools.wraps(function)
            def count_trace(*arguments: Any, **settings: Any) -> Any:
                self._add_program(build_compiled)
                return function(*arguments, **settings)

            return transform(count_trace)

        return lambda *arguments, **settings: build_compiled()(*arguments, **settings)

    def _add_program(self, builder: Any) -> None:
        self.counts[builder] += 1
        largest, count = self.counts.most_common(1)[0]
        if count > MAX_PROGRAMS or self.counts.total() > MAX_TOTAL_PROGRAMS:
            largest.cache_clear()
            del self.counts[largest]


OUTERMOST_PROGRAMS, _NESTED_PROGRAMS = ProgramPool(), ProgramPool()


def jit(function: Callable, static_argnames: Any = ()) -> Any:
    """Only the outermost program takes options, so under a user's trace this is plain ``jax.jit``."""

    def compile_outermost(function: Callable) -> Callable:
        options = CPU_OPTIONS if jax.default_backend() == "cpu" else None
        return jax.jit(function, static_argnames=static_argnames, compiler_options=options)

    outermost = OUTERMOST_PROGRAMS.wrap(compile_outermost, function)
    nested = _NESTED_PROGRAMS.wrap(functools.partial(jax.jit, static_argnames=static_argnames), function)

    @functools.wraps(function)
    def call(*arguments: Any, **settings: Any) -> Any:
        return (outermost if is_eager() else nested)(*arguments, **settings)

    return call


def round_up_size(count: int) -> int:
    """The next of two sizes in each doubling, or from 128 on, of four."""
    step = 1 << max(count.bit_length() - (2 if count < 128 else 3), 0)
    return -(-count // step) * step


def call_padded(function: Callable[..., Tree], *arrays: Any) -> Tree:
    """Call a function of flat batches with their first axis padded, so that batch sizes share programs.

    The arrays broadcast against each other. Each result is a scalar, or starts with that axis.
    """
    count = max(len(array) if array.ndim > 1 else 1 for array in arrays)
    if not is_eager() or round_up_size(count) == count:
        return function(*arrays)
    index = np.minimum(np.arange(round_up_size(count)), count - 1)
    padded = (
        np.asarray(array)[index] if array.ndim > 1 and len(array) == count else array for array in arrays
    )
    # On the host, since a slice on the device is itself a program for each size.
    results = jax.device_get(function(*padded))
    return jax.device_put(jax.tree.map(lambda leaf: leaf[:count] if np.ndim(leaf) else leaf, results))
