"""Training rows that come a block at a time: from arrays too large to load, or from a simulator."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import optax
from jax.tree_util import Partial

from jaxsbi.arrays import Tree
from jaxsbi.compiling import jit

BLOCK_VALUES = 2**22
_MOST_SUMMED = 256  # blocks


@dataclasses.dataclass(frozen=True)
class Feed:
    """A block depends on its index alone, so that a resumed fit meets the same ones.

    Attributes:
        count: The rows that there are, or as many as fresh ones stand for.
        most_rows: In a block.
        fetch: ``fetch(index, rows)`` runs on the host, and gives the argument of the first stage.
        is_fresh: Whether no row comes twice.
        stages: These run inside the compiled loop. Each maps a key and one batch's rows to their next form.
    """

    count: int
    most_rows: int
    fetch: Callable[[Any, int], Tree]
    is_fresh: bool = False
    stages: tuple[Partial, ...] = ()

    def then(self, stage: Callable, *arguments: Tree) -> Feed:
        """With ``stage(*arguments, key, block)`` added. A closure would compile anew each time."""
        return dataclasses.replace(self, stages=(*self.stages, Partial(stage, *arguments)))

    def total(self, key: jax.Array) -> Tree:
        """The sum of the last stage over one pass of the rows, or its first blocks."""
        size = min(self.most_rows, self.count)
        blocks = range(min(self.count // size, _MOST_SUMMED))
        parts = (jax.block_until_ready(_through(key, self.stages, i, self.fetch(i, size))) for i in blocks)
        return functools.reduce(optax.tree.add, parts)


def through(key: jax.Array, stages: tuple[Partial, ...], index: Any, block: Tree) -> Tree:
    for stage, stage_key in zip(stages, jax.random.split(key, 1 + len(stages))[1:], strict=True):
        block = stage(jax.random.fold_in(stage_key, index), block)
    return block


_through = jit(through)
