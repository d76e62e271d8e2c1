"""The makeup of a start: from its Spec, and from the record of the run that it goes on with."""

import os
from collections.abc import Mapping
from typing import Any

from paxml_exps import storage, version
from paxml_exps.catalog.attributes import ATTRIBUTES, SOURCES_OF_WEIGHTS, Fact, source_of_weights
from paxml_exps.catalog.checks import effect
from paxml_exps.catalog.spec import ACCEPT, CODE, Spec, Trait
from paxml_exps.errors import InputError
from paxml_exps.formats import checkpoint_files, job_folder
from paxml_exps.formats.record import FirstWeights, Makeup, RunRecord

TASK, INPUT, PROGRAMS = "task", "input", "programs"  # the parts of a makeup's `code`
OF_THE_START = (*SOURCES_OF_WEIGHTS, "INITIAL_STEP", "NEW_WEIGHTS")  # they apply before step 1
OF_THE_BATCH = (
    *("PERCORE_BATCH_SIZE", "GRADIENT_ACCUMULATION_STEPS", "BATCH_TOKENS"),
    *("ICI_MESH_SHAPE", "DCN_MESH_SHAPE", "MESH_SHAPE"),
)
_NO_RECIPES = {Trait.CUSTOM, Trait.OWN_INPUT, Trait.PROTECTED}
_FREE_GROUPS = ("Mesh", "Pipeline", "Checkpoints", "Hosts", "Reporting")
_FREE_FACTS = {Fact.FREE, Fact.ARRANGEMENT, Fact.PATH}


def decides_result(name: str) -> bool:
    """Says whether the value of this attribute of ours decides a run's result.

    A path decides it only by what it holds.
    """
    if (row := ATTRIBUTES.get(name)) is None or name in (*OF_THE_START, *OF_THE_BATCH):
        return False
    return not (row.group in _FREE_GROUPS or row.facts & _FREE_FACTS or name == "DEFAULT_TOKENIZER")


def idle_among(spec: Spec, values: dict[str, object]) -> set[str]:
    """Returns the names of those values that the experiment would ignore."""
    return {str(found.attribute) for found in effect.idle(spec.overridden(values))} & set(values)


def without_own_code() -> dict[str, dict[str, str]]:
    return {part: {} for part in (TASK, INPUT, PROGRAMS)}


def of_spec(spec: Spec, **known: Any) -> Makeup:
    """`known` has the fields that it takes more than a Spec to tell."""
    code = spec.code if spec.has_own_code else without_own_code()
    stated = {n: s.origin for n, s in spec.settings.items() if s.by_user or s.origin == CODE}
    return Makeup(
        experiment=spec.path,
        attributes={name: value for name, value in spec.attributes.items() if name != ACCEPT},
        stated={name: origin for name, origin in stated.items() if name != ACCEPT},
        release=version.VERSION,
        recipes=sorted(trait.value for trait in spec.traits - _NO_RECIPES),
        code={part: dict(fields) for part, fields in (code or {}).items()},
        working_directory=os.getcwd(),
    ).replaced(**known)


def first_weights(given: str, step: int, checkpoint: storage.Address) -> FirstWeights:
    if (note := checkpoint_files.note_in(checkpoint)) is None:
        return FirstWeights(given, step)
    return FirstWeights(given, step, note.weights, note.run_id)


def parent_of(attributes: Mapping[str, object], working_directory: str = "") -> str | None:
    """Returns the checkpoint or folder that a run started from, as a path that holds from here."""
    initial = source_of_weights(attributes)
    if not initial or "://" in initial:
        return initial
    return os.path.join(working_directory, os.path.expanduser(initial))


def record_of(checkpoint: storage.Address) -> RunRecord | None:
    try:
        return job_folder.read_typed(storage.at(checkpoint).parent.parent)
    except storage.StorageError:
        raise
    except InputError:
        return None


def of_weights(step: int, checkpoint: storage.Address) -> Makeup | None:
    """Returns what the weights were trained as, or None if they come without a record."""
    record = record_of(checkpoint)
    return record and record.at(step)


def defaults_of(earlier: Makeup) -> dict[str, object]:
    """Returns the values that a run took from another release's classes, and that it keeps."""
    former = {name: row.formerly for name, row in ATTRIBUTES.items() if row.formerly is not ...}
    if earlier.stated is None:  # the record does not tell the user's values from the defaults
        return {name: earlier.attributes.get(name, value) for name, value in former.items()}
    unrecorded = {name: value for name, value in former.items() if name not in earlier.attributes}
    if earlier.release == version.VERSION:
        return unrecorded
    return unrecorded | {
        name: value
        for name, value in earlier.attributes.items()
        if name not in earlier.stated
        and (decides_result(name) or name in (*OF_THE_BATCH, "DEFAULT_TOKENIZER"))
    }


def values_to_keep(earlier: Makeup, spec: Spec) -> dict[str, object]:
    """Returns those of `defaults_of` that this release would change and the user has not set."""
    if earlier.stated is not None and earlier.experiment != spec.path:
        return {}  # another class has other values on purpose
    changed = {
        name: value
        for name, value in defaults_of(earlier).items()
        if (now := spec.settings.get(name))
        and now.declared
        and not (now.by_user or now.origin == CODE)
        and now.value != value
    }
    idle = idle_among(spec, changed) if changed else set()
    return {name: value for name, value in changed.items() if name not in idle}


def said_of_kept(kept: dict[str, object]) -> str:
    values = ", ".join(f"{name}={value}" for name, value in kept.items())
    return f"The run keeps the defaults of the release that began it: {values}."


def to_go_on_from(job_dir: storage.Address | None, parent: str | None) -> Makeup | None:
    """Returns the makeup of the run in that folder, or else of the parent of a new branch."""
    if job_dir and (record := job_folder.read_typed(job_dir)):
        return record
    return of_weights(*checkpoint_files.find_checkpoint(parent)) if parent else None


def descending(parent: Makeup, now: Makeup) -> Makeup:
    """Returns the makeup of a start that has taken over `values_to_keep`, which stay defaults."""
    defaults = defaults_of(parent)
    kept = {name for name, value in defaults.items() if now.attributes.get(name) == value}
    return now.replaced(
        stated={name: by for name, by in (now.stated or {}).items() if name not in kept},
        release=parent.release or "0.2.0" if kept else now.release,
    )


def resuming(earlier: Makeup, now: Makeup) -> Makeup:
    """Returns the makeup of a later start. What that start does not look at stays as it was."""
    at_first = {n: earlier.attributes[n] for n in OF_THE_START if n in earlier.attributes}
    return descending(earlier, now).replaced(
        attributes=now.attributes | at_first,
        first_weights=earlier.first_weights,
        validation=earlier.validation | now.validation,
        validation_contents=earlier.validation_contents | now.validation_contents,
    )
