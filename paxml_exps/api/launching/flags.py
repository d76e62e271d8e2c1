"""A launcher's fields as flags, for its command and for the words that a sweep's `launch` takes."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import TypedDict

import click

from paxml_exps.api.launching.gke import Gke
from paxml_exps.api.launching.launcher import BOUNDS, Launcher
from paxml_exps.api.launching.local import Local
from paxml_exps.api.launching.slurm import Slurm
from paxml_exps.api.launching.tpu import Tpu
from paxml_exps.errors import InputError

LAUNCHERS: dict[str, type[Launcher]] = {"tpu": Tpu, "gke": Gke, "slurm": Slurm, "local": Local}
IAP_FLAGS = ("--tunnel-through-iap", "--iap")


class OptionSettings(TypedDict, total=False):
    type: click.ParamType
    default: object
    required: bool
    is_flag: bool
    multiple: bool


def settings_for(field: "dataclasses.Field[object]") -> OptionSettings:
    """Returns what click needs to know of the field's flag."""
    if field.default is False:
        return {"is_flag": True}
    if field.default == ():
        return {"multiple": True}
    settings = OptionSettings()
    if field.default is dataclasses.MISSING:
        settings["required"] = field.default_factory is dataclasses.MISSING
    elif field.default is not None:
        settings["default"] = field.default
    if BOUNDS in field.metadata:
        least, most = field.metadata[BOUNDS]
        kind = click.IntRange if isinstance(least, int) else click.FloatRange
        settings["type"] = kind(least, None if most == math.inf else most)
    return settings


def _option(field: "dataclasses.Field[object]") -> click.Option:
    flags = IAP_FLAGS if field.name == "iap" else [f"--{field.name.replace('_', '-')}"]
    return click.Option([*flags, field.name], **settings_for(field))


def launcher_from(words: Sequence[str]) -> Launcher:
    """Reads a launcher's name and its own flags."""
    if not words or words[0] not in LAUNCHERS:
        raise InputError("--launch takes a launcher and its flags, as in 'slurm --time 1:00'.")
    kind = LAUNCHERS[words[0]]
    options: list[click.Parameter] = [_option(field) for field in dataclasses.fields(kind)]
    parser = click.Command(words[0], params=options, add_help_option=False)
    try:
        given = parser.make_context(words[0], list(words[1:])).params
    except click.UsageError as problem:
        raise InputError(f"--launch {words[0]}: {problem.format_message()}") from None
    make: Callable[..., Launcher] = kind
    return make(**{name: value for name, value in given.items() if value is not None})
