"""The conditions on a checkpoint that a new run starts from, or that a command reads."""

import logging
import os
from collections.abc import Sequence

from etils import epath

from paxml_exps import storage
from paxml_exps.catalog import inputs
from paxml_exps.catalog.spec import OVERRIDE, STEPS, Spec
from paxml_exps.catalog.starting import stated_step
from paxml_exps.errors import InputError
from paxml_exps.formats import imported, job_folder, kept_tokenizer
from paxml_exps.formats.record import Makeup
from paxml_exps.provenance import makeup, refusals
from paxml_exps.provenance.comparison import Difference, Kind, changed_attributes, differences
from paxml_exps.provenance.new_weights import NewWeights
from paxml_exps.training.conditions import base, budget, end_tokens
from paxml_exps.training.conditions.folder import Misfits, with_host_count

_log = logging.getLogger(__name__)


def require_fit(name: str, checkpoint: epath.Path, lines: Sequence[str]) -> None:
    if lines:
        head = f"The weights in {checkpoint} do not fit {name}"
        raise refusals.refusal(head, lines, "Use the attributes that it was trained with.")


def of_the_model(before: Makeup | None, now: Makeup) -> list[Difference]:
    return [each for each in differences(before, now) if each.is_of_the_model] if before else []


def require_same_model(spec: Spec, checkpoint: epath.Path, found: Sequence[Difference]) -> None:
    """`found` is how the experiment differs from the model that the weights were trained as."""
    head = f"The weights in {checkpoint} were trained as another model"
    if found and not refusals.is_accepted(spec, head, found):
        advice = "They would compute something else here, so use what they were trained with."
        raise refusals.refusal(head, found, advice, refusals.TO_ACCEPT)


def _is_alike(checkpoint: epath.Path, now: Makeup) -> bool:
    """Tells whether the run's tokenizer is that of the weights, in another file's form."""
    from paxml_exps.data.store import encoders  # whose libraries most launches do not need

    folder, ours = storage.at(checkpoint.parent.parent), now.attributes.get("TOKENIZER")
    record, kept = job_folder.read_typed(folder), kept_tokenizer.find(folder)
    about = record.imported if record else None
    theirs = folder / about.tokenizer if about else kept.file if kept else None
    files = (theirs, storage.at(ours) if ours else None)
    there, here = (file.read_if_present() if file else None for file in files)
    return bool(there and here and encoders.are_alike(there, here))


def _corpora(made_of: Makeup) -> list[str]:
    paths = inputs.corpora_in(made_of.attributes.get("DATA")).values()
    return [os.path.realpath(os.path.join(made_of.working_directory, path)) for path in paths]


def _is_meant(found: Difference, parent: Makeup, now: Makeup) -> bool:
    """A branch is there to change something, but only what its flags or a class of its own say."""
    if found.is_idle or found.is_of_the_model:
        return found.is_idle
    is_other_class = parent.experiment != now.experiment
    if found.kind in (Kind.CLASS, Kind.CODE) and is_other_class:
        return True
    changed, stated = changed_attributes(parent.attributes, now.attributes), now.stated or {}
    changed.pop("TOKENIZER", None)
    if _corpora(parent) == _corpora(now):
        changed.pop("DATA", None)
    return any(
        name in stated
        and (stated[name] == OVERRIDE or is_other_class)
        and (name in changed or found.subject == name)
        for name in found.attributes
    )


def _require_branch(
    spec: Spec, now: Makeup, step: int, checkpoint: epath.Path, job_dir: storage.Address
) -> None:
    given = spec.values.BRANCH_FROM
    if (record := job_folder.read_typed(checkpoint.parent.parent)) and record.has_only_weights:
        raise InputError(f"{given} holds no run to go on with. {imported.how_to_train(given)}")
    if (parent := makeup.of_weights(step, checkpoint)) is None:
        return
    parent = with_host_count(parent, checkpoint).replaced(first_weights=None)
    found = differences(parent, now, spec)
    if never := [each.subject for each in found if each.kind in (Kind.OPTIMIZER, Kind.TOKENIZER)]:
        raise InputError(
            f"A branch cannot change {' or '.join(never)} of {given}. Use its settings, or start "
            "a new run from its weights with INITIAL_WEIGHTS."
        )
    budget.require_countable(spec, now, step, checkpoint)
    meant = [each for each in found if _is_meant(each, parent, now)]
    others, head = (
        [each for each in found if each not in meant],
        f"This branch differs from {given}",
    )
    if others and not refusals.is_accepted(spec, head, others):
        way_back = refusals.way_back(others, parent, spec, job_dir)
        raise refusals.refusal(head, others, way_back, refusals.TO_ACCEPT)
    if said := [
        f"{each.subject} from {each.there} to {each.here}" for each in meant if not each.is_idle
    ]:
        _log.warning("This branch changes %s.", ", ".join(said))


def _require_steps_left(spec: Spec, step: int, last_step: int | None) -> None:
    a, stated = spec.values, stated_step(spec)
    first = stated if stated is not None else 0 if a.INITIAL_WEIGHTS else step
    if last_step is not None and first and first + (not a.EVAL_AT_START) > last_step:
        raise InputError(
            f"The run would start at step {first:,} and end at {last_step:,}. Steps count from "
            f"0: for {last_step:,} more, use --steps {first + last_step}, or {STEPS}."
        )


def require_weights(
    spec: Spec, now: Makeup, found: tuple[int, epath.Path], misfits: Misfits
) -> None:
    """Refuses weights that do not fit the model, or that would compute something else in it."""
    checkpoint, carries = found[1], not spec.values.INITIAL_CHECKPOINT
    base.require_same_adapters(spec, before := makeup.of_weights(*found), checkpoint)
    require_fit(spec.name, checkpoint, misfits(checkpoint, carries=carries))
    other = of_the_model(before, now)
    other = [d for d in other if not (d.kind is Kind.TOKENIZER and _is_alike(checkpoint, now))]
    if carries and NewWeights.of(spec).named:  # whose layers are new on purpose
        other = [d for d in other if not d.is_new_layer]
    require_same_model(spec, checkpoint, other)


def require_start_from(
    spec: Spec,
    now: Makeup,
    found: tuple[int, epath.Path],
    job_dir: storage.Address,
    *,
    misfits: Misfits,
    last_step: int | None,
    fresh: bool,
) -> None:
    """Refuses the checkpoint that a new run has `found`, unless the run can start from it."""
    step, checkpoint = found
    if fresh and epath.Path(str(job_dir)) in checkpoint.parents:
        raise InputError(f"--fresh would move {checkpoint} aside. Use another job folder.")
    if spec.values.BRANCH_FROM:
        require_fit(spec.name, checkpoint, misfits(checkpoint))
        _require_branch(spec, now, step, checkpoint, job_dir)
    else:
        require_weights(spec, now, found, misfits)
        if spec.values.INITIAL_CHECKPOINT:
            budget.require_countable(spec, now, step, checkpoint)
    _require_steps_left(spec, step, last_step)
    base.require_found(checkpoint)
    end_tokens.require_learnable(spec, checkpoint)
