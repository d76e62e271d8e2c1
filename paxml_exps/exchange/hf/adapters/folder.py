"""The files of a PEFT adapter, checked against the model that it is meant for."""

import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from paxml_exps.errors import InputError
from paxml_exps.exchange.hf import hf_config
from paxml_exps.exchange.hf.adapters import options
from paxml_exps.exchange.hf.adapters.options import CONFIG, PREFIX, TENSORS
from paxml_exps.exchange.hf.adapters.targets import (
    Pair,
    Target,
    module_of,
    targets_among,
    wrappers,
)
from paxml_exps.exchange.hf.decoder import Decoder
from paxml_exps.exchange.hf.hf_weights import listed
from paxml_exps.exchange.hf.mapping.family import Family
from paxml_exps.exchange.hf.mapping.pieces import Piece, loaded_pieces, pieces_of
from paxml_exps.exchange.hf.mapping.places import EMBEDDING, SOFTMAX
from paxml_exps.exchange.hf.model_files import ModelFiles, read_json
from paxml_exps.exchange.hf.tensor_files import Saved, Tensors
from paxml_exps.formats import kept_tokenizer, manifest

_log = logging.getLogger(__name__)

_PICKLED = "adapter_model.bin"
_WRAPPING = re.compile(r"\.(base_layer|original_module)(?=\.)")


class AdapterFiles(ModelFiles):
    """PEFT's folder. For the special ids, the model's files stand in for those that it lacks."""

    def __init__(self, name: str, model: ModelFiles) -> None:
        super().__init__(name.removesuffix(f"/{CONFIG}").removesuffix(f"/{TENSORS}"))
        self._model = model
        if (path := self.find(CONFIG)) is None:
            raise InputError(f"{name} has no {CONFIG}. Name a folder that PEFT has saved.")
        self.options = options.read(read_json(path), self.name)
        base = self.options.base_model_name_or_path
        if base and Path(base).name.lower() != Path(model.name).name.lower():
            _log.warning(
                "%s was trained on %s. It is only right for %s if that has the same weights.",
                *(self.name, base, model.name),
            )

    def find(self, file: str) -> Path | None:
        is_shared = file in (hf_config.CONFIG, kept_tokenizer.GENERATION)
        return super().find(file) or (self._model.find(file) if is_shared else None)

    @property
    def has_tokenizer(self) -> bool:
        return bool(self.find(manifest.HUGGING_FACE_FILE) or self.find(manifest.SENTENCEPIECE_FILE))

    def tensors(self) -> Tensors:
        if place := self._place(TENSORS):
            return Tensors([place])
        if self._place(_PICKLED):
            raise InputError(
                f"{self.name} has only an {_PICKLED}, which needs PyTorch. Load it in PEFT, and "
                f"write an {TENSORS} with save_pretrained."
            )
        raise InputError(f"{self.name} has no {TENSORS}. Get the whole adapter again.")


class Whole(NamedTuple):
    """A tensor that the adapter has in place of the model's own."""

    pieces: Sequence[Piece]
    values: np.ndarray
    trains: bool


class Contents:
    """Raises InputError unless the tensors are just those that the options and the model describe.

    The embedding and the head are two weights here, even in a model that ties them.

    Attributes:
        pairs: The factors of each adapted tensor, with the scale of their product.
        whole: The tensors that replace the model's.
    """

    def __init__(self, files: AdapterFiles, decoder: Decoder, family: Family) -> None:
        self._source, self.options, self._family = files.name, files.options, family
        self._is_tied = not decoder.values.SEPARATE_EMBEDDING
        self._ends = [family.places[weight].tensor for weight in (EMBEDDING, SOFTMAX)]
        saved = {name.removeprefix(PREFIX): each for name, each in files.tensors().saved.items()}
        wanted = family.wanted(list(saved), decoder, files.name)
        self._left = {family.full_name(name): saved[name] for name in wanted}
        # Patterns go by the names in the file, which differ if the model is a part of a larger one.
        self._own_names = {self._module_in(family.full_name(n)): self._module_in(n) for n in wanted}
        pieces = self._layout(decoder.changed({"SEPARATE_EMBEDDING": True}))
        self.pairs = dict(self._pairs(targets_among(pieces)))
        self.whole = list(self._whole(pieces))
        if extra := sorted(each.name for each in self._left.values()):
            raise InputError(
                f"{self._source} has tensors that its {CONFIG} or the model has no place for: "
                f"{listed(extra)}. Import the model that it was trained on, and keep the {CONFIG} "
                "that was saved with it."
            )
        if not self.pairs:
            raise InputError(f"{self._source} adapts nothing in this model. Is it another model's?")

    @staticmethod
    def _module_in(name: str) -> str:
        name = _WRAPPING.sub("", name)
        return name.partition(".lora_")[0] if ".lora_" in name else module_of(name)

    def _layout(self, decoder: Decoder) -> list[Piece]:
        """An adapter from transformers 4 has a module for each expert, and so the older names."""
        older, newer = pieces_of(decoder, self._family), loaded_pieces(decoder, self._family)
        only_older = {module_of(p.tensor) for p in older} - {module_of(p.tensor) for p in newer}
        return older if only_older & self._own_names.keys() else newer

    def _read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if (saved := self._left.pop(name, None)) is None:
            raise InputError(
                f"{self._source} lacks {PREFIX}{name}, which its {CONFIG} asks for in this model. "
                "Import the model that it was trained on, or get the whole adapter again."
            )
        return self._values(saved, shape)

    def _values(self, saved: Saved, shape: tuple[int, ...]) -> np.ndarray:
        if saved.shape != shape:
            raise InputError(
                f"{saved.name} of {self._source} has the shape {list(saved.shape)}, but the model "
                f"and {CONFIG} give {list(shape)}. Import the model that it was trained on, with "
                "the same vocabulary."
            )
        if not np.isfinite(values := np.asarray(saved).astype(np.float32)).all():
            raise InputError(f"{saved.name} of {self._source} is not finite. Get it again.")
        return values

    def _chosen_as(self, target: Target) -> str | None:
        """Returns the name that the options choose it by, and that their patterns must match."""
        given, module = self.options, self._own_names.get(target.module, target.module)
        tensor = module + target.tensor.removeprefix(target.module)
        if options.is_among(tensor, given.target_parameters):
            if target.is_table or (target.is_linear and target.parts[0].place.has_inputs_first):
                raise InputError(
                    f"{self._source} has {tensor} in its target_parameters, where PEFT takes its "
                    "inputs for its outputs. Merge it in PEFT, and import that model."
                )
            return tensor
        if target.is_stacked:
            return None
        is_there = any(name in self._left for name in self._factors(target, target.module))
        if given.target_modules is None:  # PEFT then has its own choice for each family
            return module if is_there else None
        if given.ensure_weight_tying and self._is_tied and target.tensor in self._ends and is_there:
            return module
        is_router = not (target.is_linear or target.is_table) and target.parts[0].expert is None
        is_module = is_there or not is_router  # a router is linear in only some releases
        return module if is_module and given.adapts(module, target.layer) else None

    @staticmethod
    def _factors(target: Target, path: str) -> list[str]:
        form = "{}.lora_embedding_{}" if target.is_table else "{}.lora_{}.weight"
        return [form.format(path, letter) for letter in "AB"]

    def _pairs(self, targets: list[Target]) -> Iterator[tuple[Target, tuple[Pair, float]]]:
        chosen = {target: name for target in targets if (name := self._chosen_as(target))}
        paths = wrappers(chosen)
        for target, name in chosen.items():
            (experts, outputs, inputs), rank = target.sizes, self.options.rank_of(name)
            first, second = self._factors(target, paths[target])
            if target.is_table:  # whose inputs are the tokens to PEFT, and the width to us
                b, a = self._read(first, (rank, outputs)).T, self._read(second, (inputs, rank)).T
            else:
                a = self._read(first, (experts * rank, inputs))
                b = self._read(second, (outputs, experts * rank))
            yield target, (Pair.unpacked(a, b, experts), self.options.scale_of(name))

    def _whole(self, pieces: list[Piece]) -> Iterator[Whole]:
        """PEFT loads any tensor into the model. Those of modules_to_save go into a module's copy.

        The copies come last, so that they count where the file has both.
        """
        given, by_tensor = self.options, dict[str, list[Piece]]()
        for piece in pieces:
            by_tensor.setdefault(piece.tensor, []).append(piece)
        ends = [piece for tensor in self._ends for piece in by_tensor[tensor]]
        copies = [tensor for tensor in by_tensor if given.saves(tensor)]
        are_ends_copied = self._is_tied and given.ensure_weight_tying and {*copies} & {*self._ends}
        for name in [name for name in self._left if name not in copies]:
            if (tensor := _WRAPPING.sub("", name)) in by_tensor:
                is_shared = self._is_tied and tensor in self._ends
                values = self._read(name, by_tensor[tensor][0].tensor_shape)
                trains = given.bias != "none" and tensor.endswith("bias")
                yield Whole(ends if is_shared else by_tensor[tensor], values, trains)
            elif name.replace(".modules_to_save.", ".") in copies:  # the copy, a second time
                del self._left[name]
        for tensor in copies:
            own = ends if are_ends_copied and tensor in self._ends else by_tensor[tensor]
            yield Whole(own, self._read(tensor, own[0].tensor_shape), trains=True)
