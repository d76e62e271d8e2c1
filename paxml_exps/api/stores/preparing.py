"""Tokenizing a corpus into a token store."""

import contextlib
import dataclasses
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence

import msgspec

from paxml_exps import notes
from paxml_exps.api.arguments import require_choice, require_range, several
from paxml_exps.api.results import with_notes
from paxml_exps.api.stores.inspecting import Store
from paxml_exps.catalog.inputs import VARIABLES
from paxml_exps.catalog.overrides import Path
from paxml_exps.errors import InputError
from paxml_exps.training import environment

TEXT_UNITS = ("line", "paragraph", "file")
TOKEN_TYPES = ("uint8", "uint16", "int16", "uint32", "int32", "uint64", "int64")
MOST_WORKERS, MOST_THREADS = 16384, 1024


@contextlib.contextmanager
def _logged_warnings() -> Iterator[list[str]]:
    warnings, logger = list[str](), logging.getLogger("paxml_exps")

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            warnings.append(record.getMessage())

    logger.addHandler(handler := Collector(logging.WARNING))
    try:
        yield warnings
    finally:
        logger.removeHandler(handler)


@with_notes
def prepare_data(
    *paths: Path,
    out: Path,
    tokenizer: Path | None = None,
    train_tokenizer: int | None = None,
    validation: Path | Sequence[Path] = (),
    validation_share: float = 0.0,
    bos: bool | None = None,
    eos: bool | None = None,
    bos_token: str | None = None,
    eos_token: str | None = None,
    text_field: str = "text",
    text_unit: str = "line",
    token_type: str | None = None,
    chats: bool = False,
    chat_template: Path | None = None,
    max_length: int | None = None,
    skip_refused: bool = False,
    workers: int | None = None,
    threads: int | None = None,
    ray: str | None = None,
    overwrite: bool = False,
    progress: Callable[[int, int, int], None] = lambda *_: None,
) -> Store:
    """Writes a store, or finishes one that was begun with the same arguments.

    `progress` takes the bytes read, the bytes in all, and the tokens written.
    """
    from paxml_exps.data.chats.preparing import ChatOptions
    from paxml_exps.data.readers import documents
    from paxml_exps.data.store import prepare, store_report

    if not paths:
        raise InputError("Name at least one file, folder or pattern to tokenize.")
    require_range("train_tokenizer", train_tokenizer, 1)
    require_range("max_length", max_length, 1)
    require_range("workers", workers, 1, MOST_WORKERS)
    require_range("threads", threads, 1, MOST_THREADS)
    require_choice("text_unit", text_unit, TEXT_UNITS)
    require_choice("token_type", token_type, TOKEN_TYPES)
    if not 0 <= validation_share < 1:
        raise InputError(f"The share for validation is from 0 to below 1, not {validation_share}.")
    if not train_tokenizer:
        tokenizer = tokenizer or os.environ.get(VARIABLES["TOKENIZER"])
    if bool(tokenizer) == bool(train_tokenizer):
        raise InputError("Give either --tokenizer FILE (or t5), or --train-tokenizer PIECES.")
    request = prepare.Request(
        paths=several(paths),
        tokenizer=os.fspath(tokenizer) if tokenizer else None,
        train_tokenizer=train_tokenizer,
        validation=several(validation),
        validation_share=float(validation_share),
        bos=bos,
        eos=eos,
        bos_token=bos_token,
        eos_token=eos_token,
        reading=documents.Reading(text_field, text_unit, token_type=token_type),
        chats=ChatOptions(
            chats, os.fspath(chat_template) if chat_template else None, max_length, skip_refused
        ),
    )
    environment.keep_off_metadata_server(
        out, *request.paths, *request.validation, request.tokenizer
    )
    for variable, quiet in {"TF_CPP_MIN_LOG_LEVEL": "3", "TF_ENABLE_ONEDNN_OPTS": "0"}.items():
        os.environ.setdefault(variable, quiet)  # for TFRecord
    with _logged_warnings() as warnings, contextlib.redirect_stdout(sys.stderr):  # Ray prints news
        written = prepare.prepare(
            request,
            os.fspath(out),
            workers=workers,
            threads=threads,
            ray=ray,
            overwrite=overwrite,
            progress=progress,
        )
    store = msgspec.convert(store_report.counts(written), Store)
    if store.chats and (left_out := store.train.empty_texts + store.validation.empty_texts):
        causes = ["have a blank answer", *[f"are over {max_length} tokens"] * bool(max_length)]
        causes += ["were refused"] * skip_refused
        notes.note(f"{left_out:,} row(s) were left out, since they {' or '.join(causes)}.")
    if not store.validation.documents:
        result = "cannot validate" if store.chats else "needs --set EVAL_INTERVAL_STEPS=0"
        notes.note(
            f"The store has no validation data, so a run {result}. "
            "--validation PATH or --validation-share 0.01 would add some."
        )
    return dataclasses.replace(store, notes=tuple(warnings))
