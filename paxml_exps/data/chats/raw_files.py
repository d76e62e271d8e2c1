"""Telling files of chats from files of text, by their first row."""

import contextlib
from collections.abc import Sequence

from paxml_exps import storage
from paxml_exps.data.chats import conversations
from paxml_exps.data.readers import documents
from paxml_exps.data.readers.corpus import prepare_command
from paxml_exps.errors import InputError

_FILES_LOOKED_AT = 4  # since the first ones may be empty


def first_chat(files: Sequence[str]) -> documents.Row | None:
    """Returns the first row, if it has the keys of a chat. Reading reports any faults later."""
    for path in files[:_FILES_LOOKED_AT]:
        try:
            with contextlib.closing(documents.read_rows(path)) as rows:
                if row := next(rows, None):
                    return row if conversations.is_chat(row.fields) else None
        except storage.StorageError:
            raise
        except InputError:
            break
    return None


def only_as_a_store(data: str) -> InputError:
    return InputError(
        f"{data} holds chats, which a run takes only as a store, so that they can be checked "
        f"first: `{prepare_command(data, 'MODEL_FOLDER')}`, then --data STORE."
    )


def require_text(data: str, files: Sequence[str]) -> None:
    """It leaves TFRecord to the run, as only TensorFlow reads that."""
    kinds = documents.JSON, documents.PARQUET, documents.ARROW, documents.CSV, documents.TSV
    row = first_chat([file for file in files if documents.format_by_name(file) in kinds])
    if row and documents.Reading().field not in row.fields:
        raise only_as_a_store(data)
