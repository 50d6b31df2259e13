"""Flax NNX modules as summary networks, which train as Linen modules."""

import dataclasses
import zlib
from typing import Any, cast

import flax.linen as nn
import jax
import numpy as np

from jaxsbi.arrays import Tree


def is_nnx_module(value: Any) -> bool:
    return any(base.__module__.startswith("flax.nnx.") for base in type(value).__mro__)


@dataclasses.dataclass(frozen=True)
class NNXSnapshot:
    """An NNX module's graph and initial parameters. The module itself is mutable, so it cannot be static."""

    class_name: str
    graph: Any
    digest: tuple[int, ...]  # of the initial parameters
    initial_params: Tree = dataclasses.field(compare=False, repr=False)

    @classmethod
    def from_module(cls, module: Any) -> NNXSnapshot:
        from flax import nnx  # slow to import

        graph, params, others = cast(Any, nnx.split(module, nnx.Param, ...))
        if paths := [".".join(map(str, path)) for path, _ in nnx.to_flat_state(others)]:
            raise ValueError(
                f"summary can hold only nnx.Param variables, but {type(module).__name__} has {paths}. "
                "Use LayerNorm for BatchNorm, and no dropout."
            )
        params = jax.tree.map(np.array, params)
        digest = tuple(zlib.crc32(leaf.tobytes()) for leaf in jax.tree.leaves(params))
        return cls(type(module).__name__, graph, digest, params)


class NNXSummary(nn.Module):
    """Calls an NNX module with parameters that Linen holds. Training starts from the module's own."""

    snapshot: NNXSnapshot

    @nn.compact
    def __call__(self, x: Tree) -> Tree:
        from flax import nnx

        def declare_param(path: tuple, initial: np.ndarray) -> jax.Array:
            name = jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")
            return self.param(name, lambda _: jax.numpy.asarray(initial))

        params = jax.tree.map_with_path(declare_param, self.snapshot.initial_params)
        return nnx.merge(self.snapshot.graph, params)(x)
