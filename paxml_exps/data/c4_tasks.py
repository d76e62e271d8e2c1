"""SeqIO tasks with MLPerf's preprocessors, over the corpus and tokenizer that the user has."""

import functools
import logging

import seqio
import tensorflow as tf
from t5.data import preprocessors

from paxml_exps import storage
from paxml_exps.catalog import inputs
from paxml_exps.data.readers import discovery
from paxml_exps.data.readers.corpus import PREPARE, Corpus, Split, StoreSplit, TfdsSplit
from paxml_exps.data.readers.demo import demo_folder
from paxml_exps.data.sources import source_for
from paxml_exps.data.store import encoders, framing
from paxml_exps.data.tokenizers import Tokenizer, load_tokenizer
from paxml_exps.digests import digest_of
from paxml_exps.errors import InputError
from paxml_exps.formats import manifest

_log = logging.getLogger(__name__)

TRAIN, VALIDATION = manifest.TRAIN, manifest.VALIDATION
_SHUFFLE_BUFFER = 10_000
_MLPERF_PIECES = inputs.PIECES[inputs.MLPERF]
OPENING = 1 << 30  # added to the first id of each document, by the tasks of `with_openings`


def join_documents(documents: tf.data.Dataset) -> tf.data.Dataset:
    """Gives what t5's `reduce_concat_tokens` gives.

    That pads every document to the longest first: 16 GB, if one of them is a long book.
    """
    rows = documents.map(lambda row: tf.RaggedTensor.from_tensor(row["targets"][tf.newaxis]))
    joined = rows.batch(manifest.DOCUMENTS_JOINED).map(lambda run: run.flat_values)
    return joined.map(lambda ids: {"targets": tf.boolean_mask(ids, tf.not_equal(ids, 0))})


INTO_WINDOWS = (join_documents, preprocessors.split_tokens_to_targets_length)


class _ValidationTask(seqio.Task):
    """Shares out windows, not documents, so the windows are the same for any number of hosts."""

    def get_dataset(
        self, *args: object, shard_info: seqio.ShardInfo | None = None, **kwargs: object
    ) -> tf.data.Dataset:
        windows = super().get_dataset(*args, **kwargs)
        return windows.shard(shard_info.num_shards, shard_info.index) if shard_info else windows


def _is_tokenized(split: Split) -> bool:
    return isinstance(split, TfdsSplit) and split.feature == "ids"


def _register(name: str, split: Split, tokenizer: Tokenizer, keeps_newlines: bool) -> str:
    told = split, tokenizer.path, *["without newlines"] * (not keeps_newlines)
    digest = digest_of(told)
    task_name = f"paxml_exps_c4_{name}_{digest[:8]}"
    if task_name in seqio.TaskRegistry.names():
        return task_name
    if _is_tokenized(split):
        # Already joined into sequences; they are only cut, if the experiment's are shorter.
        steps = [
            seqio.map_over_dataset(lambda row: {"targets": tf.cast(row["ids"], tf.int32)}),
            preprocessors.split_tokens_to_targets_length,
        ]
    else:
        steps = [
            functools.partial(preprocessors.rekey, key_map={"inputs": None, "targets": "text"}),
            seqio.preprocessors.tokenize,
            *INTO_WINDOWS,
        ]
    storage.at(tokenizer.path).require_direct_access(reads=True)
    vocabulary = seqio.SentencePieceVocabulary(tokenizer.path)
    seqio.TaskRegistry.add_provider(
        task_name,
        (seqio.Task if name == TRAIN else _ValidationTask)(
            task_name,
            source=source_for(split, name, keeps_newlines and tokenizer.sees_newlines),
            preprocessors=steps,
            output_features={"targets": seqio.Feature(vocabulary, add_eos=False)},
            shuffle_buffer_size=_SHUFFLE_BUFFER if name == TRAIN else None,
        ),
    )
    return task_name


def _mark_opening(row: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    first, rest = row["targets"][:1], row["targets"][1:]
    return {"targets": tf.concat([tf.where(first > 0, first + OPENING, first), rest], 0)}


def with_openings(name: str) -> str:
    """Registers a twin of that task, whose windows show where documents begin, and names it."""
    task, twin = seqio.get_mixture_or_task(name), f"{name}_with_openings"
    if join_documents not in (steps := list(task.preprocessors)):
        return name
    if twin not in seqio.TaskRegistry.names():
        steps.insert(steps.index(join_documents), seqio.map_over_dataset(_mark_opening))
        seqio.TaskRegistry.add_provider(
            twin,
            _ValidationTask(
                twin, task.source, task.output_features, steps, shuffle_buffer_size=None
            ),
        )
    return twin


def _is_mlperfs(tokenizer: Tokenizer) -> bool:
    return inputs.is_mlperfs(storage.at(tokenizer.path).read())


def _check_ids(split: TfdsSplit, tokenizer: Tokenizer, vocab_size: int | None) -> None:
    rows = source_for(split, VALIDATION).get_dataset(shuffle=False)
    largest = max(int(row["ids"].max(initial=0)) for row in rows.as_numpy_iterator())
    fix = f"Use its own tokenizer (for MLPerf's data, {inputs.MLPERF_FILE})"
    if vocab_size and largest >= vocab_size:
        raise InputError(
            f"{split} has ids up to {largest:,}, and VOCAB_SIZE is {vocab_size:,}. {fix} with a "
            "VOCAB_SIZE that holds it, or add a text split validation_24567exp."
        )
    # A larger tokenizer holds MLPerf's ids too, but would have used some beyond them.
    if largest >= tokenizer.pieces or largest < _MLPERF_PIECES < tokenizer.pieces:
        raise InputError(
            f"{split} has ids up to {largest:,}, so it was not made by {tokenizer.path}, which "
            f"has {tokenizer.pieces:,} pieces. {fix}, or add a text split validation_24567exp."
        )
    if not _is_mlperfs(tokenizer):
        _log.warning(
            "%s holds ids. The score is right only if %s made them.", split, tokenizer.path
        )


def _validation_split(corpus: Corpus, tokenizer: Tokenizer, chosen: inputs.Inputs) -> Split:
    tokenized = corpus.tokenized_validation
    if tokenized and (_is_mlperfs(tokenizer) or corpus.validation is None):
        _check_ids(tokenized, tokenizer, chosen.vocab_size)
        return tokenized
    return discovery.require_validation(corpus)


@functools.cache
def _open(chosen: inputs.Inputs) -> tuple[Corpus, Tokenizer]:
    if chosen.data is None:
        raise InputError(
            "No data is given. Pass --data PATH, set PAXML_EXPS_DATA, or set DATA in the class.\n"
            + discovery.HOW_TO_GET_C4
        )
    corpus = discovery.find_corpus(
        str(demo_folder()) if chosen.data == inputs.DEMO else chosen.data
    )
    if isinstance(corpus.train, StoreSplit) and "://" in chosen.data:
        raise storage.UnavailableError.of(chosen.data, "it did not answer at first")
    tokenizer = load_tokenizer(chosen)
    _log.info("Tokenizer: %s, %s pieces", tokenizer.path, f"{tokenizer.pieces:,}")
    if framing.chosen(encoders.load_encoder(tokenizer.path), tokenizer.path).count:
        _log.warning(
            "The config of %s asks for BOS or EOS, and streamed files get neither. A token store "
            "has them: run %s",
            tokenizer.path,
            PREPARE,
        )
    return corpus, tokenizer


@functools.cache
def register_c4_task(chosen: inputs.Inputs, name: str, keeps_newlines: bool = True) -> str:
    """Checks the data for TRAIN or VALIDATION, registers its task, and returns the task's name.

    Without `keeps_newlines`, plain text gives the batches and the signature of the first release.
    """
    corpus, tokenizer = _open(chosen)
    split = corpus.train if name == TRAIN else _validation_split(corpus, tokenizer, chosen)
    source_for(split, name).get_dataset(shuffle=False)  # raises if it is empty or unreadable
    _log.info("Data for %s: %s", "training" if name == TRAIN else name, split)
    return _register(name, split, tokenizer, keeps_newlines)
