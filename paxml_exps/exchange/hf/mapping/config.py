"""A config.json that is being read, and the link between one of its keys and an attribute."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from paxml_exps.catalog.terms.value_types import BOOL, Type
from paxml_exps.errors import InputError
from paxml_exps.exchange.hf.decoder import Decoder

OBJECT = Type("an object", lambda value: isinstance(value, dict)).or_none()


@dataclasses.dataclass
class Config:
    """Attributes:
    values: The keys of the file, and the family's default for each that it leaves out.
    source: What messages call the model.
    beyond: A line for each key that the recipes cannot express. One is enough to refuse it.
    """

    values: dict[str, object]
    source: str
    beyond: list[str] = dataclasses.field(default_factory=list)

    def get(self, key: str, type_: Type) -> Any:
        """Raises InputError unless the key's value is of this type."""
        if not type_.accepts(value := self.values.get(key)) or type_.is_exceeded_by(value):
            limit = f", {type_.bound}" * type_.is_exceeded_by(value)
            raise InputError(
                f"In config.json of {self.source}, {key} must be {type_.description}{limit}, "
                f"not {value!r}. Mend it, or save the model again."
            )
        return bool(value) if type_ is BOOL else value

    def require(self, plain: Mapping[str, object], values: Mapping[str, object]) -> None:
        """Refuses each key of `plain` to which `values` gives another value."""
        for key, only in plain.items():
            if (value := values.get(key)) not in (None, only):
                self.beyond.append(key if isinstance(value, dict) else f"{key} = {value!r}")


@dataclasses.dataclass(frozen=True)
class Key:
    """Attributes:
    attribute: The attribute that the key holds.
    type: The type that the key's value must have.
    read: It gives the attribute's value, where that is not the key's.
    write: It gives the key's value, where that is not the attribute's.
    """

    attribute: str
    type: Type
    read: Callable[[Config], object] | None = None
    write: Callable[[Decoder], object] | None = None
