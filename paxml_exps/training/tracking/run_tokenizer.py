"""A run's tokenizer with all that belongs to it: gathering that, and keeping it in its folder."""

import contextlib
import dataclasses
import hashlib

from msgspec import UNSET

from paxml_exps import storage
from paxml_exps.catalog import inputs
from paxml_exps.catalog.corpora import chats
from paxml_exps.data import input_tokenizer
from paxml_exps.data.store import encoders
from paxml_exps.errors import ExpsError, InputError
from paxml_exps.experiment_protocol import Experiment
from paxml_exps.formats import chat_template, job_folder, kept_tokenizer
from paxml_exps.formats.checkpoint_files import find_checkpoint
from paxml_exps.formats.kept_tokenizer import ImportedModel, Separators
from paxml_exps.formats.record import RunRecord
from paxml_exps.provenance import makeup

_MOST_ANCESTORS = 20  # a folder may have been replaced by a run that started from it


@dataclasses.dataclass(frozen=True)
class TokenizerOrigin:
    """A run inherits this from the folders that its first weights came from."""

    tokenizer: storage.Location | None = None
    imported: ImportedModel | None = None
    unread: str | None = None  # the one of them that is gone


def origin_of(
    record: RunRecord | None,
    folder: storage.Location | None = None,
    ancestors: int = _MOST_ANCESTORS,
) -> TokenizerOrigin:
    """Looks for the nearest folder with a tokenizer, from the run's `folder` up its ancestors."""
    if record and (about := record.imported):
        model = ImportedModel(about.model_type, about.dtype)
        return TokenizerOrigin(folder and folder / about.tokenizer, model)
    if folder and (kept := kept_tokenizer.find(folder)):
        return TokenizerOrigin(kept.file, kept.note.imported, kept.note.unread)
    parent = makeup.parent_of(record.attributes, record.working_directory) if record else None
    return _origin_in(parent, ancestors)


def _origin_in(parent: str | None, ancestors: int = _MOST_ANCESTORS) -> TokenizerOrigin:
    if not (parent and ancestors):
        return TokenizerOrigin()
    try:
        folder = storage.at(find_checkpoint(parent)[1].parent.parent)
        record = job_folder.read_typed(folder)
    except InputError:
        return TokenizerOrigin(unread=parent)
    return origin_of(record, folder, ancestors - 1)


def _inherited(experiment: Experiment, record: RunRecord | None) -> TokenizerOrigin:
    """A run that is only starting has no record yet, so its attributes name its parent."""
    if record:
        return origin_of(record)
    return _origin_in(makeup.parent_of(experiment.spec().attributes))


def stores_separators(experiment: Experiment) -> Separators | None:
    """Returns the ids around the documents of the experiment's token store, if it can be read."""
    data = getattr(experiment.train_datasets()[0], "data", None)
    if not isinstance(data, str):
        data = inputs.main_corpus(experiment.spec().attributes.get("DATA"))
    if (store := inputs.whole_store(data)) is None:
        return None
    adds_bos, adds_eos = store.bos_before_documents, store.eos_after_documents
    if store.chats:  # which change nothing in how the model reads a plain text
        adds_bos, adds_eos = store.chats.bos_before_texts, store.chats.eos_after_texts
    return Separators(
        store.tokenizer.bos_id if adds_bos else None, store.tokenizer.eos_id, adds_eos
    )


def _separators(experiment: Experiment, record: RunRecord | None) -> Separators | None:
    """Works out the ids around documents for a folder that keeps no copy of its tokenizer.

    None leaves them to the tokenizer's own settings.
    """
    if record is None:
        return stores_separators(experiment) or Separators()
    if record.imported or (record.bos_id is UNSET and record.input.is_stored):
        return None  # the second is a store that an earlier release made of raw data
    found = stores_separators(experiment) or Separators()
    bos_id = found.bos_id if record.bos_id is UNSET else record.bos_id
    if isinstance(record.eos_id, int):
        return Separators(bos_id, record.eos_id, adds_eos=True)
    return Separators(bos_id, found.eos_id, found.adds_eos and record.eos_id is UNSET)


def _companions(file: str, content: bytes, origin: TokenizerOrigin) -> dict[str, bytes]:
    """Returns the files beside a tokenizer's, or the origin's if it has all of these and more."""
    own = kept_tokenizer.companions_of(file)
    theirs = origin.tokenizer and origin.tokenizer.read_if_present()
    if not (origin.tokenizer and theirs and encoders.are_alike(content, theirs)):
        return own
    whole = kept_tokenizer.companions_of(origin.tokenizer) | {origin.tokenizer.name: theirs}
    whole.pop(encoders.kind_of(content).file_name, None)
    return whole if own.items() <= whole.items() else own


def settings_of(
    experiment: Experiment, record: RunRecord | None, file: str, content: bytes
) -> tuple[dict[str, bytes], Separators | None]:
    """Returns the files of the experiment's tokenizer, and the ids around its documents.

    `record` is run.json, or None for a run that is only starting.
    """
    if record and (note := kept_tokenizer.note_beside(file, content)):
        return kept_tokenizer.companions_of(file), note.separators
    origin = _inherited(experiment, record)
    return _companions(file, content, origin), _separators(experiment, record)


def _file_of(experiment: Experiment) -> str | None:
    """An input of the user's own may name anything as its tokenizer, and trains all the same."""
    if input_tokenizer.is_of_ours(experiment.train_datasets()[0]):
        return input_tokenizer.tokenizer_file(experiment)
    with contextlib.suppress(ExpsError), storage.briefly():
        if file := input_tokenizer.tokenizer_file(experiment):
            encoders.load_encoder(file)
        return file
    return None


def keep(experiment: Experiment, earlier: RunRecord | None, folder: storage.Location) -> None:
    """Copies the tokenizer into `folder`, with the template of any chats that it trains on.

    A resumed run, with its `earlier` record, keeps its copy.
    """
    if (file := _file_of(experiment)) is None:
        return
    content = storage.at(file).read()
    name, digest = encoders.kind_of(content).file_name, hashlib.sha256(content).hexdigest()
    kept = None
    with contextlib.suppress(InputError):  # a damaged note is written anew
        kept = kept_tokenizer.noted(folder) if earlier else None
    before = kept.note if kept and kept.note.sha256 == digest else None
    if before and not before.unread and kept_tokenizer.find(folder):
        origin, companions = TokenizerOrigin(), dict[str, bytes]()
    else:
        origin = _inherited(experiment, earlier)
        companions = _companions(file, content, origin)
    if before:
        origin = TokenizerOrigin(
            None, before.imported or origin.imported, before.unread and origin.unread
        )
    separators = stores_separators(experiment) or Separators()
    note = kept_tokenizer.Note(name, digest, separators, origin.imported, origin.unread)
    replaces = not earlier or bool(kept and not before)
    kept_tokenizer.keep(folder, note, content, companions, replaces=replaces)
    if stores := chats.stores_of(experiment.spec()):  # which all have one template
        chat_template.keep(folder, next(iter(stores.values())))
