"""An imported model's weights and attributes, with a PEFT adapter on them.

All our adapters have one rank and one scale, and lie in every layer. So the factors are padded with
zeros, which stay zeros in training, and the ratio of the scales is folded into B. The embeddings
and the head have no adapters here, so theirs are merged into them.
"""

import logging
import math
from collections.abc import Iterator, Mapping

import numpy as np

from paxml_exps.catalog.layers import patterns
from paxml_exps.catalog.layers.kinds.lora import COLUMNS, ROWS, scale_of
from paxml_exps.exchange.hf.adapters.folder import Contents
from paxml_exps.exchange.hf.adapters.merging import merged
from paxml_exps.exchange.hf.adapters.targets import Pair, layer_of
from paxml_exps.exchange.hf.decoder import Decoder
from paxml_exps.exchange.hf.mapping.pieces import Piece, weight_name
from paxml_exps.exchange.hf.mapping.places import EMBEDDING, SOFTMAX

_log = logging.getLogger(__name__)

_ROUNDING = 1e-6  # tied adapters give the embedding and the head by two different products


class Adapted(Mapping[str, np.ndarray]):
    """It holds the adapter's tensors, and asks `base` for each of the others when it is needed.

    Attributes:
        decoder: The model, which is no longer tied if the adapter changes only one of its ends.
        attributes: Those of LoRA, and those that say what else goes on training.
        replaced: The weights that are no longer the base's.
        added: How many parameters it has beyond the base's.
    """

    def __init__(
        self, base: Mapping[str, np.ndarray], decoder: Decoder, contents: Contents
    ) -> None:
        self._base, self.decoder, given = base, decoder, contents.options
        self._is_tied = not decoder.values.SEPARATE_EMBEDDING
        self._own: dict[str, np.ndarray] = {}
        self.attributes: dict[str, object] = {}
        for whole in contents.whole:
            for piece in whole.pieces:
                weight = self._own_copy(piece.weight)
                weight[... if piece.expert is None else piece.expert] = piece.taken_from(
                    whole.values
                )
        scale, in_layers = scale_of(given.r, given.lora_alpha, given.use_rslora), []
        for target, (pair, own_scale) in contents.pairs.items():
            for piece, (a, b) in zip(target.parts, target.split(pair), strict=True):
                if target.layer is None:
                    factors = Pair(a, b * np.float32(own_scale)).as_ours(piece)
                    self._own[piece.weight] = merged(self._own_copy(piece.weight), *factors)
                else:
                    in_layers.append((piece, Pair(a, b * np.float32(own_scale / scale))))
        self.replaced = [n for n, new in self._own.items() if not np.array_equal(new, self._was(n))]
        if self._is_tied and self._own.keys() & {EMBEDDING, SOFTMAX}:
            self._settle_ends()
        if in_layers:
            rank = max(pair.rank for _, pair in in_layers)
            self._take_factors(in_layers, rank)
            alpha = scale / scale_of(rank, 1, given.use_rslora)
            self.attributes |= {
                "LORA_RANK": rank,
                "LORA_ALPHA": given.lora_alpha if rank == given.r else alpha,
                "LORA_RANK_STABILIZED": given.use_rslora,
                **self._trained(contents),
            }
        self._names = dict.fromkeys([*base, *self._own])
        self.added = sum(self._own[name].size for name in self._names.keys() - set(base))

    def _was(self, weight: str) -> np.ndarray:
        is_head = self._is_tied and weight == EMBEDDING
        return self._base[SOFTMAX].T if is_head else self._base[weight]

    def _own_copy(self, weight: str) -> np.ndarray:
        if weight not in self._own:
            self._own[weight] = self._was(weight).copy()
        return self._own[weight]

    def _settle_ends(self) -> None:
        table, head = self._own_copy(EMBEDDING), self._own_copy(SOFTMAX)
        if np.allclose(table, head.T, rtol=_ROUNDING, atol=_ROUNDING * float(head.std())):
            del self._own[EMBEDDING]
            self.replaced = [name for name in self.replaced if name != EMBEDDING]
        else:
            _log.warning("The adapter parts the embedding from the head, so they are now untied.")
            self.decoder = self.decoder.changed({"SEPARATE_EMBEDDING": True})

    def _take_factors(self, pairs: list[tuple[Piece, Pair]], rank: int) -> None:
        own = {layer_of(piece.weight)[1]: piece for piece, _ in pairs}
        for (layer, name), sizes in self.decoder.weights.items():
            if layer is not None and name in own:
                stack = sizes[: own[name].expert is not None]
                rows, *columns = sizes[len(stack) :]
                weight = weight_name(layer, name)
                self._own[weight + ROWS] = np.zeros((*stack, rows, rank), np.float32)
                self._own[weight + COLUMNS] = np.zeros((*stack, rank, *columns), np.float32)
        for piece, pair in pairs:
            rows_of, columns_of = pair.as_ours(piece)
            first = 0 if piece.place.stacks_experts else piece.expert or 0
            experts, height = slice(first, first + len(rows_of)), piece.sizes[0]
            all_rows = self._own[piece.weight + ROWS].reshape(-1, height, rank)
            all_columns = self._own[piece.weight + COLUMNS].reshape(
                -1, rank, math.prod(piece.sizes[1:])
            )
            all_rows[experts, :, : pair.rank] = rows_of
            all_columns[experts, : pair.rank] = columns_of
        self.attributes["LORA_TARGETS"] = list(own)

    def _trained(self, contents: Contents) -> dict[str, object]:
        """A name as a pattern also matches the names that end in it, so those are frozen again."""
        names = {name for _, name in self.decoder.weights}
        pieces = (piece for whole in contents.whole if whole.trains for piece in whole.pieces)
        trained = sorted(names & {layer_of(p.weight)[1] for p in pieces if not p.place.is_buffer})
        matched = {name for name in names if patterns.any_matches(patterns.listed(trained), name)}
        frozen = sorted(matched.difference(trained))
        return {"TRAINED_WEIGHTS": trained or None, "FROZEN_WEIGHTS": frozen or None}

    def __getitem__(self, name: str) -> np.ndarray:
        return self._own[name] if name in self._own else self._base[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
