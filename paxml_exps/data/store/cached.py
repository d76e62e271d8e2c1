"""Token stores in the user's cache, for the raw data that a run cannot stream as it should."""

import contextlib
import logging
import re
import time
from collections.abc import Mapping, Sequence

import filelock

from paxml_exps import cache, storage
from paxml_exps.catalog import inputs
from paxml_exps.data import tokenizers
from paxml_exps.data.chats import raw_files
from paxml_exps.data.readers import discovery, documents, hub, token_files
from paxml_exps.data.readers.corpus import FileSplit, name_of
from paxml_exps.data.store import encoders, framing, prepare
from paxml_exps.data.store.reading import TokenStore
from paxml_exps.errors import ExpsError, InputError
from paxml_exps.formats import manifest

_log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10
_STORE = ".store"


def _tokenizer_needs_store(data: str, tokenizer: str) -> bool:
    if tokenizer in inputs.PIECES:
        return tokenizer in inputs.PUBLISHED
    file = tokenizers.locate(inputs.Inputs(data, tokenizer, None))
    encoder = encoders.load_encoder(file)
    if not isinstance(encoder, encoders.SentencePiece):
        return True
    return encoder.uses_id_zero or framing.chosen(encoder, file).count > 0


def _has_token_files(data: str) -> bool:
    if documents.format_by_name(data) == documents.TOKENS:
        return True
    return documents.TOKENS in map(documents.format_by_name, discovery.find_corpus(data).files)


def needs_store(data: str, tokenizer: str) -> bool:
    """Says whether the data and the tokenizer need something that streaming cannot give.

    It is False for a store, and for what cannot be read: whoever opens that says what is wrong.
    """
    if data.startswith(hub.SCHEME):
        return True
    try:
        if data != inputs.DEMO and manifest.store_at(data):
            return False
        return _tokenizer_needs_store(data, tokenizer) or (
            data != inputs.DEMO and _has_token_files(data)
        )
    except ExpsError:
        return False


def streamed_data(earlier_input: Mapping[str, object]) -> str | None:
    """Takes the `input` of run.json, and returns the data's digest if that run streamed it."""
    digest = earlier_input.get("data")
    return digest if isinstance(digest, str) and not earlier_input.get("is_stored") else None


def to_prepare(
    corpora: Sequence[str], tokenizer: str, resets_at_documents: bool, streamed: str | None
) -> list[str]:
    """Returns the corpora that a run must first tokenize into a store.

    A run that has `streamed` its data goes on streaming it.
    """
    must = len(corpora) > 1 or resets_at_documents or tokenizer.endswith(".json")
    raw = (path for path in corpora if not inputs.store_of(path))
    return [path for path in raw if must or needs_store(path, inputs.T5 if streamed else tokenizer)]


def _is_whole(folder: str) -> bool:
    try:
        TokenStore(folder).check()
    except InputError:
        return False
    return True


def _progress_logger() -> prepare.Progress:
    said_at = time.monotonic()

    def tell(done: int, total: int, tokens: int) -> None:
        nonlocal said_at
        if time.monotonic() - said_at >= _SECONDS_BETWEEN_LINES:
            said_at = time.monotonic()
            _log.info("Tokenized %.0f%%: %s tokens.", 100 * done / max(total, 1), f"{tokens:,}")

    return tell


def _validation_beside(data: str) -> list[str]:
    """One training shard is validated on the files beside it, as it is when it is streamed."""
    with contextlib.suppress(InputError):  # preparing takes files of any name
        if documents.format_by_name(data) and not data.startswith(hub.SCHEME):
            found = discovery.find_corpus(data).validation
            return list(found.files) if isinstance(found, FileSplit) else []
    return []


def store_for(data: str, tokenizer: str, *, separators: bool = True, is_named: bool = True) -> str:
    """Returns the folder of a cached store of this data, and prepares it if it is not there yet.

    It stays in the cache for as long as this process lives. Without `separators`, documents get
    no BOS or EOS, whatever the tokenizer asks for. `is_named` says that the user chose that.
    """
    added = None if separators else False
    preparation = prepare.Preparation(
        prepare.Request(
            [data], tokenizer, validation=_validation_beside(data) or (), bos=added, eos=added
        )
    )
    if preparation.chats:
        raise raw_files.only_as_a_store(data)
    if not is_named:
        token_files.require_made_with((source.path for source in preparation.sources), tokenizer)
    contents = preparation.digest_of_contents()
    home = cache.held_folder("stores", contents[:32])
    # A validation set goes by the name of its store's folder, so each name of the data has a link.
    link = home / (re.sub(r"^\.|[*?]", "_", name_of(data)).strip("/") or "store")
    with filelock.FileLock(home / ".lock"):
        if not link.is_symlink():
            link.symlink_to(_STORE)
        if _is_whole(str(link)):
            _log.info("Using the token store that was prepared for %s: %s", data, link)
            return str(link)
        _log.info("Tokenizing %s once, into the token store %s", data, link)
        cache.trim("stores")
        preparation.write(str(home / _STORE), overwrite=True, progress=_progress_logger())
        if preparation.digest_of_contents() != contents:
            storage.at(home / _STORE).delete_tree()
            raise InputError(f"{data} changed while it was tokenized. Run this again.")
    cache.trim("stores")
    return str(link)
