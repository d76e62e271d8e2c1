"""From a LoRA run's weights to the config and the tensors that PEFT loads.

Adapters take the names of transformers 5, where a layer's experts are stacked. Other weights that
have trained are saved whole, with any adapter merged into them, since PEFT gives a module only one
or the other.
"""

import dataclasses
import json
import re
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TypeVar

import numpy as np

from paxml_exps.catalog.layers.kinds.lora import COLUMNS, ROWS, Lora, scale_of
from paxml_exps.errors import InputError
from paxml_exps.exchange.hf import tensor_files
from paxml_exps.exchange.hf.adapters.options import CONFIG, PREFIX, TENSORS, Options
from paxml_exps.exchange.hf.adapters.targets import (
    Pair,
    Target,
    module_of,
    targets_among,
    wrappers,
)
from paxml_exps.exchange.hf.hf_weights import FromPax
from paxml_exps.exchange.hf.mapping.family import Family
from paxml_exps.exchange.hf.mapping.places import EMBEDDING, SOFTMAX

_Value = TypeVar("_Value")
_TO_LAYER = re.compile(r"^.*?\.\d+\.")


def _shortened(values: Mapping[str, _Value], every: Collection[str]) -> dict[str, _Value]:
    """A name loses its layer if all layers that have it agree.

    It keeps the block within the layer, or PEFT would take gate_proj to mean the experts too.
    """
    groups: dict[str, list[str]] = {}
    for name in every:
        groups.setdefault(_TO_LAYER.sub("", name), []).append(name)
    found: dict[str, _Value] = {}
    for short, names in groups.items():
        own = {name: values[name] for name in names if name in values}
        agree = len(own) == len(names) and len(set(own.values())) == 1
        found |= {short: own[names[0]]} if agree else own
    return found


def _name_of(target: Target) -> str:
    return target.module if target.is_linear else target.tensor


class Adapter:
    """`model` gives the merged tensors, `factors` has our adapters, and `changed` names weights."""

    def __init__(
        self,
        model: FromPax,
        family: Family,
        factors: Mapping[str, np.ndarray],
        changed: Collection[str],
    ) -> None:
        self._model = model
        self._targets = targets_among(piece for each in model.pieces.values() for piece in each)
        tensors = [t for t, own in model.pieces.items() if any(p.weight in changed for p in own)]
        self._copied = {module_of(tensor) for tensor in tensors if not self._stands_alone(tensor)}
        # The tensor of the model behind each one that is saved whole.
        self._whole = {t: t for t in model.shapes if module_of(t) in self._copied}
        table, head = (family.places[weight].tensor for weight in (EMBEDDING, SOFTMAX))
        self._ties = table in self._whole and head not in model.shapes
        if self._ties:
            self._whole[head] = table
        self._pairs = {
            target: pair
            for target in self._targets
            if target.module not in self._copied and (pair := self._pair(target, factors))
        }
        if not self._pairs:
            raise InputError(
                "Every adapted matrix has trained whole too, which leaves no adapter. Export it "
                "without --adapter."
            )
        self._factors: dict[str, np.ndarray] = {}
        innermost = {}
        for target, path in wrappers(self._pairs).items():
            innermost[target.module] = f"{path}.base_layer"
            for letter, factor in zip("AB", self._pairs[target].packed(), strict=True):
                self._factors[f"{path}.lora_{letter}.weight"] = factor
        alone = [tensor for tensor in tensors if tensor not in self._whole]
        self._has_biases = any(tensor.endswith(".bias") for tensor in alone)
        for tensor in alone:
            module = module_of(tensor)
            self._whole[innermost.get(module, module) + tensor.removeprefix(module)] = tensor
        self.params = sum(factor.size for factor in self._factors.values()) + sum(
            int(np.prod(model.shapes[tensor])) for tensor in {*self._whole.values()} - model.buffers
        )

    def _stands_alone(self, tensor: str) -> bool:
        """Whether it is saved without the rest of its module, which PEFT loads just as well."""
        inside = f"{module_of(tensor)}."
        has_children = any(module_of(other).startswith(inside) for other in self._model.shapes)
        return has_children or tensor.endswith(".bias") or tensor in self._model.buffers

    @staticmethod
    def _pair(target: Target, factors: Mapping[str, np.ndarray]) -> Pair | None:
        """It leaves out the zeros that an import has padded the factors with."""
        pairs = [
            (piece, Pair.of_ours(piece, factors[rows], factors[piece.weight + COLUMNS]))
            for piece in target.parts
            if (rows := piece.weight + ROWS) in factors
        ]
        if not pairs:
            return None
        pair = target.joined(pairs)
        pair = pair.only(pair.a.any((0, 2)) | pair.b.any((0, 1)))
        return pair if pair.rank else None

    def _options(self, lora: Lora, base: str | None) -> Options:
        """Every module has the run's scale, as readers that ignore the two patterns take it to."""
        rank, is_stabilized = lora.LORA_RANK or 1, bool(lora.LORA_RANK_STABILIZED)
        every = [_name_of(target) for target in self._targets]
        linear = {_name_of(target): target.is_linear for target in self._pairs}
        ranks = {_name_of(t): pair.rank for t, pair in self._pairs.items() if pair.rank != rank}
        chosen = _shortened(linear, every)
        others = {re.escape(name): own for name, own in _shortened(ranks, every).items()}
        copied = dict.fromkeys(self._copied, True)
        saved = list(_shortened(copied, dict.fromkeys(map(module_of, self._model.shapes))))
        if self._ties:
            saved += [module_of(name) for name in self._whole if name.startswith("lm_head.")]
        return Options(
            task_type="CAUSAL_LM",
            base_model_name_or_path=base,
            r=rank,
            lora_alpha=lora.LORA_ALPHA or rank,
            use_rslora=is_stabilized,
            rank_pattern=others,
            alpha_pattern={
                key: lora.scale / scale_of(own, 1, is_stabilized) for key, own in others.items()
            },
            target_modules=[name for name, is_linear in chosen.items() if is_linear],
            target_parameters=[name for name, is_linear in chosen.items() if not is_linear] or None,
            modules_to_save=saved or None,
            ensure_weight_tying=self._ties,
            bias="all" if self._has_biases else "none",
        )

    def write(
        self, folder: Path, lora: Lora, dtype: str, base: str | None, revision: str | None
    ) -> None:
        """Options at their defaults are left out, since an older PEFT may not know them."""
        options, plain = self._options(lora, base), Options()
        always = ("peft_type", "r", "lora_alpha", "target_modules", "bias", "lora_dropout")
        config = {
            key: value
            for key, value in dataclasses.asdict(options).items()
            if key in always or (value and value != getattr(plain, key))
        }
        is_turned = any(t.is_linear and t.parts[0].place.has_inputs_first for t in self._pairs)
        config |= {"revision": revision, "fan_in_fan_out": is_turned, "inference_mode": True}
        (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n")

        def tensor(saved: str) -> np.ndarray:
            name = saved.removeprefix(PREFIX)
            return (
                self._model.tensor(self._whole[name])
                if name in self._whole
                else self._factors[name]
            )

        shapes = {PREFIX + name: factor.shape for name, factor in self._factors.items()}
        shapes |= {PREFIX + name: self._model.shapes[own] for name, own in self._whole.items()}
        buffers = {PREFIX + name for name, own in self._whole.items() if own in self._model.buffers}
        [file] = tensor_files.write(folder, shapes, tensor, np.dtype(dtype), sys.maxsize, buffers)
        file.rename(folder / TENSORS)
