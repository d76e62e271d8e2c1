"""`--set KEY=VALUE`: typed, and never evaluated as code."""

import ast
import os
import shlex
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from paxml_exps.catalog.attributes import ATTRIBUTES
from paxml_exps.catalog.attributes.budget import BATCH_TOKENS, BUDGETS, TRAIN_TOKENS, tokens_in
from paxml_exps.catalog.describe import plain
from paxml_exps.catalog.names import did_you_mean
from paxml_exps.catalog.schedule import UNSET_POINTS
from paxml_exps.catalog.spec import ACCEPT, STEPS, Spec, Trait
from paxml_exps.catalog.terms.value_types import BOOL, NUMBER, TEXT, Type
from paxml_exps.errors import InputError

Path = str | os.PathLike[str]
Data = Path | Sequence[Path] | Mapping[str, Path]  # one corpus, or those of a mixture
Tokens = float | str  # such as 160e9, "160B" or "4Mi"

_WORDS = {"true": True, "false": False, "none": None, "null": None}
# How Python code spells the objects that go by a bare word here.
_PREFIXES = ("jnp.", "jax.numpy.", "praxis.", "layers.", "activations.", "AutodiffCheckpointType.")


def _literal(text: str) -> object:
    """A Python literal, or else the text itself."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        return plain(ast.literal_eval(text))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return text


def _type_like(value: object) -> Type:
    """The type of a user's own attribute, judged by its present value."""
    if isinstance(value, bool):
        return BOOL
    if isinstance(value, int | float):
        return NUMBER.or_none()
    if isinstance(value, str):
        return TEXT.or_none()
    if isinstance(value, list):
        return Type("a list", lambda new: isinstance(new, list)).or_none()
    return Type("a Python literal", lambda _: True)


def _convert(text: str, type_: Type) -> object:
    value = _literal(text)
    if isinstance(value, float) and value.is_integer() and not type_.accepts(0.5):
        return int(value)  # 1e4 steps
    if isinstance(value, str) and type_.choices:
        word = value
        for prefix in _PREFIXES:
            word = word.removeprefix(prefix)
        return next((choice for choice in type_.choices if choice.lower() == word.lower()), value)
    if type_.is_text and not type_.accepts(value) and not isinstance(value, str):
        return text  # a folder named 2024
    return bool(value) if type_ is BOOL and type_.accepts(value) else value


def _settable_without_a_default(spec: Spec) -> tuple[str, ...]:
    is_ours = spec.traits & {Trait.MLP, Trait.TRANSFORMER} and not spec.has(Trait.UPSTREAM)
    return (STEPS, *UNSET_POINTS) if is_ours and not spec.has(Trait.CHOSEN_SCHEDULE) else (STEPS,)


def parse(assignments: Iterable[str], spec: Spec) -> dict[str, Any]:
    """Plain values by attribute name. The last assignment to a name wins."""
    overrides = {}
    for assignment in assignments:
        name, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise InputError(f"--set takes KEY=VALUE, such as NUM_LAYERS=4, not {assignment!r}.")
        if name not in spec.settings and name not in _settable_without_a_default(spec):
            hint = did_you_mean(name, spec.settings) or " `paxml-exps show` lists those it has."
            raise InputError(f"{spec.name} has no attribute {name}.{hint}")
        known = ATTRIBUTES.get(name)
        type_ = known.type if known else _type_like(spec.settings[name].value)
        value = _convert(text, type_)
        if name in BUDGETS:
            value = tokens_in(text) or tokens_in(value) or value
        if refusal := type_.refusal(name, value, text or "empty"):
            raise InputError(refusal)
        overrides[name] = value
    return overrides


def left_behind(
    spec: Spec, overrides: Mapping[str, object], following: Container[str] = ()
) -> list[str]:
    """A note for each attribute that was computed from a value which is now overridden.

    The attributes in `following` are chosen anew, and so get none.
    """
    changed = spec.overridden(overrides)
    before, now = spec.attributes, changed.attributes
    return [
        f"{name} stays {setting.value}: {setting.origin} computed it from {used}, which is now "
        f"{now[used]}. To change it too, add --set {name}=..."
        for name, setting in spec.settings.items()
        if name not in following and name not in changed.derivation.values
        for used in setting.computed_from
        if name not in overrides and used in overrides and overrides[used] != before.get(used)
    ]


def as_sets(values: Mapping[str, object]) -> list[str]:
    """Python values as `--set` takes them."""
    return [f"{name}={plain(value)!r}" for name, value in values.items()]


def as_accepted(accept_changes: bool) -> list[str]:
    """What --accept-changes stands for."""
    return as_sets({ACCEPT: True} if accept_changes else {})


def as_budget(tokens: Tokens | None, batch_tokens: Tokens | None) -> list[str]:
    """What --tokens and --batch-tokens stand for."""
    given = {TRAIN_TOKENS: tokens, BATCH_TOKENS: batch_tokens}
    return [f"{name}={value}" for name, value in given.items() if value is not None]


def _written(value: object) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_written, value))}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{key!r}:{_written(item)}' for key, item in value.items())}}}"
    return repr(value)


def as_flags(values: Mapping[str, object]) -> str:
    """The `--set` flags that a shell and `parse` read back as these values."""
    texts = []
    for name, value in plain(values).items():
        is_word = isinstance(value, str) and value and _literal(value.strip()) == value
        texts.append(f"{name}={value if is_word else _written(value)}")
    return " ".join(f"--set {shlex.quote(text)}" for text in texts)


def assignments(
    spec: Spec,
    sets: Sequence[str],
    data: Data | None = None,
    tokenizer: Path | None = None,
    steps: int | None = None,
) -> list[str]:
    """The `--set` values, followed by those that the other flags stand for."""
    if (data, tokenizer) != (None, None) and not spec.has(Trait.C4):
        raise InputError(
            f"{spec.name} brings its own input, so --data and --tokenizer would do nothing. "
            "Leave them out, or use a C4 experiment such as C4SpmdGpt3Tiny."
        )
    flags = {"DATA": data, "TOKENIZER": tokenizer, STEPS: steps}
    return [*sets, *as_sets({name: value for name, value in flags.items() if value is not None})]
