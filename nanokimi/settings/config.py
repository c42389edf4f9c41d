"""All of a run's settings under one set of names, as its config.json has them."""

from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from nanokimi.settings.flags import read_layer
from nanokimi.settings.schema import Schema, Values, merge

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Part = TypeVar("Part", bound="DataclassInstance")


@dataclass(frozen=True)
class Config:
    values: Values
    schema: Schema = field(compare=False, repr=False)
    files: tuple[Path, ...] = field(default=(), compare=False)  # a run keeps a copy of them
    given: frozenset[str] = field(default=frozenset(), compare=False)  # not left to a default
    remarks: dict[str, str] = field(default_factory=dict, compare=False)  # for the opening lines

    def __getattr__(self, name: str):  # type: ignore[no-untyped-def]  # it has the setting's type
        if name not in vars(self).get("values", ()):
            raise AttributeError(f"there is no setting {name!r}")
        return self.values[name]

    def part(self, cls: type[Part]) -> Part:
        """The settings that one dataclass declares."""
        return cls(**{item.name: self.values[item.name] for item in fields(cls)})

    def replace(self, **changes: object) -> "Config":
        """A copy, with these read as flags would be."""
        return replace(self, values=merge([self.values, read_layer(self.schema, changes)]))

    def remarked(self, heading: str, text: str) -> "Config":
        return replace(self, remarks=self.remarks | {heading: text})

    @property
    def tokens_per_step(self) -> int:
        return self.gradient_accumulation_steps * self.batch_size * self.block_size
