"""A model on its way between Pax and transformers: a recipe and its flat attributes."""

import dataclasses
import functools
import itertools
import types
from collections.abc import Mapping
from typing import cast

from paxml_exps.catalog import index
from paxml_exps.catalog.attributes import ATTRIBUTES, Attributes, is_left_alone, lenient
from paxml_exps.catalog.layers.kinds.experts import Experts
from paxml_exps.catalog.layers.kinds.grouped_attention import GroupedAttention
from paxml_exps.catalog.shape import Shape
from paxml_exps.catalog.spec import Trait

_EXPERIMENTS = {Trait.GPT3: "C4SpmdGpt3Tiny", Trait.LLAMA: "SmolTiny"}
_POSITIONS = {Trait.GPT3: "TRAINABLE_PE_MAX_SEQ_LEN", Trait.LLAMA: "MAX_SEQ_LEN"}
_SHARED = (
    "NUM_LAYERS MODEL_DIMS HIDDEN_DIMS NUM_HEADS DIMS_PER_HEAD VOCAB_SIZE LAYERNORM_EPSILON "
    "ACTIVATION_CLS SEPARATE_EMBEDDING USE_BIAS"
)
# Every model states these, since a built-in experiment that lends its recipe may have set them.
# It states any other optional attribute only away from its default, so a new one needs no entry.
STATED = {
    Trait.GPT3: f"{_SHARED} TRAINABLE_PE_MAX_SEQ_LEN KEEP_PRECISION".split(),
    Trait.LLAMA: (
        f"{_SHARED} NUM_KV_HEADS ROPE_THETA SCALE_EMBEDDING ATTEN_LOGIT_CAP SOFTMAX_CAP_LOGITS "
        "QK_NORM NORM_POLICY ROPE_SCALING SLIDING_WINDOW WINDOW_PATTERN LOCAL_ROPE_THETA "
        "QUERY_SCALE_WIDTH NUM_EXPERTS EXPERTS_PER_TOKEN NORMALIZE_ROUTING BALANCE_LOSS"
    ).split(),
}
_UNLESS_GIVEN = {
    "USE_BIAS": False,
    "SCALE_EMBEDDING": False,
    "NORM_POLICY": "pre",
    "KEEP_PRECISION": True,
}


class _Values(Attributes, GroupedAttention, Experts):
    """The attributes that many families read. `SomeKind(decoder.values)` reads another kind's."""


def shortest_pattern(letters: str) -> str:
    """Returns the pattern whose repeats, cut off at the last layer, give these letters."""
    return next(letters[:n] for n in itertools.count(1) if letters.startswith(letters[n:]))


def _is_idle(name: str, attributes: Mapping[str, object]) -> bool:
    """Whether it is optional, and everything that it needs is optional and off."""
    row = ATTRIBUTES[name]
    if not (row.is_optional and row.needs):
        return False
    needs = {each: ATTRIBUTES[each] for each in row.needs}
    return all(r.is_optional and not attributes.get(n, r.default) for n, r in needs.items())


@dataclasses.dataclass(frozen=True)
class Decoder:
    """`of` gives each model one spelling, so that equal models have equal attributes.

    Attributes:
        recipe: Either Trait.GPT3 or Trait.LLAMA.
        attributes: They give this model on any built-in experiment of that recipe.
        positions: The longest sequence that the model is meant for.
    """

    recipe: Trait
    attributes: Mapping[str, object]
    positions: int

    @classmethod
    def of(cls, recipe: Trait, given: Mapping[str, object]) -> "Decoder":
        """`given` also has the positions, as MAX_SEQ_LEN or as the rows of a learned table."""
        positions, stated = given[_POSITIONS[recipe]], STATED[recipe]
        assert isinstance(positions, int)
        found = {n: _UNLESS_GIVEN.get(n, ATTRIBUTES[n].default) for n in stated} | dict(given)
        found |= cls(recipe, found, positions)._respelled()
        found |= {name: ATTRIBUTES[name].default for name in found if _is_idle(name, found)}
        attributes = {
            name: value
            for name, value in found.items()
            if name in stated or (ATTRIBUTES[name].is_optional and not is_left_alone(name, value))
        }
        return cls(recipe, attributes, positions)

    def _respelled(self) -> dict[str, object]:
        a, head_width = self.values, self.head_width
        has_one_base = a.LOCAL_ROPE_THETA == a.ROPE_THETA and not a.ROPE_SCALING
        is_implied = {
            "DIMS_PER_HEAD": self.heads * head_width == a.MODEL_DIMS,
            "QUERY_SCALE_WIDTH": head_width == a.QUERY_SCALE_WIDTH,
            "LOCAL_ROPE_THETA": has_one_base,
            "SLIDING_WINDOW": not any(self.windows),
        }
        return {
            **{name: None for name, holds in is_implied.items() if holds},
            "NUM_HEADS": self.heads,
            "NUM_KV_HEADS": a.NUM_KV_HEADS or self.heads,
            "ATTEN_LOGIT_CAP": max(a.ATTEN_LOGIT_CAP or 0, 0) or 0.0,
            "SOFTMAX_CAP_LOGITS": abs(a.SOFTMAX_CAP_LOGITS or 0) or None,
            "WINDOW_PATTERN": shortest_pattern("".join("L" if w else "G" for w in self.windows)),
        }

    @functools.cached_property
    def values(self) -> _Values:
        """The attributes with their types. One that is not stated has its row's default."""
        given = {**self.attributes, "MAX_SEQ_LEN": self.positions}
        return cast(_Values, lenient(types.SimpleNamespace(**given)))

    @property
    def is_llama(self) -> bool:
        return self.recipe is Trait.LLAMA

    @property
    def heads(self) -> int:
        return self.values.NUM_HEADS or self.values.MODEL_DIMS // (self.values.DIMS_PER_HEAD or 1)

    @property
    def head_width(self) -> int:
        return self.values.DIMS_PER_HEAD or self.values.MODEL_DIMS // self.heads

    @property
    def windows(self) -> tuple[int | None, ...]:
        """The window of each layer, or None for a layer that sees all earlier tokens."""
        a = self.values
        letters = itertools.islice(itertools.cycle(a.WINDOW_PATTERN), a.NUM_LAYERS)
        return tuple(a.SLIDING_WINDOW if letter == "L" else None for letter in letters)

    def changed(self, changes: Mapping[str, object]) -> "Decoder":
        given = {**self.attributes, "MAX_SEQ_LEN": self.positions, **changes}
        return Decoder.of(self.recipe, given)

    @functools.cached_property
    def weights(self) -> dict[tuple[int | None, str], tuple[int, ...]]:
        """The sizes of each weight, by its layer (None outside the layers) and its name."""
        base = next(spec for spec in index.built_in() if spec.name == _EXPERIMENTS[self.recipe])
        values = types.SimpleNamespace(**{**base.attributes, **self.attributes})
        return {
            (layer, weight.name): weight.sizes
            for weight in Shape.of(values, base.traits).weights
            for layer in list[int | None](weight.layers) or [None]
        }
