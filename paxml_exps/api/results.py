"""What the API returns. The fields of a result are the keys of its command's `--json`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from paxml_exps import notes

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result", bound="Result")


BESIDE_JSON = {"is_beside_json": True}  # the metadata of a field that `--json` leaves out


def _plain(value: object) -> object:
    if isinstance(value, Result):
        return value.to_json()
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    return value


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    notes: tuple[str, ...] = dataclasses.field(
        default=(), metadata=BESIDE_JSON
    )  # the command's notes and warnings

    def to_json(self) -> dict[str, object]:
        fields = (field for field in dataclasses.fields(self) if not field.metadata)
        return {field.name: _plain(getattr(self, field.name)) for field in fields}


def with_notes(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Puts what was noted during the call into its result."""

    @functools.wraps(function)
    def noting(*arguments: _Arguments.args, **named: _Arguments.kwargs) -> _Result:
        noted = list[str]()
        with notes.listening(noted.append):
            result = function(*arguments, **named)
        return dataclasses.replace(result, notes=tuple(dict.fromkeys([*result.notes, *noted])))

    return noting
