"""Between texts and ids, with the tokens around a document that a run trained with."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from paxml_exps import json_input
from paxml_exps.data import input_tokenizer
from paxml_exps.data.store import encoders, framing
from paxml_exps.errors import InputError
from paxml_exps.experiment_protocol import Experiment
from paxml_exps.formats import kept_tokenizer
from paxml_exps.formats.record import RunRecord
from paxml_exps.training.evaluation import batches
from paxml_exps.training.tracking import run_tokenizer


@dataclasses.dataclass(frozen=True)
class Codec:
    tokenize: Callable[[str], list[int]]
    decode: Callable[[Sequence[int]], str]
    bos_id: int | None = None  # only if each document began with it
    eos_ids: tuple[int, ...] = ()

    @property
    def start_id(self) -> int:
        """This is the id that the model saw before a document's first token of text."""
        if self.bos_id is None and not self.eos_ids:
            raise InputError("The tokenizer has no BOS or EOS to begin a text with. Give a prompt.")
        return self.eos_ids[0] if self.bos_id is None else self.bos_id

    def encode(self, text: str) -> list[int]:
        ids = self.tokenize(text)
        return ids if self.bos_id is None or ids[:1] == [self.bos_id] else [self.bos_id, *ids]

    def continuation(self, prompt: Sequence[int], ids: Sequence[int]) -> str:
        """Decoded alone, a SentencePiece text would lose the space before its first word."""
        before, whole = self.decode(prompt), self.decode([*prompt, *ids])
        return whole[len(before) :] if whole.startswith(before) else self.decode(ids)


def _without_tokenizer(name: str) -> Codec:
    def refuse(text: str) -> list[int]:
        raise InputError(
            f"The input of {name} has no tokenizer, so it has no text. Use an experiment on text, "
            "or `generate --ids`."
        )

    return Codec(refuse, lambda ids: "".join(f"{number} " for number in ids))


def _declared_eos(companions: Mapping[str, bytes], file: str) -> list[int]:
    """Returns the ids that a Hugging Face model declares to end a text.

    A chat model has several.
    """
    for name in (kept_tokenizer.GENERATION, kept_tokenizer.SPECIAL_IDS):
        settings = json_input.object_in(companions.get(name, b"{}"), f"the {name} of {file}")
        if (ids := settings.get("eos_token_id")) is not None:
            return ids if isinstance(ids, list) else [ids]
    return []


def _around_documents(
    experiment: Experiment, record: RunRecord | None, encoder: encoders.Encoder, file: str
) -> tuple[int | None, Sequence[int | None]]:
    """Returns the id before each document, and the ids that end one."""
    companions, run = run_tokenizer.settings_of(experiment, record, file, encoder.content)
    declared = _declared_eos(companions, file)
    if run is None:
        own = framing.chosen(encoder, file, eos=False)
        if record and record.imported and declared:
            return own.bos.added, declared
        run = kept_tokenizer.Separators(own.bos.added, own.eos.id, adds_eos=True)
    eos_id = encoder.eos_id if run.eos_id is None else run.eos_id
    if run.adds_eos:  # the model's earlier ends hold only if training kept to one of them
        return run.bos_id, [eos_id, *declared] if eos_id in declared else [eos_id]
    # Where no EOS was stored, the model also ends a document by beginning the next.
    return run.bos_id, [eos_id, *declared, run.bos_id]


def of(experiment: Experiment, record: RunRecord | None, digest: str | None) -> Codec:
    """`record` is run.json, and `digest` that of the run's tokenizer, where they are known."""
    batches.require_causal(experiment, "Generating")
    if (vocabulary := input_tokenizer.own_text_vocabulary(experiment, digest)) is not None:
        return Codec(
            lambda text: [*vocabulary.encode(text)],
            lambda ids: vocabulary.decode([*ids]),
            eos_ids=() if vocabulary.eos_id is None else (vocabulary.eos_id,),
        )
    if (file := input_tokenizer.tokenizer_file(experiment)) is None:
        return _without_tokenizer(type(experiment).__name__)
    vocab_size = experiment.task().model.lm_tpl.vocab_size
    encoder = input_tokenizer.checked_encoder(file, vocab_size, digest)
    bos_id, eos_ids = _around_documents(experiment, record, encoder, file)
    return Codec(
        lambda text: [*map(int, encoder.encode([text.encode(errors="replace")], 1)[0])],
        encoder.decode,
        bos_id,
        tuple(number for number in dict.fromkeys(eos_ids) if number is not None),
    )
