"""From prompts to samples: batching them, and ending each text where it should end."""

import dataclasses
import logging
import math
import operator
from collections.abc import Callable, Sequence
from typing import cast

import jax
import numpy as np
from paxml import partitioning
from paxml.train_states import TrainState
from praxis import py_utils, pytypes

from paxml_exps.errors import InputError
from paxml_exps.experiment_protocol import Experiment
from paxml_exps.training.configs.config_facts import real_mesh
from paxml_exps.training.evaluation import batches, own_layers
from paxml_exps.training.evaluation.codec import Codec
from paxml_exps.training.evaluation.decoding import Decoding, FullPasses
from paxml_exps.training.evaluation.sampling import Messages, Prompt, Sample, Sampling
from paxml_exps.training.tracking.recorder import DivergedError

_log = logging.getLogger(__name__)

_MOST_ROWS = 8  # for each device, which holds their caches
_LEAST_WIDTH = 16
_FIRST_LOOK = 32  # tokens after which the host looks for stops, since most answers are short


@dataclasses.dataclass(frozen=True)
class Encoded:
    text: str
    ids: list[int]


class Generator:
    """Writes text, and keeps its compiled programs between calls. All hosts call it alike."""

    def __init__(
        self, experiment: Experiment, codec: Codec, least_width: int = _LEAST_WIDTH
    ) -> None:
        task_p = experiment.task()
        self.codec, self.context = codec, batches.context_length(experiment)
        self.progress: Callable[[], None] = lambda: None
        self._vocab_size = task_p.model.lm_tpl.vocab_size
        if stepless := own_layers.without_step(task_p.model):
            _log.warning(
                "Each new token takes a full forward pass, since there is no extend_step in %s.",
                ", ".join(layer.__name__ for layer in stepless),
            )
        self._decoding = FullPasses(task_p, self.context) if stepless else Decoding(task_p)
        self._rows_a_device = 1 if stepless else _MOST_ROWS  # a full pass holds all its logits
        self._most_rows = batches.validation_batch(experiment)
        parts = mesh.sizes.get("sequence", 1) if (mesh := real_mesh(task_p.model)) else 1
        self._least_width = math.lcm(least_width, parts)
        self._steps: dict[tuple[Sampling, int], batches.BatchedStep] = {}

    def _encoded(self, prompt: Prompt | Messages) -> Encoded:
        if isinstance(prompt, str):
            return Encoded(prompt, self.codec.encode(prompt) or [self.codec.start_id])
        try:
            ids = [operator.index(number) for number in cast(Sequence[int], prompt)]
        except TypeError:
            raise InputError(
                "A prompt is a text or a list of ids. Pass several as separate arguments, and "
                "messages with chat=True."
            ) from None
        if not ids or not 0 <= min(ids) <= max(ids) < self._vocab_size:
            raise InputError(f"A prompt needs at least one id, from 0 to {self._vocab_size - 1}.")
        return Encoded(self.codec.decode(ids), ids)

    def encode(self, prompts: Sequence[Prompt | Messages]) -> list[Encoded]:
        return self.fitting([self._encoded(prompt) for prompt in prompts])

    def fitting(self, encoded: list[Encoded]) -> list[Encoded]:
        for number, prompt in enumerate(encoded, 1):
            if len(prompt.ids) > self.context:
                raise InputError(
                    f"Prompt {number} has {len(prompt.ids):,} tokens, but MAX_SEQ_LEN is "
                    f"{self.context:,}. Shorten it."
                )
        return encoded

    def _room(self, ids: Sequence[int]) -> int:
        """Counts the new tokens that fit after these. The last of them needs no position."""
        return self.context + 1 - len(ids)

    def _step(
        self, partitioner: partitioning.Partitioner, sampling: Sampling, size: int
    ) -> batches.BatchedStep:
        def compute(
            _: object,
            variables: pytypes.NestedJTensor,
            batch: py_utils.NestedMap,
            keys: dict[str, jax.Array],
        ) -> tuple[jax.Array, ...]:
            return self._decoding.decode(sampling, self.codec.eos_ids, variables, batch, keys)

        if (sampling, size) not in self._steps:
            self._steps[sampling, size] = batches.BatchedStep(partitioner, compute, size)
        return self._steps[sampling, size]

    def _extend(
        self, step: batches.BatchedStep, state: TrainState, texts: dict[int, list[int]]
    ) -> None:
        """Adds to each of a batch's texts. Widths double, so that few programs are compiled."""
        lengths = np.array([len(ids) for ids in texts.values()], np.int32)
        width = self._least_width << int((lengths.max() - 1) // self._least_width).bit_length()
        width = min(width, self.context)
        rows = {
            "ids": np.array([ids + [0] * (width - len(ids)) for ids in texts.values()], np.int32),
            "prefix_lengths": lengths,
            "per_example_max_decode_steps": np.array([*map(self._room, texts.values())], np.int32),
            "prompt_numbers": np.array([*texts], np.int32),
        }
        [found], numbers = step.over(state, rows), [*texts]
        for row, ids, log_probs, count in zip(*found, strict=True):
            if not np.isfinite(log_probs[:count]).all():  # argmax would choose the NaN
                raise DivergedError("The model's logits are not finite, so it can write nothing.")
            texts[numbers[row]] += ids[:count].tolist()
        self.progress()

    def _sample(self, prompt: Encoded, whole: list[int], sampling: Sampling) -> Sample:
        ids = whole[len(prompt.ids) :]
        has_ended = ids[-1] in self.codec.eos_ids

        def text_of(count: int) -> str:
            return self.codec.continuation(prompt.ids, ids[:count])

        def stops_in(text: str) -> list[int]:
            return [text.index(stop) for stop in sampling.stop if stop in text]

        text = text_of(len(ids) - has_ended)
        if stops := stops_in(text):
            count = next(n for n in range(1, len(ids) + 1) if stops_in(text_of(n)))
            return Sample(prompt.text, text[: min(stops)], ids[:count], "stop")
        if has_ended:
            return Sample(prompt.text, text, ids, "eos")
        is_cut = len(ids) < sampling.max_tokens and not self._room(whole)
        return Sample(prompt.text, text, ids, "context" if is_cut else "max_tokens")

    def generate(
        self,
        partitioner: partitioning.Partitioner,
        state: TrainState,
        prompts: Sequence[Encoded],
        sampling: Sampling,
    ) -> list[Sample]:
        """Continues each prompt with the weights of `state`, which is a state for evaluation."""
        texts = {number: [*prompt.ids] for number, prompt in enumerate(prompts)}
        batches.require_same_on_hosts([texts, vars(sampling)], "other prompts or settings")
        held = self._rows_a_device * batches.device_count(partitioner)
        size = min(len(prompts), self._most_rows, held)
        most = min(sampling.max_tokens, self.context)  # alike for all prompts, so it compiles once
        first = min(most, _FIRST_LOOK) if sampling.stop else most
        samples, waiting = dict[int, Sample](), sorted(texts, key=lambda n: -len(texts[n]))
        for count in filter(None, (first, most - first)):
            step = self._step(partitioner, dataclasses.replace(sampling, max_tokens=count), size)
            for start in range(0, len(waiting), size):
                self._extend(step, state, {n: texts[n] for n in waiting[start : start + size]})
            samples |= {n: self._sample(prompts[n], texts[n], sampling) for n in waiting}
            waiting = [n for n in waiting if samples[n].ended_by == "max_tokens"]
        return [samples[number] for number in texts]
