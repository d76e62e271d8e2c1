"""Between a Decoder and transformers' config.json."""

import math
import re
from collections.abc import Iterator
from typing import Any

from paxml_exps.catalog.terms import rope
from paxml_exps.catalog.terms.value_types import (
    BOOL,
    COUNT,
    DEPTH,
    NON_NEGATIVE,
    POSITIVE,
    TEXT,
    Type,
)
from paxml_exps.errors import InputError
from paxml_exps.exchange.hf.decoder import ACTIVATIONS, Decoder
from paxml_exps.exchange.hf.families import FAMILIES, GEMMA3, GPT2, text_kind

CONFIG = "config.json"
RESETS = "reset_at_documents"  # a key of ours, with the RESET_AT_DOCUMENTS of an exported run
_LOCAL, _GLOBAL = "sliding_attention", "full_attention"
_LOCAL_THETA, _BALANCE = "rope_local_base_freq", "router_aux_loss_coef"
# A Decoder's field, its type, and the keys that hold it, of which a family reads one at most.
_FIELDS: dict[str, tuple[Type, str]] = {
    "vocabulary": (COUNT, "vocab_size"),
    "layers": (DEPTH, "num_hidden_layers n_layer"),
    "width": (COUNT, "hidden_size n_embd"),
    "hidden": (COUNT, "intermediate_size moe_intermediate_size n_inner"),
    "heads": (COUNT, "num_attention_heads n_head"),
    "kv_heads": (COUNT.or_none(), "num_key_value_heads"),
    "stated_head_width": (COUNT.or_none(), "head_dim"),
    "positions": (COUNT, "max_position_embeddings n_positions"),
    "epsilon": (NON_NEGATIVE, "rms_norm_eps layer_norm_epsilon"),
    "activation": (TEXT, "hidden_act hidden_activation activation_function"),
    "is_tied": (BOOL, "tie_word_embeddings"),
    "attention_bias": (BOOL, "attention_bias"),
    "rope_theta": (POSITIVE, "rope_theta"),
    "local_rope_theta": (POSITIVE, _LOCAL_THETA),
    "attention_cap": (POSITIVE.or_none(), "attn_logit_softcapping"),
    "logit_cap": (POSITIVE.or_none(), "final_logit_softcapping"),
    "query_scale_width": (POSITIVE, "query_pre_attn_scalar"),
    "window": (COUNT.or_none(), "sliding_window"),
    "experts": (COUNT, "num_local_experts num_experts"),
    "experts_per_token": (COUNT, "num_experts_per_tok"),
    "normalizes_routing": (BOOL, "norm_topk_prob"),
    "balance_loss": (NON_NEGATIVE, _BALANCE),
}
_FLOATS = ("epsilon", "rope_theta", "local_rope_theta", "attention_cap", "logit_cap")
# Keys that change the model in a way that the recipes lack, with the value that does not.
_ONLY = {
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
    "mlp_bias": False,
    "partial_rotary_factor": 1,
    "is_causal": True,
    "use_bidirectional_attention": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "per_layer_config": {},
    "pruned_heads": {},
    "quantization_config": None,
    "auto_map": None,
}
_OBJECT = Type("an object", lambda value: isinstance(value, dict)).or_none()
_OF_PATTERNS = {
    "max_window_layers": Type("a whole number", lambda value: type(value) is int),
    "sliding_window_pattern": COUNT,
}


def _keys(kind: str) -> dict[str, str]:
    """By the field that each holds."""
    reads = FAMILIES[kind].reads
    return {name: key for name, (_, keys) in _FIELDS.items() for key in keys.split() if reads(key)}


class _Config:
    """Reads one. `beyond` then has each key that the recipes cannot express."""

    def __init__(self, values: dict[str, Any], source: str) -> None:
        self._source, self._kind = source, text_kind(values["model_type"])
        self._family, self._values = FAMILIES[self._kind], values
        if values["model_type"] == GEMMA3:  # whose own head ties the weights, and has no cap
            own = {"tie_word_embeddings": values.get("tie_word_embeddings", True)}
            values = values | (self._get("text_config", _OBJECT) or {}) | own
            values["final_logit_softcapping"] = None
        renamed = {key: values[old] for old, key in self._family.aliases.items() if old in values}
        self._values = {**self._family.defaults, **values, **renamed}
        self.beyond = list(self._not_plain(self._values))
        self.decoder = self._decoder()

    def _get(self, key: str, type_: Type) -> Any:
        if not type_.accepts(value := self._values.get(key)) or type_.is_exceeded_by(value):
            limit = f", {type_.bound}" * type_.is_exceeded_by(value)
            raise InputError(
                f"In config.json of {self._source}, {key} must be {type_.description}{limit}, "
                f"not {value!r}. Mend it, or save the model again."
            )
        return bool(value) if type_ is BOOL else value

    @staticmethod
    def _not_plain(values: dict[str, Any]) -> Iterator[str]:
        for key, plain in _ONLY.items():
            if (value := values.get(key)) not in (None, plain):
                yield key if isinstance(value, dict) else f"{key} = {value!r}"

    def _scaling(self, given: dict[str, Any]) -> dict[str, Any] | None:
        """As ROPE_SCALING, with the numbers that transformers would fill in."""
        self.beyond += self._not_plain(given)
        kind, said = given.get("rope_type", given.get("type")), "rope_scaling, or rope_parameters,"
        if any(isinstance(value, dict) for value in given.values()):
            self.beyond.append(f"{said} for each type of layer")
        if kind is None and "factor" in given:
            self.beyond.append(f"{said} with a factor but no rope_type")
        if kind in (None, "default"):
            return None
        if str(kind) not in rope.KEYS:
            self.beyond.append(f"{said} of the type {kind!r}")
            return None
        positions = self._get("max_position_embeddings", COUNT)
        given = {rope.ORIGINAL: positions, **{k: v for k, v in given.items() if v is not None}}
        if not self._family.reads(_LOCAL_THETA):
            given[rope.ORIGINAL] = self._values.get(rope.ORIGINAL, given[rope.ORIGINAL])
        elif given.get("truncate") is False:  # transformers 4 and 5 disagree on it there
            self.beyond.append(f"{said} with truncate = False")
        if kind == "yarn" and POSITIVE.accepts(given[rope.ORIGINAL]):
            factor = given.setdefault("factor", positions / given[rope.ORIGINAL])
            gains = given.get("mscale", 0), given.get("mscale_all_dim", 0)
            if all(map(POSITIVE.accepts, (factor, *gains))):
                above, below = (1 + 0.1 * gain * math.log(max(factor, 1)) for gain in gains)
                given.setdefault("attention_factor", above / below)
        known = sorted(set.union(*rope.KEYS[kind]) & given.keys())
        scaling = {"rope_type": kind, **{key: given[key] for key in known}}
        if not rope.is_scaling(scaling):
            raise InputError(
                f"In config.json of {self._source}, {said} must be {rope.DESCRIPTION}. It has "
                f"{scaling}. Mend it, or save the model again."
            )
        return scaling

    def _rope_scaling(self) -> dict[str, Any] | None:
        """Transformers 4 has rope_scaling beside rope_theta, and 5 has both in rope_parameters."""
        values = self._values
        older, newer = (self._get(k, _OBJECT) or {} for k in ("rope_scaling", "rope_parameters"))
        given, local = older or newer, None
        if self._family.reads(_LOCAL_THETA):
            values |= {kind: newer.get(kind) for kind in (_GLOBAL, _LOCAL)}
            given, local = (self._get(kind, _OBJECT) or {} for kind in (_GLOBAL, _LOCAL))
            given = given | older
            values[_LOCAL_THETA] = local.get("rope_theta", values[_LOCAL_THETA])
            if newer.keys() - {_GLOBAL, _LOCAL}:
                self.beyond.append("rope_parameters that are not by the type of layer")
        values["rope_theta"] = given.get("rope_theta", values["rope_theta"])
        if local and self._scaling(local):
            self.beyond.append(f"rope_parameters that scale {_LOCAL}")
        return self._scaling(given)

    def _pattern(self, layers: int, has_window: bool) -> str:
        family, stated = self._family, self._values.get("layer_types")
        own = {key: self._get(key, t) for key, t in _OF_PATTERNS.items() if family.reads(key)}
        kinds = [
            _LOCAL if has_window and family.is_local(own, i) else _GLOBAL for i in range(layers)
        ]
        if stated is not None and stated != kinds:
            known = (_LOCAL, _GLOBAL) if has_window else (_GLOBAL,)
            fits = isinstance(stated, list) and len(stated) == layers
            if fits and family.reads("layer_types") and all(kind in known for kind in stated):
                kinds = stated
            else:
                self.beyond.append("layer_types, which do not agree with its layers and its window")
        return "".join("L" if kind == _LOCAL else "G" for kind in kinds)

    def _decoder(self) -> Decoder:
        family, values, keys = self._family, self._values, _keys(self._kind)
        fields: dict[str, Any] = {"attention_bias": False, **family.fixed}
        if family.reads("rope_theta"):
            fields["rope_scaling"] = self._rope_scaling()
        elif values["n_inner"] is None:
            values["n_inner"] = 4 * self._get("n_embd", COUNT)
        if family.reads("use_sliding_window") and not values["use_sliding_window"]:
            values["sliding_window"] = None
        fields |= {name: self._get(key, _FIELDS[name][0]) for name, key in keys.items()}
        fields["kv_heads"] = fields.get("kv_heads") or fields["heads"]
        if "window" in fields:
            fields["window_pattern"] = self._pattern(fields["layers"], bool(fields["window"]))
        if "balance_loss" in fields:  # theirs is k at equal loads, and ours is 1
            fields["balance_loss"] *= fields["experts_per_token"]
        if fields["activation"] not in ACTIVATIONS:
            self.beyond.append(f"{keys['activation']} = {fields['activation']!r}")
        fields["activation"] = ACTIVATIONS.get(fields["activation"], "")
        return Decoder(**fields)


def read(values: Any, source: str) -> Decoder:
    """Raises InputError with each key that the recipes cannot express."""
    kind = values.get("model_type") if isinstance(values, dict) else None
    if not isinstance(kind, str) or text_kind(kind) not in FAMILIES:
        known = ", ".join(sorted([*FAMILIES, GEMMA3]))
        raise InputError(f"{source} has the model_type {kind!r}. Use a model of one of {known}.")
    config = _Config(values, source)
    if lines := [f"  {line}" for line in config.beyond]:
        head = f"{source} cannot be imported. The recipes cannot express this of its config.json:"
        raise InputError("\n".join([head, *lines, "Without it, the model would be another one."]))
    return config.decoder


def _window_keys(decoder: Decoder, kind: str) -> dict[str, Any]:
    pattern, reads = decoder.window_pattern, FAMILIES[kind].reads
    keys: dict[str, Any] = {
        "use_sliding_window": bool(decoder.window),
        "layer_types": [_LOCAL if window else _GLOBAL for window in decoder.windows],
    }
    if reads("layer_types") and not reads("use_sliding_window"):
        # A Gemma makes a mask for the window even if no layer has it.
        keys["sliding_window"] = decoder.window or decoder.positions
    # For the releases of transformers before layer_types.
    if re.fullmatch("L*G", pattern) or not decoder.window:
        keys["sliding_window_pattern"] = len(pattern) if decoder.window else 1
    elif pattern == "L":
        keys["sliding_window_pattern"] = decoder.layers + 1
    keys = {key: value for key, value in keys.items() if reads(key)}
    if decoder.window and reads("use_sliding_window"):
        keys["max_window_layers"] = pattern.index("L")
    return keys


def write(decoder: Decoder, kind: str | None = None) -> dict[str, Any]:
    """With the keys of transformers 4, which 5 reads too. `readers.py` adds to them."""
    kind = kind or kind_for(decoder)
    family = FAMILIES[kind]
    names = (*family.defaults.values(), *ACTIVATIONS)
    fields: dict[str, Any] = {name: getattr(decoder, name) for name in _FIELDS}
    fields |= {
        "activation": next(n for n in names if ACTIVATIONS.get(n) == decoder.activation),
        "stated_head_width": decoder.head_width,
        "query_scale_width": decoder.query_scale_width or decoder.head_width,
        "local_rope_theta": decoder.local_rope_theta or decoder.rope_theta,
        "experts": decoder.experts or 1,
        "balance_loss": decoder.balance_loss / decoder.experts_per_token,
    }
    fields |= {name: float(fields[name]) for name in _FLOATS if fields[name] is not None}
    if fields["query_scale_width"] % 1 == 0:
        fields["query_scale_width"] = int(fields["query_scale_width"])
    config: dict[str, Any] = {"model_type": kind, "architectures": [family.architecture]}
    config |= {key: fields[name] for name, key in _keys(kind).items()} | _window_keys(decoder, kind)
    if decoder.rope_scaling:
        config["rope_scaling"] = {
            key: value if key in ("rope_type", "truncate", rope.ORIGINAL) else float(value)
            for key, value in decoder.rope_scaling.items()
        }
    if kind == GPT2:
        config |= dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    return config


def obstacles(decoder: Decoder, kind: str) -> list[str]:
    """A line for each attribute that would come back changed from a config of this family."""
    family, config = FAMILIES[kind], _Config(write(decoder, kind), kind)
    ours, theirs = decoder.attributes(), config.decoder.attributes()
    # The weights take in a scale on the embedding, and zeros stand for biases.
    free = {"BALANCE_LOSS", "SCALE_EMBEDDING", *["USE_BIAS"] * (kind == GPT2)}
    if not (decoder.window and config.decoder.window):
        free.add("WINDOW_PATTERN")
    lines = [
        f"{name}: it is {value}, and would have to be {theirs[name]}"
        for name, value in ours.items()
        if name not in free and value != theirs[name]
    ]
    if family.heads_divide_width and decoder.width % decoder.heads:
        lines.append(f"NUM_HEADS: it is {decoder.heads}, and would have to divide MODEL_DIMS")
    if family.reads("query_pre_attn_scalar") and (decoder.query_scale_width or 0) % 1:
        lines.append(f"QUERY_SCALE_WIDTH: it is {decoder.query_scale_width}, and no whole number")
    return [*lines, *config.beyond]


def kind_for(decoder: Decoder, preferred: str | None = None) -> str:
    """The first family that expresses it, or else the nearest one.

    One that lacks a bias of the Decoder's is taken only if it is preferred.
    """
    if not decoder.is_llama:
        return GPT2
    kinds = [kind for kind, family in FAMILIES.items() if kind != GPT2 and family.has_output_bias]
    if preferred in FAMILIES and preferred != GPT2:
        kinds.insert(0, preferred)
    kinds = [kind for kind in kinds if ("experts" in _keys(kind)) == bool(decoder.experts)]
    return min(kinds, key=lambda kind: len(obstacles(decoder, kind)))
