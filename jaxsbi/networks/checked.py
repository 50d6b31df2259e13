"""Modules that refuse a bad size when they are made, and not deep inside a trace."""

import dataclasses

import flax.linen as nn

from jaxsbi.arrays import as_count


class Checked(nn.Module):
    """Every field declared as ``int`` must be a positive whole number."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if field.type is int or (field.type == int | None and getattr(self, field.name) is not None):
                as_count(getattr(self, field.name), field.name)
        super().__post_init__()
