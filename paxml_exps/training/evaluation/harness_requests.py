"""Answers to the three kinds of request of lm-evaluation-harness. It does not import that."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from paxml import partitioning
from paxml.train_states import TrainState

from paxml_exps.data import scored_rows
from paxml_exps.errors import InputError
from paxml_exps.experiment_protocol import Experiment
from paxml_exps.training.evaluation import batches, own_layers
from paxml_exps.training.evaluation.codec import Codec
from paxml_exps.training.evaluation.generation import Encoded, Generator
from paxml_exps.training.evaluation.likelihood import TokenScorer
from paxml_exps.training.evaluation.sampling import Sampling
from paxml_exps.training.tracking.recorder import DivergedError

PURPOSE = "The harness"
_KNOWN = {"until", "max_gen_toks", "do_sample", "temperature", "top_k", "top_p"}
_NEUTRAL = {"num_beams": 1, "repetition_penalty": 1, "min_p": 0, "presence_penalty": 0}
# SentencePiece puts a space before a text that stands alone, and none after one of the others.
_LEAD_INS = ("", "\n", "0", ".")

Pair = tuple[list[int], list[int]]  # the ids of a context, and those of its continuation


def _splits(codec: Codec, context: str, continuation: str) -> Iterator[Pair]:
    """Yields the ways to encode both texts so that no token lies across their border."""
    whole, trimmed = codec.encode(context + continuation), context.rstrip()
    for start in map(codec.encode, dict.fromkeys((trimmed, context))):
        if whole[: len(start)] == start:
            yield start, whole[len(start) :]
    start, rest = codec.encode(trimmed), context[len(trimmed) :] + continuation
    for lead_in in _LEAD_INS:
        ids = codec.tokenize(lead_in + rest)[len(codec.tokenize(lead_in)) :]
        if codec.decode(start + ids) == codec.decode(whole):
            yield start, ids


def encode_pair(codec: Codec, context: str, continuation: str) -> Pair:
    """Encodes a request so that its whole continuation is scored.

    As in the harness, white space at the end of the context counts as continuation. The harness
    then cuts the joined text's ids at the context's length, which loses text if a token lies across
    the border. Here the two are encoded apart in that case.
    """
    if pair := next((pair for pair in _splits(codec, context, continuation) if pair[1]), None):
        return pair
    raise InputError(
        f"The tokenizer gives the continuation {continuation[:40]!r} no tokens of its own after "
        f"{context[-40:]!r}, so it cannot be scored. Check the task's target and its "
        "target_delimiter."
    )


def sampling_of(settings: Mapping[str, Any]) -> Sampling:
    """Translates a task's `generation_kwargs`, once the harness has normalized them."""
    unknown = [k for k, v in settings.items() if k not in _KNOWN and v != _NEUTRAL.get(k)]
    if unknown:
        raise InputError(
            f"The task's generation_kwargs have {unknown[0]}, which this model cannot honour. "
            "Use a copy of the task without it."
        )
    return Sampling(
        settings["max_gen_toks"],
        settings.get("temperature", 1.0) if settings["do_sample"] else 0.0,
        max(settings.get("top_k") or 0, 0) or None,
        settings.get("top_p"),
        stop=tuple(filter(None, settings["until"])),
    )


class HarnessAnswers:
    def __init__(
        self,
        experiment: Experiment,
        generator: Generator,
        partitioner: partitioning.Partitioner,
        state: TrainState,
    ) -> None:
        self._generator, self._partitioner, self._state = generator, partitioner, state
        self._scorer = TokenScorer(experiment, partitioner, PURPOSE)
        self._may_pack = own_layers.may_pack(experiment.task().model)
        self.shortened = 0  # requests that lost the start of their context

    def _scores(self, texts: Sequence[scored_rows.Text]) -> tuple[np.ndarray, np.ndarray]:
        rows = scored_rows.pack(texts, max_length=self._generator.context, may_pack=self._may_pack)
        batches.require_same_on_hosts(rows.labels, "other items")
        losses, is_best = self._scorer.token_scores(self._state, rows)
        if not np.isfinite(sums := rows.sums(losses, len(texts))).all():
            raise DivergedError("The model's losses are not finite, so it cannot be scored.")
        return -sums, rows.sums(~is_best, len(texts)) == 0

    def likelihoods(self, pairs: Sequence[Pair]) -> list[tuple[float, bool]]:
        """Returns each continuation's log-likelihood, and whether greedy decoding gives it."""
        texts = []
        for context, continuation in pairs:
            context = context or [self._generator.codec.start_id]  # it was only white space
            if not continuation:
                raise InputError(
                    f"The continuation of {self._generator.codec.decode(context)[-40:]!r} has no "
                    "tokens, so it cannot be scored. Check the task's target."
                )
            texts.append((context + continuation, len(context)))
        self.shortened += sum(len(ids) - 1 > self._generator.context for ids, _ in texts)
        return [
            (float(x), bool(is_greedy)) for x, is_greedy in zip(*self._scores(texts), strict=True)
        ]

    def rolling_likelihoods(self, documents: Sequence[str]) -> list[float]:
        """Each token is scored once, in windows that each fill the context, the last too."""
        codec, length = self._generator.codec, self._generator.context
        texts, owners = list[scored_rows.Text](), list[int]()
        for number, document in enumerate(documents):
            ids = [codec.start_id] * (codec.bos_id is None) + codec.encode(document)
            for first in range(1, len(ids), length):
                start = max(first - length, 0)
                texts.append((ids[start : first + length], first - start))
                owners.append(number)
        if not texts:
            raise InputError("The task's documents have no tokens to score. Check its target.")
        return np.bincount(np.array(owners, int), self._scores(texts)[0], len(documents)).tolist()

    def generations(self, requests: Sequence[tuple[str, Mapping[str, Any]]]) -> list[str]:
        generator, texts = self._generator, dict[int, str]()
        groups = collections.defaultdict[Sampling, dict[int, Encoded]](dict)
        for number, (context, settings) in enumerate(requests):
            sampling = sampling_of(settings)
            if (room := generator.context - sampling.max_tokens) < 1:
                raise InputError(
                    f"The task asks for {sampling.max_tokens} new tokens, which leaves no room for "
                    f"its prompts in MAX_SEQ_LEN ({generator.context}). Use a copy of the task "
                    "with a lower max_gen_toks."
                )
            ids = generator.codec.encode(context) or [generator.codec.start_id]
            self.shortened += len(ids) > room
            groups[sampling][number] = Encoded(context, ids[-room:])
        for sampling, prompts in groups.items():
            samples = generator.generate(
                self._partitioner, self._state, [*prompts.values()], sampling
            )
            texts.update(zip(prompts, (sample.text for sample in samples), strict=True))
        return [texts[number] for number in range(len(requests))]
