"""Counting the bytes of text that a validation scores, over all hosts."""

import math
from typing import TypedDict

import numpy as np
from praxis import base_input, py_utils

from paxml_exps.data import input_tokenizer
from paxml_exps.data.protocols import JoinsDocuments
from paxml_exps.data.store import spelling
from paxml_exps.training import hosts


class ByteFigures(TypedDict, total=False):
    eval_bits_per_byte: float
    eval_bytes: int
    eval_text: str


class ScoredBytes:
    """Looks up each batch's ids on its host, so the compiled step stays as it is."""

    def __init__(self, reader: base_input.BaseInput) -> None:
        self._spelling = input_tokenizer.spelling_of(reader)
        has_dummy = self._spelling and self._spelling.may_have_dummy.any()
        self._joiner = reader if has_dummy and isinstance(reader, JoinsDocuments) else None
        self._feeding_hosts = reader.num_infeed_hosts or hosts.count()
        self.reset()

    def reset(self) -> None:
        self._sums = np.zeros(3, np.uint64)

    def add(self, batch: py_utils.NestedMap) -> None:
        """Takes the batch that the input gave last."""
        if self._spelling is None:
            return
        shapes = {np.shape(batch.get(name)) for name in ("ids", "labels", "weights")}
        if len(shapes) == 1 and len(shapes.pop()) == 2:
            openings = self._joiner.openings() if self._joiner else None
            self._sums += spelling.count(self._spelling, batch, openings)

    def figures(self, log_pplx: float, tokens: int) -> ByteFigures:
        """Every host must call this. It gives nothing if the model has scored other tokens."""
        if self._spelling is None:
            return {}
        halves = hosts.gather(self._sums.view(np.uint32).tolist(), np.uint32)  # JAX has no uint64
        of_hosts = np.ascontiguousarray(halves[: self._feeding_hosts]).view(np.uint64)
        counted, size, checksum = of_hosts.sum(axis=0).tolist()
        if counted != tokens or not size:
            return {}
        return {
            "eval_bits_per_byte": log_pplx * tokens / size / math.log(2),
            "eval_bytes": size,
            "eval_text": spelling.as_text(checksum),
        }
