"""Between texts and ids, with the tokens around a document that a run trained with."""

import dataclasses
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from paxml_exps import storage
from paxml_exps.data import input_tokenizer
from paxml_exps.data.store import encoders, framing
from paxml_exps.errors import InputError
from paxml_exps.storage import imported
from paxml_exps.training.evaluation import batches
from paxml_exps.training.tracking import export_facts

_log = logging.getLogger(__name__)

_WITH_EOS_IDS = ("generation_config.json", "special_ids.json")  # of an import; the first wins


@dataclasses.dataclass(frozen=True)
class Codec:
    tokenize: Callable[[str], list[int]]
    decode: Callable[[Sequence[int]], str]
    bos_id: int | None = None  # only if each document began with it
    eos_ids: tuple[int, ...] = ()

    @property
    def start_id(self) -> int:
        """What the model saw before a document's first token of text."""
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


def _imported_eos(file: str) -> list[int]:
    """A chat model has several."""
    for name in _WITH_EOS_IDS:
        path = storage.at(file).parent / name
        try:
            ids = json.loads(path.read_if_present() or b"{}").get("eos_token_id")
        except (ValueError, AttributeError):
            raise InputError(f"{path} is no JSON object. Import the model again.") from None
        if ids is not None:
            return ids if isinstance(ids, list) else [ids]
    return []


def _around_documents(
    input_p: Any, record: Mapping[str, Any], encoder: encoders.Encoder, file: str
) -> tuple[int | None, list[int | None]]:
    """The id before each document, and those that end one."""
    data = getattr(input_p, "data", None)
    if imported.KEY in record:
        own = framing.chosen(encoder, file, eos=False)
        return own.bos.added, [*_imported_eos(file)] or [own.eos.id]
    of_store = {export_facts.EOS_ID: export_facts.separator(data), **export_facts.opener(data)}
    for facts in (record, of_store):
        if export_facts.BOS_ID in facts:
            bos, eos = facts[export_facts.BOS_ID], facts.get(export_facts.EOS_ID)
            # Where no EOS was stored, the model ends a document by beginning the next.
            return bos, [encoder.eos_id, bos] if eos is None else [eos]
    if not record.get("input", {}).get("is_stored"):  # SeqIO's stream
        return None, [encoder.eos_id]
    own = framing.chosen(encoder, file)  # as in a store that the run made of raw data
    if not (data and storage.at(data).exists()):
        _log.warning(
            "The run's data is gone and run.json does not say whether its documents began with "
            "BOS. Going by the tokenizer's own settings, prompts get %s.",
            "one" if own.bos.is_added else "none",
        )
    eos = record.get(export_facts.EOS_ID)
    return own.bos.added, [own.eos.id if eos is None else eos]


def of(experiment: Any, record: Mapping[str, Any], digest: str | None) -> Codec:
    """`record` is run.json, and `digest` that of the run's tokenizer, where they are known."""
    batches.require_causal(experiment, "Generating")
    if (vocabulary := input_tokenizer.own_text_vocabulary(experiment)) is not None:
        return Codec(
            lambda text: [*vocabulary.encode(text)],
            lambda ids: vocabulary.decode([*ids]),
            eos_ids=() if vocabulary.eos_id is None else (vocabulary.eos_id,),
        )
    if (file := input_tokenizer.tokenizer_file(experiment)) is None:
        return _without_tokenizer(type(experiment).__name__)
    vocab_size = experiment.task().model.lm_tpl.vocab_size
    encoder = input_tokenizer.checked_encoder(file, vocab_size, digest)
    bos_id, eos_ids = _around_documents(experiment.train_datasets()[0], record, encoder, file)
    return Codec(
        lambda text: [*map(int, encoder.encode([text.encode(errors="replace")], 1)[0])],
        encoder.decode,
        bos_id,
        tuple(number for number in eos_ids if number is not None),
    )
