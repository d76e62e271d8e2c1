"""The tokenizer of an input, found without reading its data."""

import hashlib
import os
from collections.abc import Callable, Sequence

import seqio
from paxml import seqio_input
from praxis import base_input, pax_fiddle

from paxml_exps.catalog import inputs
from paxml_exps.data import seqio_tasks, tokenizers
from paxml_exps.data.c4_input import C4Input
from paxml_exps.data.protocols import Spelled
from paxml_exps.data.store import encoders, spelling
from paxml_exps.data.store_input import StoreInput
from paxml_exps.errors import InputError
from paxml_exps.experiment_protocol import Experiment


def _own_vocabulary(input_p: pax_fiddle.Config) -> seqio.Vocabulary | None:
    """Returns the vocabulary of a SeqIO task of the user's own, or None for other inputs."""
    if not seqio_tasks.has_own_task(input_p):
        return None
    task = seqio_tasks.mixture_or_task(input_p)
    return getattr(task.output_features.get("targets"), "vocabulary", None)


def own_text_vocabulary(
    experiment: Experiment, digest: str | None = None
) -> seqio.Vocabulary | None:
    """Returns the vocabulary of the user's own task, unless its input is ids already.

    `digest` is that of the vocabulary that the run was trained with, if that is known.
    """
    vocabulary = _own_vocabulary(input_p := experiment.train_datasets()[0])
    if vocabulary is None or isinstance(vocabulary, seqio.PassThroughVocabulary):
        return None
    if digest and seqio_tasks.vocabulary_digest(input_p) != digest:
        raise InputError(
            "The run was trained with another tokenizer than its SeqIO task has now. Give the task "
            "that one again. If it is a file, the job folder has a copy in tokenizer/."
        )
    return vocabulary


def is_of_ours(input_p: pax_fiddle.Config) -> bool:
    """Says whether the input reads DATA with TOKENIZER, and so is not the user's own."""
    return issubclass(input_p.cls, C4Input | StoreInput)


def tokenizer_file(experiment: Experiment) -> str | None:
    """Returns the tokenizer's file, or None for synthetic data.

    An input of the user's own may name its tokenizer in TOKENIZER.
    """
    input_p = experiment.train_datasets()[0]
    name, data = getattr(experiment, "TOKENIZER", None), None
    if is_of_ours(input_p):
        name, data = input_p.tokenizer, input_p.data
        stored = inputs.tokenizer_in_store(data)
        name = stored if stored and name in (None, *inputs.PIECES) else name
    else:
        name = getattr(_own_vocabulary(input_p), "sentencepiece_model_file", None) or name
    return tokenizers.locate(inputs.Inputs(data, str(name), None)) if name else None


def checked_encoder(file: str, vocab_size: int, digest: str | None) -> encoders.Encoder:
    """`digest` is that of the tokenizer that the run was trained with, if that is known."""
    encoder = encoders.load_encoder(file)
    if digest and hashlib.sha256(encoder.content).hexdigest() != digest:
        raise InputError(
            f"The run was trained with another tokenizer than {file}. Pass its own as --tokenizer."
        )
    if encoder.pieces > vocab_size:
        raise InputError(inputs.too_small(vocab_size, encoder.pieces, file))
    return encoder


def encode_function(
    experiment: Experiment, vocab_size: int, digest: str | None
) -> Callable[[list[str]], Sequence[encoders.Ids]] | None:
    """Returns a function that encodes texts as training does, or None without a tokenizer."""
    if (vocabulary := own_text_vocabulary(experiment, digest)) is not None:
        return lambda texts: [vocabulary.encode(text) for text in texts]
    if (file := tokenizer_file(experiment)) is None:
        return None
    encoder, threads = checked_encoder(file, vocab_size, digest), os.cpu_count() or 1
    return lambda texts: encoder.encode([text.encode(errors="replace") for text in texts], threads)


def spelling_of(reader: base_input.BaseInput) -> spelling.Spelling | None:
    """Returns what the ids of an open input spell, or None if it has no tokenizer that we know."""
    if isinstance(reader, Spelled):
        return reader.spelling()
    if not isinstance(reader, seqio_input.SeqIOInput):
        return None
    features = reader.mixture_or_task_inst.output_features
    vocabulary = getattr(features.get("targets"), "vocabulary", None)
    if isinstance(vocabulary, Spelled):
        return vocabulary.spelling()
    if isinstance(vocabulary, seqio.SentencePieceVocabulary):
        sentinels = range(vocabulary.vocab_size - vocabulary.extra_ids, vocabulary.vocab_size)
        return spelling.of_tokenizer(vocabulary.sp_model, frozenset(sentinels))
    if isinstance(vocabulary, seqio.ByteVocabulary):  # its bytes follow PAD, EOS and UNK
        return spelling.Spelling.of([b""] * 3 + [bytes([byte]) for byte in range(256)])
    return None
