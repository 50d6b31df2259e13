"""Rewriting a file's content from each format to the next."""

from collections.abc import Callable
from typing import Any

import numpy as np

type Arrays = list[np.ndarray]


def migrate_format_1(content: Any, arrays: Arrays) -> tuple[Any, Arrays]:
    """Offsets become preconditioners, and a prior correction keeps the weight cap that it was fitted with."""
    arrays = list(arrays)

    def convert_offset(node: Any) -> Any:
        if node is None or not (offset := arrays[next(iter(node.values()))].astype(float)).any():
            return None
        fields = {"offset": offset, "scale": np.ones_like(offset), "is_log": np.zeros(offset.shape, bool)}
        references = {name: {"numpy": len(arrays) + i} for i, name in enumerate(fields)}
        arrays.extend(fields.values())
        return {"class": "Preconditioner", "fields": references}

    def convert_node(node: Any) -> Any:
        if isinstance(node, list):
            return list(map(convert_node, node))
        if not isinstance(node, dict):
            return node
        node = {name: convert_node(entry) for name, entry in node.items()}
        match node:
            case {"class": "Posterior" | "Likelihood", "fields": fields}:
                for role in ("theta", "x"):
                    fields[f"{role}_preconditioner"] = convert_offset(fields.pop(f"{role}_origin"))
            case {"class": "Correction", "fields": fields}:
                fields["max_free_weight"] = {"float": "1.0"}
        return node

    return convert_node(content), arrays


MIGRATIONS: dict[int, Callable[[Any, Arrays], tuple[Any, Arrays]]] = {1: migrate_format_1}
"""Keyed by the format that each one reads."""
