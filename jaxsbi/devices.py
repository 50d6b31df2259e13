"""Several devices. Each holds all the inputs, does its share of the rows, and ends with the whole result."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsbi.arrays import Tree, as_count, is_traced, map_in_chunks
from jaxsbi.compiling import OUTERMOST_PROGRAMS, jit

_AXIS = "devices"


@dataclasses.dataclass(frozen=True)
class Team:
    """The devices that share a job. With none, it runs under plain ``jit``.

    `place` and `bring_home` are for the host. The other methods are for functions wrapped by `on_team`.
    """

    devices: tuple[Any, ...] = ()

    @classmethod
    def of(cls, devices: Any, worthwhile: bool = False) -> Team:
        """The user's choice; or with none, this host's devices if the job is large enough to gain."""
        local = jax.local_devices()
        if devices is None:
            return cls(tuple(local) if worthwhile and len(local) > 1 else ())
        if isinstance(devices, int | np.integer):
            if as_count(devices, "devices") > len(local):
                raise ValueError(f"devices is {devices}, but this process sees {len(local)}.")
            devices = local[:devices]
        chosen = tuple(devices) if isinstance(devices, list | tuple) else (devices,)
        if not all(isinstance(each, jax.Device) for each in chosen) or not 0 < len(set(chosen)) == len(
            chosen
        ):
            raise TypeError(
                f"devices must be a number, or distinct entries of jax.devices(); got {devices!r}."
            )
        return cls(() if chosen == (local[0],) else chosen)

    @property
    def size(self) -> int:
        return max(len(self.devices), 1)

    @property
    def local(self) -> list[Any]:
        return [device for device in self.devices if device.process_index == jax.process_index()]

    def place(self, tree: Tree) -> Tree:
        """Copy arrays to every device once, so that later calls need not."""
        if not self.devices or is_traced(tree):
            return tree
        return jax.device_put(tree, jax.NamedSharding(jax.sharding.Mesh(self.local, (_AXIS,)), jax.P()))

    def bring_home(self, tree: Tree) -> Tree:
        """A result as ordinary arrays, which are tied to no device."""
        return tree if not self.devices or is_traced(tree) else jax.device_put(jax.device_get(tree))

    def share(self, count: int) -> jax.Array:
        """This device's places among ``count``. Those from ``count`` on are padding."""
        each = -(-count // self.size)
        return jnp.arange(each) + (each * jax.lax.axis_index(_AXIS) if self.devices else 0)

    def gather(self, tree: Tree, count: int) -> Tree:
        """The inverse of `share`."""
        if not self.devices:
            return tree
        return jax.tree.map(lambda leaf: jax.lax.all_gather(leaf, _AXIS, tiled=True)[:count], tree)

    def sum(self, tree: Tree) -> Tree:
        return jax.lax.psum(tree, _AXIS) if self.devices else tree

    def _shared_out(self, work: Callable[[Tree], Tree], rows: Tree) -> Tree:
        if not self.devices:
            return work(rows)
        count = len(jax.tree.leaves(rows)[0])
        own = jnp.minimum(self.share(count), count - 1)
        return self.gather(work(jax.tree.map(lambda leaf: jnp.asarray(leaf)[own], rows)), count)

    def map(self, function: Callable[[Tree], Tree], rows: Tree, chunk_size: int) -> Tree:
        """`map_in_chunks`, with the rows shared out."""
        return self._shared_out(lambda own: map_in_chunks(function, own, chunk_size), rows)

    def scan(self, function: Callable[[Tree], Tree], rows: Tree) -> Tree:
        """`map`, a row at a time."""
        return self._shared_out(functools.partial(jax.lax.map, function), rows)


ALONE = Team()


def on_team(*static: str) -> Callable[[Callable], Callable]:
    """``jit``, or ``pmap`` if the keyword ``team`` has devices. It and the static names must be keywords."""

    def wrap(function: Callable) -> Callable:
        alone = jit(function, static_argnames=("team", *static))

        @functools.lru_cache(maxsize=64)
        def together(team: Team, settings: tuple) -> Callable:
            def on_device(_: jax.Array, arguments: tuple) -> Any:
                return function(*arguments, team=team, **dict(settings))

            options: dict[str, Any] = {"in_axes": (0, None), "out_axes": None, "devices": team.devices}
            return OUTERMOST_PROGRAMS.wrap(functools.partial(jax.pmap, axis_name=_AXIS, **options), on_device)

        @functools.wraps(function)
        def call(*arguments: Any, team: Team, **settings: Any) -> Any:
            if not team.devices:
                return alone(*arguments, team=team, **settings)
            return together(team, tuple(settings.items()))(np.zeros(len(team.local), np.int8), arguments)

        return call

    return wrap
