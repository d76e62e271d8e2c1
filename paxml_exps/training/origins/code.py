"""What an experiment's own code builds, beyond what our recipes make of the same attributes.

Only that difference is recorded, so a release that builds a config in another way changes nothing.
"""

import contextlib
import dataclasses
import enum
import functools
import hashlib
import inspect
import itertools
import numbers
import os
import re
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import fiddle as fdl
import numpy as np
from paxml import base_experiment
from praxis import pax_fiddle

from paxml_exps import secrecy
from paxml_exps.catalog import source
from paxml_exps.catalog.describe import plain
from paxml_exps.catalog.spec import CODE, Spec, Trait
from paxml_exps.experiment_protocol import Experiment
from paxml_exps.provenance import makeup
from paxml_exps.provenance.definitions import Definitions

_OPAQUE = "a value that cannot be looked into"
_DEEPEST = 40
_DECIDING = re.compile(r"model\b|vn\b|train\.(learner|random_seed)\b")
# The files of our own inputs count by their contents.
_NO_PATH = re.compile(r"(?!input\.(data|mixture|tokenizer)$)")
# What only lays the same computation out, names it or reports on it.
_FREE = re.compile(
    r"mesh_shape|mesh_axis_names|submeshes|split_dims_mapping|checkpoint_policy|\bremat\b|\bname$"
    r"|decoder_tpl|chunk_tokens|lookup_style|microbatch|stream_io|repeat_prefix_sep|summar"
    r"|\bpasses$|batch_size$|batch_padding_size|infeed_host|device_order|tf_data_service"
    r"|input_checkpointing_enabled"
)


@dataclasses.dataclass(frozen=True)
class _Leaf:
    path: str
    text: str
    is_default: bool = False


def _is_experiment(thing: object) -> bool:
    return isinstance(thing, type) and issubclass(thing, base_experiment.BaseExperiment)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names_in(inner)


def _scalar(value: object) -> str | None:
    if isinstance(value, numbers.Real) and not isinstance(value, bool | enum.Enum):
        return repr(int(number) if (number := float(value)).is_integer() else number)
    if isinstance(value, bool | str | bytes | enum.Enum | os.PathLike | np.dtype | None):
        return str(plain(value))
    if isinstance(value, set | frozenset):
        return str(sorted(_scalar(each) or _OPAQUE for each in value))
    if hasattr(value, "__array__") and not isinstance(value, type):
        array = np.asarray(value)
        digest = hashlib.sha256(array.tobytes()).hexdigest()[:12]
        return f"an array of {list(array.shape)} ({digest})"
    return None


class _Reader:
    """It turns any value in a config into texts that are the same in every process."""

    def __init__(self, definitions: Definitions) -> None:
        self._definitions = definitions

    def _used_by(self, function: Callable[..., object], holder: object) -> dict[str, object]:
        """Returns what the function uses of its holder.

        Of an experiment, only the members that the function names count.
        """
        if not isinstance(holder, base_experiment.BaseExperiment):
            return {"self": holder}
        members = {name: getattr(type(holder), name, None) for name in _names_in(function.__code__)}
        return {
            name: getattr(holder, name)
            for name, member in members.items()
            if (name.isupper() and hasattr(holder, name))
            or (self._definitions.is_own(member) and name != function.__name__)
        }

    def _captured(self, function: types.FunctionType) -> dict[str, object]:
        found: dict[str, object] = {}
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with contextlib.suppress(ValueError):  # it was never filled
                held = cell.cell_contents
                if isinstance(held, base_experiment.BaseExperiment):
                    found |= self._used_by(function, held)
                elif held is not function and not _is_experiment(held) and name != "__class__":
                    found[name] = held
        return found

    def _opened(self, value: Any) -> tuple[str | None, Mapping[Any, object]]:
        """Returns a text that says what the value is, and the values that it holds."""
        name_of, is_own = self._definitions.name_of, self._definitions.is_own
        if isinstance(value, Mapping):
            return None, value
        if isinstance(value, list | tuple):
            texts = [*map(_scalar, value)]
            return (None, dict(enumerate(value))) if None in texts else (str(texts), {})
        if isinstance(value, functools.partial):
            return None, {"function": value.func, **dict(enumerate(value.args)), **value.keywords}
        if inspect.ismethod(value) and is_own(value.__func__):
            return name_of(value.__func__), self._used_by(value.__func__, value.__self__)
        if isinstance(value, types.FunctionType) and is_own(value):
            return name_of(value), self._captured(value)
        if isinstance(value, type) or (callable(value) and hasattr(value, "__name__")):
            return _OPAQUE if getattr(value, "__closure__", None) else name_of(value), {}
        if dataclasses.is_dataclass(value):
            names = (field.name for field in dataclasses.fields(value) if field.init)
            return name_of(type(value)), {name: getattr(value, name, None) for name in names}
        return f"{_OPAQUE}, of {name_of(type(value))}", {}

    def leaves(self, value: object, path: str = "", above: tuple[int, ...] = ()) -> Iterator[_Leaf]:
        if (text := _scalar(value)) is not None:
            yield _Leaf(path, text)
            return
        if id(value) in above or len(above) > _DEEPEST:
            return
        explicit: Mapping[str, object] | None = None
        if isinstance(value, fdl.Buildable):
            explicit = fdl.ordered_arguments(value)
            parts = fdl.ordered_arguments(value, include_defaults=True)
            text, parts = None, {"cls": fdl.get_callable(value), **parts}
        else:
            text, parts = self._opened(value)
        if text:
            yield _Leaf(path, text)
        for name, part in parts.items():
            inner = f"{path}.{_scalar(name) or type(name).__name__}".lstrip(".")
            is_default = explicit is not None and name != "cls" and name not in explicit
            for leaf in self.leaves(part, inner, (*above, id(value))):
                yield dataclasses.replace(leaf, is_default=True) if is_default else leaf


def _is_ours(cls: type) -> bool:
    return source.is_library(cls.__module__) and "_derived_from" not in vars(cls)


def _without_own_code(experiment: Experiment, spec: Spec) -> Experiment:
    """Makes an experiment with the same attributes on the same recipes, without the user's code."""
    ours = [cls for cls in type(experiment).__mro__ if _is_ours(cls)]
    bases = (cls for cls in ours if not any(cls in other.__mro__[1:] for other in ours))
    values = {
        name: getattr(type(experiment) if setting.origin == CODE else experiment, name)
        for name, setting in spec.settings.items()
        if setting.declared
    }
    values["_overrides"] = getattr(experiment, "_overrides", ())
    twin = types.new_class("Twin", tuple(bases))()
    state = {name: value for name, value in vars(experiment).items() if name.startswith("_")}
    vars(twin).update(state | values)
    return twin


def _own_methods(
    experiment: Experiment, name: str, definitions: Definitions
) -> list[types.MethodType]:
    found = (vars(cls)[name] for cls in type(experiment).__mro__ if name in vars(cls))
    return [types.MethodType(each, experiment) for each in found if definitions.is_own(each)]


def of(experiment: Experiment, spec: Spec, *, only_task: bool = False) -> dict[str, dict[str, str]]:
    """Returns the `code` of a makeup.

    `only_task` leaves out the input, which may differ between machines.
    """
    if not spec.has_own_code:
        return makeup.without_own_code()
    modules = [cls.__module__ for cls in type(experiment).__mro__]
    modules += itertools.chain(*spec.own_classes.values())
    packages = {name.partition(".")[0] for name in modules if not source.is_library(name)}
    reader = _Reader(definitions := Definitions(packages, _is_experiment))

    def texts(value: object, path: str) -> dict[str, str]:
        return {leaf.path: leaf.text for leaf in reader.leaves(value, path)}

    def beyond_recipes(
        method: str,
        build: Callable[[Experiment], pax_fiddle.Config],
        path: str,
        counts: Callable[[str], object],
    ) -> dict[str, str]:
        usual: dict[str, str] = {}
        with contextlib.suppress(Exception):  # no recipe of ours builds it
            usual = texts(build(_without_own_code(experiment, spec)), path)
        found = {
            leaf.path: leaf.text
            for leaf in reader.leaves(build(experiment), path)
            if counts(leaf.path) and not _FREE.search(leaf.path)
            if leaf.text != usual.get(leaf.path, leaf.text if leaf.is_default else None)
        }
        if any(text.startswith(_OPAQUE) for text in found.values()):
            found |= texts(_own_methods(experiment, method, definitions), f"{method}()")
        return found

    code = {makeup.TASK: beyond_recipes("task", lambda e: e.task(), "", _DECIDING.match)}
    for name in spec.own_classes:
        code[makeup.TASK] |= texts(getattr(experiment, name), f"model's {name}")
    programs = _own_methods(experiment, "train_programs", definitions)
    code[makeup.PROGRAMS] = texts(programs, "train_programs()") if programs else {}
    if not only_task:
        code[makeup.INPUT] = {}
        is_own = spec.has(Trait.OWN_INPUT)
        if is_own or not spec.has(Trait.UPSTREAM):  # whose input we replace, so it always differs
            counts: Callable[[str], object] = bool if is_own else _NO_PATH.match
            own = beyond_recipes("datasets", lambda e: e.train_datasets()[0], "input", counts)
            code[makeup.INPUT] = own
    return {part: secrecy.withheld(fields) for part, fields in code.items()}
