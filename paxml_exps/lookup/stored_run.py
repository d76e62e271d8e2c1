"""Finding a job folder's checkpoint, and the experiment that made it."""

import contextlib
import dataclasses
import os
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from paxml_exps import notes, secrecy, storage
from paxml_exps.catalog import inputs, weights_meaning
from paxml_exps.catalog.attributes import ATTRIBUTES, Fact, names_with
from paxml_exps.catalog.attributes.budget import BUDGETS
from paxml_exps.catalog.budgets.following import POINTS
from paxml_exps.catalog.overrides import Data, Path
from paxml_exps.catalog.spec import Spec, Trait
from paxml_exps.errors import ExpsError, InputError
from paxml_exps.formats import imported, manifest
from paxml_exps.lookup import fine_tuning
from paxml_exps.lookup.entries import Catalog, Entry

if TYPE_CHECKING:
    from etils import epath

    from paxml_exps.formats.pins import Pinned
    from paxml_exps.formats.record import RunRecord

# The whole set is scored, whatever the run did, unless --set says otherwise.
_WHOLE_SET = {"EVAL_STEPS": -1, "EVAL_TIMEOUT_SECONDS": None}
_PATHS = [name for name in names_with(Fact.PATH) if ATTRIBUTES[name].group != "Checkpoints"]
_OF_DATA = ("DATA", "DATA_WEIGHTS", "TARGET_CORPUS")


@dataclasses.dataclass(frozen=True)
class StoredRun:
    entry: Entry
    step: int
    checkpoint: "epath.Path"
    tokenizer_digest: str | None
    tokenizer: str | None = None  # the job folder's own file, or one that the user gave
    pinned: "Pinned | None" = None  # which keeps the run from pruning the checkpoint meanwhile
    context: int | None = None  # of the first weights, where the run's own rows were shorter

    @property
    def job_dir(self) -> str:
        return str(self.checkpoint.parent.parent)

    @property
    def without_data(self) -> Entry:
        """Returns the experiment for work that needs the tokenizer, and none of the data."""
        if not self.tokenizer:
            return self.entry
        spec, changes = self.entry.spec, dict[str, str | None](TOKENIZER=self.tokenizer)
        corpora = inputs.chosen_corpora(spec.values, spec.overrides) if spec.reads_data else {}
        stored = filter(None, map(inputs.stored_tokenizer, corpora.values()))
        if self.tokenizer_digest and any(each.sha256 != self.tokenizer_digest for each in stored):
            changes |= dict.fromkeys(_OF_DATA)
        return dataclasses.replace(self.entry, overrides={**self.entry.overrides, **changes})

    @property
    def for_chats(self) -> Entry:
        """Returns `without_data`, with room for longer conversations than the run trained on."""
        entry, longer = self.without_data, {"MAX_SEQ_LEN": self.context} if self.context else {}
        return dataclasses.replace(entry, overrides={**entry.overrides, **longer})

    def digest_in_data(self) -> str | None:
        """Returns the digest of the run's tokenizer, in the form that the token store has."""
        forms = _two_forms(self.entry, self.tokenizer)
        return forms[1] if forms and forms[0] == self.tokenizer_digest else self.tokenizer_digest


def _two_forms(entry: Entry, tokenizer: str | None) -> tuple[str, str] | None:
    """Returns the digests of this tokenizer and the store's, if they are two forms of one."""
    spec = entry.spec
    data = inputs.chosen_inputs(spec.values, spec.overrides).data if spec.reads_data else None
    stored, file = inputs.stored_tokenizer(data), inputs.tokenizer_in_store(data)
    if not (stored and file and tokenizer and storage.at(tokenizer).stat()):
        return None
    if stored.sha256 == (digest := manifest.sha256_of(tokenizer)):
        return None
    from paxml_exps.data.store import encoders

    contents = (storage.at(each).read() for each in (tokenizer, file))
    return (digest, stored.sha256) if encoders.are_alike(*contents) else None


def _as_trained(record: "RunRecord | None", step: int) -> dict[str, Any]:
    """Returns a run's attributes, with the model as of that step and paths that hold from here."""
    if not record:
        return {}
    then = record.at(step).attributes
    trained = record.attributes | {n: then[n] for n in weights_meaning.NAMES if n in then}

    def from_here(value: object) -> object:
        path = os.path.join(record.working_directory, str(value))
        return path if value not in (None, *inputs.PIECES) and os.path.exists(path) else value

    for name in set(_PATHS) & set(trained):
        value = trained[name]
        if isinstance(value, list | dict):
            trained[name] = {key: from_here(path) for key, path in inputs.corpora_in(value).items()}
        else:
            trained[name] = from_here(value)
    return trained


def _decides_score(name: str) -> bool:
    return name in weights_meaning.NAMES or (
        name in ATTRIBUTES and ATTRIBUTES[name].group == "Data"
    )


def _is_stated(spec: Spec, name: str) -> bool:
    """Tells whether another class than the run's keeps its own value."""
    setting = spec.settings[name]
    if name in _PATHS:
        return setting.value is not None
    return setting.by_user or _decides_score(name)


def _from_record(
    spec: Spec, trained: Mapping[str, object], is_other_class: bool
) -> dict[str, object]:
    """Returns the overrides that turn today's class into the run's experiment.

    The record has what a budget became. It is taken as that, so that scoring can change the batch.
    """
    changes = spec.budget_written_out()
    now = spec.attributes | changes
    trained = {name: value for name, value in trained.items() if name not in BUDGETS}
    # Only as overrides do DATA and TOKENIZER come before the environment's.
    return changes | {
        name: value
        for name, value in trained.items()
        if (name in now or (name in POINTS and not is_other_class))
        and (secrecy.differ(now.get(name), value) or (name in inputs.VARIABLES and value))
        and not (is_other_class and _is_stated(spec, name))
    }


def _without_spare_inputs(entry: Entry, recorded: Collection[str], has_digest: bool) -> Entry:
    """run.json holds DATA and TOKENIZER as they were in effect, even if nobody set them."""
    spec, spare = entry.spec, set[str]()
    a = spec.values
    if not spec.has(Trait.C4) or (a.TRAIN_MIXTURE and a.EVAL_MIXTURE):
        is_default = entry.overrides.get("TOKENIZER") in inputs.PIECES
        spare.update(inputs.VARIABLES if is_default else ["DATA"])
    elif has_digest and inputs.store_of(inputs.chosen_inputs(a, spec.overrides).data):
        spare.add("TOKENIZER")  # a store has its own, which is held against the digest
    kept = {k: v for k, v in entry.overrides.items() if k not in spare or k not in recorded}
    return dataclasses.replace(entry, overrides=kept)


def _require_recorded_tokenizer(entry: Entry, given: str) -> None:
    path = entry.overrides.get("TOKENIZER")
    if path and path not in inputs.PIECES and "://" not in path and not os.path.exists(path):
        raise InputError(
            f"The run in {given} was trained with the tokenizer {path}, which is no longer there. "
            "Pass a copy as --tokenizer, or a token store that was made with it as --data."
        )


def _kept_copy(
    job_dir: storage.Address, trained: Mapping[str, object], digest: str | None
) -> str | None:
    """Returns the job folder's tokenizer, where it can stand in for the run's TOKENIZER."""
    from paxml_exps.formats import kept_tokenizer

    is_named = digest or trained.get("TOKENIZER") not in (None, *inputs.PIECES)
    if "TOKENIZER" not in trained or trained.get("TRAIN_MIXTURE") or not is_named:
        return None
    kept = kept_tokenizer.find(job_dir)
    return str(kept.file) if kept and digest in (kept.note.sha256, None) else None


def _is_copy(file: str | None, of: str) -> bool:
    if not file or file in inputs.PIECES or not storage.at(file).stat():
        return False
    return manifest.sha256_of(file) == manifest.sha256_of(of)


def _own_tokenizer(kept: str | None, given: str | None) -> str | None:
    """One that the user gives wins, unless it is a bare copy of the one that the folder has."""
    from paxml_exps.formats import kept_tokenizer

    if kept and given and _is_copy(given, kept) and not kept_tokenizer.companions_of(given):
        return kept
    return given or kept


def _entry(
    record: "RunRecord | None", name: str | type | None, modules: Sequence[str], given: str
) -> Entry:
    if not (wanted := name or (record and record.experiment)):
        raise InputError(f"{given} has no run.json to say what it is. Pass --experiment NAME.")
    try:
        return Catalog(modules).find(wanted)
    except InputError as problem:
        if name or modules:
            raise
        place = (record and record.working_directory) or "where it was trained"
        raise InputError(f"{problem}\nRun this from {place}, or pass --module.") from None


def _longer_context(record: "RunRecord | None") -> int | None:
    """Returns the context that an import of the run's first weights has, if that is longer."""
    if not (record and record.initial_positions):
        return None
    context = min(record.initial_positions, imported.LONGEST_SEQUENCE)
    return context if context > (record.input.seq_len or context) else None


def find_run(
    folder: str,
    step: int | None,
    name: str | type | None,
    tokenizer: Path | None,
    sets: Sequence[str],
    modules: Sequence[str],
    data: Data | None = None,
) -> StoredRun:
    from paxml_exps.formats import job_folder
    from paxml_exps.formats.pins import Pinned
    from paxml_exps.training import environment

    environment.keep_off_metadata_server(folder)
    pinned = Pinned(folder, step)
    step, checkpoint = pinned.step, pinned.checkpoint
    record = job_folder.read_typed(checkpoint.parent.parent)
    if record and record.imported:
        moved = imported.attributes(record, str(checkpoint.parent.parent))
        record = record.with_makeup(record.replaced(attributes=moved))
    entry = _entry(record, name, modules, folder)
    is_other_class = not record or record.experiment != entry.base.path
    then, digest = _as_trained(record, step), record.input.tokenizer if record else None
    if record and record.imported:
        kept = then["TOKENIZER"]
    elif kept := _kept_copy(checkpoint.parent.parent, then, digest):
        then["TOKENIZER"] = kept
    trained = _from_record(entry.base, then, is_other_class)
    given = entry.with_options(sets, data, tokenizer).overrides
    own = _own_tokenizer(kept if "TOKENIZER" in trained else None, given.get("TOKENIZER"))
    if "DATA" in given:  # the run's own weights and target are for its own corpora
        trained = {k: v for k, v in trained.items() if k not in _OF_DATA}
    trained = {key: value for key, value in trained.items() if key not in (*given, *_WHOLE_SET)}
    if incomplete := next((k for k, v in trained.items() if secrecy.is_withheld(v)), None):
        raise InputError(
            f"The run had {incomplete}={trained[incomplete]}, whose secret is not recorded. "
            f"Give all of it with --set {incomplete}=..."
        )
    whole = {n: v for n, v in _WHOLE_SET.items() if entry.base.attributes.get(n, v) != v}
    entry = dataclasses.replace(entry, overrides={**trained, **whole, **given})
    entry = _without_spare_inputs(entry, trained, bool(digest))
    if "TOKENIZER" in trained and entry.spec.reads_data:
        _require_recorded_tokenizer(entry, folder)
    taken = {k: v for k, v in trained.items() if k in entry.overrides and k not in _PATHS}
    if name and taken:
        listed = ", ".join(f"{key}={value}" for key, value in taken.items())
        notes.note(f"These come from run.json, not from {entry.base.name}: {listed}.")
    if record and record.imported:
        tuning = fine_tuning.Tuning({}, record.imported.positions, frozenset(given))
        chosen = fine_tuning.defaults(entry.spec, tuning)
        scoring = {name: chosen[name] for name in fine_tuning.OF_SCORING if name in chosen}
        entry = dataclasses.replace(entry, overrides={**entry.overrides, **scoring})
    context = None if "MAX_SEQ_LEN" in given else _longer_context(record)
    return StoredRun(entry, step, checkpoint, digest, own, pinned, context)


def entry_as_run(record: "RunRecord", modules: Sequence[str]) -> Entry:
    """Returns the experiment of a run's latest start, without its files and its secrets."""
    entry = _entry(record, None, modules, "")
    of_files = (*names_with(Fact.PATH), "DATA_WEIGHTS", "TARGET_CORPUS")
    attributes = {
        k: v for k, v in record.attributes.items() if not (k in of_files or secrecy.is_withheld(v))
    }
    return dataclasses.replace(entry, overrides=_from_record(entry.base, attributes, False))


def record_of_begun(job_dir: Path | None) -> "RunRecord | None":
    """Returns None unless the folder is within reach, and has a checkpoint to go on from."""
    from paxml_exps.formats import job_folder
    from paxml_exps.formats.checkpoint_files import CheckpointFiles

    with contextlib.suppress(ExpsError), storage.briefly():  # the run's conditions report it
        if job_dir and CheckpointFiles(folder := os.fspath(job_dir)).steps():
            return job_folder.read_typed(folder)
    return None


def _with_data_at(record: "RunRecord", step: int) -> "RunRecord":
    """Returns the record with the data that the run read then. The same data keeps its new path."""
    then = record.at(step)
    if (then.input.data, then.input.contents) != (record.input.data, record.input.contents):
        return record.with_makeup(then)
    shares = {name: then.attributes[name] for name in ["DATA_WEIGHTS"] if name in then.attributes}
    return record.with_makeup(record.replaced(attributes=record.attributes | shares))


def _of_parent(parent: str, job_dir: Path | None) -> tuple[dict[str, Any], str | None]:
    """Returns the parent's attributes, and its copy of the tokenizer.

    A branch that has begun knows itself what it read, whatever has become of its parent.
    """
    from paxml_exps.formats import job_folder
    from paxml_exps.formats.checkpoint_files import find_checkpoint

    if job_dir and (record := record_of_begun(job_dir)):
        folder, step = os.fspath(job_dir), record.step
    else:
        try:
            step, checkpoint = find_checkpoint(parent)
        except InputError:
            if not (job_dir and (record := job_folder.read_typed(folder := os.fspath(job_dir)))):
                raise
            step = record.step
        else:
            folder = str(checkpoint.parent.parent)
            if record := job_folder.read_typed(folder):
                record = _with_data_at(record, step)
    trained = _as_trained(record, step)
    return trained, _kept_copy(folder, trained, record.input.tokenizer if record else None)


def _for_raw_data(recorded: str | None, kept: str | None, data: str | None) -> str | None:
    """Returns the parent's TOKENIZER while that is unchanged, and otherwise the parent's copy."""
    if not kept or recorded in (inputs.T5, inputs.DEMO):
        return recorded
    if recorded == inputs.MLPERF:
        return recorded if any(_is_copy(f, kept) for f in inputs.mlperf_places(data)) else kept
    is_of_store = recorded and inputs.store_holding(recorded)
    return recorded if _is_copy(recorded, kept) and not is_of_store else kept


def _from_parent(spec: Spec, parent: str, job_dir: Path | None) -> Mapping[str, object]:
    chosen = inputs.chosen_inputs(spec.values, spec.overrides)
    if not chosen.data:
        trained, kept = _of_parent(parent, job_dir)
        if not trained.get("DATA"):
            return {}
        taken = {name: trained.get(name) for name in _OF_DATA}
        if not inputs.store_of(data := inputs.main_corpus(trained["DATA"])):
            taken["TOKENIZER"] = _for_raw_data(trained.get("TOKENIZER"), kept, data)
        return taken
    if not (inputs.store_of(chosen.data) or os.environ.get(inputs.VARIABLES["TOKENIZER"])):
        with contextlib.suppress(InputError):  # the parent may be only on the run's machines
            trained, kept = _of_parent(parent, job_dir)
            if kept and trained["TOKENIZER"] != chosen.tokenizer:
                return {"TOKENIZER": _for_raw_data(trained.get("TOKENIZER"), kept, chosen.data)}
    return {}


def with_parents_data(entry: Entry, job_dir: Path | None = None, *, fresh: bool = False) -> Entry:
    """A branch reads the data of its parent with the parent's tokenizer, unless it is given others.

    A run from an import leaves its tokenizer to a store that has the same one in another form.
    """
    spec, imports = entry.spec, entry.imported.get("TOKENIZER")
    if (
        isinstance(imports, str)
        and imports == entry.overrides.get("TOKENIZER")
        and _two_forms(entry, imports)
    ):
        return dataclasses.replace(entry, overrides={**entry.overrides, "TOKENIZER": None})
    if not ((parent := spec.attributes.get("BRANCH_FROM")) and spec.reads_data):
        return entry
    found = _from_parent(spec, parent, None if fresh else job_dir or spec.attributes.get("JOB_DIR"))
    if taken := {
        name: value for name, value in found.items() if value and not spec.attributes[name]
    }:
        notes.note(f"The branch takes {' and '.join(taken)} from its parent.")
    return dataclasses.replace(entry, overrides={**entry.overrides, **taken})
