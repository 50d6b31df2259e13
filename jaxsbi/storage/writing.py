"""From objects to JSON and a list of arrays."""

import contextlib
import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from jaxsbi.networks.nnx import NNXSnapshot
from jaxsbi.proposals.conversion import as_numpyro, is_foreign
from jaxsbi.proposals.laws import same_law
from jaxsbi.proposals.parts import FromDistrax
from jaxsbi.simulation import Simulations
from jaxsbi.storage import names
from jaxsbi.storage.fingerprints import fingerprint, is_law, matches
from jaxsbi.storage.reading import Reader

# NumPyro's constructors, where an argument is not kept under its own name, or others stand for it.
_KEPT_AS = {"base_distribution": "base_dist"}
_DERIVED = {"validate_args", "covariance_matrix", "precision_matrix", "scale_matrix", "rate_matrix"}


class Writer:
    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []
        self._places: dict[int, tuple[int, Any]] = {}  # each array is kept, so that its id stays its own

    def describe(self, value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            return self._array(value)
        if value is None or isinstance(value, bool | int | str):
            return value
        if isinstance(value, float):
            return {"float": repr(value)}
        if type(value) in (list, tuple):
            return {type(value).__name__: list(map(self.describe, value))}
        if isinstance(value, Mapping):
            return {"dict": [[self.describe(key), self.describe(entry)] for key, entry in value.items()]}
        if isinstance(value, jax.tree_util.PyTreeDef):
            return {"structure": self.describe(value.unflatten([0] * value.num_leaves))}
        if isinstance(value, np.dtype | type(jnp.float32)):
            return {"dtype": jnp.dtype(value).name}
        if isinstance(value, NNXSnapshot):
            return {"nnx": value.class_name}
        if is_foreign(value):
            return self.describe(as_numpyro(value, "value"))
        if name := names.name_of(value):
            return {"name": name}
        if isinstance(value, names.VOCABULARY) or (is_law(value) and not names.name_of(type(value))):
            return self._distribution(value)
        if isinstance(value, nn.Module) or names.name_of(type(value)):
            return self._instance(value, _fields(value))
        if callable(value) and getattr(value, "__name__", "<").isidentifier():
            return {"name": names.own_name(value)}
        raise TypeError(
            f"{type(value).__name__} cannot be saved. Settings must be numbers, text, arrays, modules, "
            "distributions or functions with a name; replace a lambda or a partial by a def."
        )

    def _array(self, value: Any) -> Any:
        if jnp.issubdtype(value.dtype, jax.dtypes.prng_key) or value.dtype.kind in "OUS":
            raise TypeError(f"An array of {value.dtype} cannot be saved.")
        if id(value) not in self._places:
            self._places[id(value)] = len(self.arrays), value
            array = np.asarray(value)
            # NumPy's format has no bfloat16 or the like, and float32 holds them exactly.
            self.arrays.append(array.astype(np.float32) if array.dtype.kind == "V" else array)
        return {"jax" if isinstance(value, jax.Array) else "numpy": self._places[id(value)][0]}

    def _instance(self, value: Any, fields: Mapping[str, Any]) -> Any:
        name = names.name_of(type(value)) or names.own_name(type(value))
        return {"class": name, "fields": {field: self.describe(entry) for field, entry in fields.items()}}

    def _distribution(self, value: Any) -> Any:
        """By its constructor's arguments, which NumPyro keeps stable, if those rebuild it."""
        if type(value).__name__ == "_InverseTransform":
            return {"inverse": self.describe(value.inv)}
        if not is_law(value) or (isinstance(value, dist.Distribution) and value.is_discrete):
            return self._instance(value, _arguments(value))
        if isinstance(value, dist.Distribution) and not isinstance(value, FromDistrax):
            with contextlib.suppress(AttributeError, TypeError, ValueError):
                described = self._instance(value, _arguments(value))
                rebuilt = Reader(self.arrays, _classes_in(value)).build(described)
                # A user's class may keep values where its pytree does not show them.
                if (names.name_of(type(value)) and same_law(rebuilt, value)) or matches(
                    rebuilt, *fingerprint(value)
                ):
                    return described
        label = (
            repr(value)
            if not isinstance(value, dist.Distribution)
            else type(getattr(value, "base", value)).__name__
        )
        return {"law": label, "fingerprint": self.describe(fingerprint(value))}


def _classes_in(value: Any) -> tuple[type, ...]:
    inner = jax.tree.leaves(vars(value), is_leaf=lambda node: isinstance(node, names.VOCABULARY))
    return type(value), *(
        found
        for each in inner
        if isinstance(each, names.VOCABULARY) and each is not value
        for found in _classes_in(each)
    )


def _fields(value: Any) -> dict[str, Any]:
    """Every one, so that a later default cannot change the model. Only an initialiser's is left out."""
    if isinstance(value, Simulations):
        theta, x = jax.device_get((value.theta, value.x))
        return {"theta": theta, "x": x, "proposal": value.proposal, "columns": value.columns}
    return {
        field.name: getattr(value, field.name)
        for field in dataclasses.fields(value)
        if not (isinstance(value, nn.Module) and field.name == "parent")
        and not (
            field.name.endswith(("_init", "promote_dtype")) and getattr(value, field.name) is field.default
        )
    }


def _arguments(value: Any) -> dict[str, Any]:
    parameters = inspect.signature(type(value).__init__).parameters.values()
    return {
        each.name: getattr(value, _KEPT_AS.get(each.name, each.name))
        for each in list(parameters)[1:]
        if each.name not in _DERIVED
        and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        and (each.default is each.empty or hasattr(value, each.name))
    }
