"""From JSON and a list of arrays back to objects."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsbi.networks.nnx import NNXSnapshot, is_nnx_module
from jaxsbi.proposals.conversion import as_numpyro, is_foreign
from jaxsbi.storage import names
from jaxsbi.storage.fingerprints import is_law, matches


@dataclasses.dataclass(frozen=True)
class Reader:
    arrays: Sequence[np.ndarray]
    own: tuple[Any, ...]
    # By index, so that many references to one array allocate it once.
    device_arrays: dict[int, jax.Array] = dataclasses.field(default_factory=dict)

    def build(self, node: Any) -> Any:
        match node:
            case None | bool() | int() | str():
                return node
            case {"float": text}:
                return float(text)
            case {"list": entries}:
                return list(map(self.build, entries))
            case {"tuple": entries}:
                return tuple(map(self.build, entries))
            case {"dict": pairs}:
                return {self.build(key): self.build(entry) for key, entry in pairs}
            case {"numpy": index}:
                return self.arrays[index] if self.arrays[index].ndim else self.arrays[index][()]
            case {"jax": index}:
                if index not in self.device_arrays:
                    self.device_arrays[index] = _on_device(self.arrays[index])
                return self.device_arrays[index]
            case {"structure": example}:
                return jax.tree.structure(self.build(example))
            case {"dtype": name}:
                return jnp.dtype(name)
            case {"name": name}:
                return self._named(name)
            case {"nnx": class_name}:
                return self._find_nnx_module(class_name)
            case {"inverse": transform}:
                return self.build(transform).inv
            case {"class": name, "fields": fields} if isinstance(kind := self._named(name), type):
                return kind(**{field: self.build(entry) for field, entry in fields.items()})
            case {"law": label, "fingerprint": marks}:
                return self._law(label, *self.build(marks))
        raise ValueError(f"The file holds an entry that its format does not have: {str(node)[:80]}.")

    def _named(self, name: str) -> Any:
        found = names.known() | {names.own_name(each): each for each in self.own if hasattr(each, "__name__")}
        if name not in found:
            short = name.removeprefix("own.")
            advice = (
                f"Pass yours with load(path, own=[{short}])."
                if short != name
                else "This installation lacks it."
            )
            raise ValueError(f"The file needs {short}. {advice}")
        return found[name]

    def _find_nnx_module(self, class_name: str) -> NNXSnapshot:
        modules = [each for each in self.own if is_nnx_module(each) and type(each).__name__ == class_name]
        if len(modules) != 1:
            raise ValueError(
                f"The file needs one instance of the NNX module {class_name}, but own has {len(modules)}. "
                f"Build it as before, and pass it with load(path, own=[{class_name}(...)])."
            )
        return NNXSnapshot.from_module(modules[0])

    def _law(self, label: str, points: Any, log_densities: np.ndarray) -> Any:
        for each in jax.tree.leaves(list(self.own), is_leaf=lambda node: not isinstance(node, list | dict)):
            law = as_numpyro(each, "own") if is_foreign(each) else each
            if is_law(law) and matches(law, points, log_densities):
                return law
        raise ValueError(
            f"The file needs the distribution {label}, which is code. "
            "Build the prior and any proposal exactly "
            "as before, and pass them with load(path, own=[prior, proposal])."
        )


def _on_device(array: np.ndarray) -> jax.Array:
    if array.dtype.kind == "f" and array.itemsize > jnp.result_type(float).itemsize:
        raise ValueError(
            'The file was saved in 64 bits. Call jax.config.update("jax_enable_x64", True) to open it whole.'
        )
    return jax.device_put(array.astype(jnp.result_type(float)) if array.dtype.kind == "f" else array)
