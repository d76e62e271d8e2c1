"""PEFT's adapter_config.json: which modules have adapters, and at which rank and scale."""

import dataclasses
import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Literal

import msgspec

from paxml_exps.catalog.layers.kinds.lora import scale_of
from paxml_exps.errors import InputError

_log = logging.getLogger(__name__)

CONFIG, TENSORS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."  # of every tensor's name

_Rank = Annotated[int, msgspec.Meta(gt=0)]
_Alpha = Annotated[float, msgspec.Meta(gt=0, lt=1e38)]
_ALL_LINEAR = "all-linear"
# These describe the adapter or how it was trained, or count only beside an option that is refused.
_NO_MATTER = {
    *("auto_mapping", "peft_version", "inference_mode", "runtime_config", "revision"),
    *("megatron_core", "qalora_group_size", "velora_config"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
    "fan_in_fan_out",  # PEFT sets it by the class of each module, whatever the file says
}
# PEFT's other initialisations change the base's weights too, and do so again at every load.
_LEAVE_THE_BASE = ("gaussian", "eva", "orthogonal", "mica", "nora")


def is_among(name: str, endings: Iterable[str] | None) -> bool:
    """Whether one of the endings is the name itself, or its last dotted parts."""
    return any(f".{name}".endswith(f".{ending}") for ending in endings or ())


def _matches(name: str, given: str | list[str] | None) -> bool:
    return bool(re.fullmatch(given, name)) if isinstance(given, str) else is_among(name, given)


def _first_key(patterns: Iterable[str] | None, name: str) -> str | None:
    return next((key for key in patterns or () if re.match(rf"(.*\.)?({key})$", name)), None)


@dataclasses.dataclass(frozen=True)
class Options:
    """The options that are implemented, with PEFT's names and defaults."""

    peft_type: str = "LORA"
    task_type: str | None = None
    base_model_name_or_path: str | None = None
    r: _Rank = 8
    lora_alpha: _Alpha = 8
    use_rslora: bool = False
    rank_pattern: dict[str, _Rank] | None = None
    alpha_pattern: dict[str, _Alpha] | None = None
    target_modules: str | list[str] | None = None
    exclude_modules: str | list[str] | None = None
    target_parameters: list[str] | None = None
    layers_to_transform: int | list[int] | None = None
    layers_pattern: str | list[str] | None = None
    modules_to_save: list[str] | None = None
    ensure_weight_tying: bool = False
    bias: Literal["none", "all", "lora_only"] = "none"
    init_lora_weights: bool | str = True
    lora_dropout: float = 0.0

    def rank_of(self, name: str) -> int:
        key = _first_key(self.rank_pattern, name)
        return self.r if key is None else (self.rank_pattern or {})[key]

    def scale_of(self, name: str) -> float:
        key = _first_key(self.alpha_pattern, name)
        alpha = self.lora_alpha if key is None else (self.alpha_pattern or {})[key]
        return scale_of(self.rank_of(name), alpha, self.use_rslora)

    def saves(self, name: str) -> bool:
        """Whether modules_to_save has this module or tensor, or a module that it lies in."""
        return any(f".{each}." in f".{name}." for each in self.modules_to_save or ())

    def adapts(self, module: str, layer: int | None) -> bool:
        """Whether target_modules and the options that narrow it choose this linear module."""
        targets, layers = self.target_modules, self.layers_to_transform
        if (self.exclude_modules and _matches(module, self.exclude_modules)) or self.saves(module):
            return False
        if isinstance(targets, str):
            return (
                layer is not None if targets.lower() == _ALL_LINEAR else _matches(module, targets)
            )
        if layers in (None, []) or module in (targets or ()):
            return is_among(module, targets)
        return is_among(module, targets) and layer in (
            layers if isinstance(layers, list) else [layers]
        )


def _beyond(options: Options, values: Mapping[str, object]) -> Iterator[str]:
    if options.task_type not in (None, "CAUSAL_LM"):
        yield f"task_type = {options.task_type!r}"
    start = options.init_lora_weights
    if isinstance(start, str) and start.lower() not in _LEAVE_THE_BASE:
        yield f"init_lora_weights = {start!r}, which changes the base's weights too"
    known = _NO_MATTER | {field.name for field in dataclasses.fields(Options)}
    for key, value in values.items():
        if key not in known and value not in (None, False, [], {}):
            yield key if isinstance(value, dict | list) else f"{key} = {value!r}"


def _require_expressions(options: Options, source: str) -> None:
    for key in ("target_modules", "exclude_modules", "rank_pattern", "alpha_pattern"):
        value = getattr(options, key)
        for text in [value] if isinstance(value, str) else value if isinstance(value, dict) else ():
            try:
                re.compile(f"({text})" if isinstance(value, dict) else text)
            except re.error as problem:
                raise InputError(
                    f"In {CONFIG} of {source}, {key} has {text!r}, which is no regular expression "
                    f"({problem}). Mend it."
                ) from None


def read(values: Mapping[str, object], source: str) -> Options:
    """Raises InputError with each option that is set and is not implemented, known or not."""
    if (kind := values.get("peft_type")) != "LORA":
        raise InputError(f"{source} has the peft_type {kind!r}. Only a LORA can be imported.")
    try:
        options = msgspec.convert(values, Options)
    except msgspec.ValidationError as problem:
        raise InputError(
            f"{CONFIG} of {source} has a wrong value: {problem}. Mend it, or save it again."
        ) from None
    _require_expressions(options, source)
    if lines := [f"  {line}" for line in _beyond(options, values)]:
        head = f"{source} cannot be imported. Our LoRA cannot express this of its {CONFIG}:"
        tail = "Merge it into its model with PEFT's merge_and_unload, and import that model."
        raise InputError("\n".join([head, *lines, tail]))
    if options.lora_dropout:
        _log.warning(
            "The lora_dropout of %s is left out. The logits do not depend on it, and further "
            "training has no dropout.",
            source,
        )
    return options
