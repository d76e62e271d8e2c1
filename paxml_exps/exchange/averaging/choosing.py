"""Which checkpoints the user's words stand for."""

from collections.abc import Sequence

from paxml_exps import storage
from paxml_exps.errors import InputError
from paxml_exps.formats import imported
from paxml_exps.formats.checkpoint_files import checkpoints_in, find_checkpoint, note_in


def _is_regular(checkpoint: storage.Address) -> bool:
    """A run's first checkpoint has learnt nothing, and one saved by time is there by chance."""
    note = note_in(checkpoint)
    return note is None or bool(note.batches and not note.is_timed)


def _newest(given: str, count: int | None) -> list[str]:
    _, checkpoint = find_checkpoint(given)
    if count is None or storage.at(given).name == checkpoint.name or imported.read(given):
        return [str(checkpoint)]
    every = checkpoints_in(checkpoint.parent).items()
    found = {step: str(path) for step, path in every if step and _is_regular(path)}
    if len(found) < count:
        steps = f", at step {', '.join(map(str, found))}" if found else ""
        raise InputError(
            f"{given} has {len(found)} checkpoint(s) beside its first and those saved by time"
            f"{steps}. Lower --last {count}, or train with a higher CHECKPOINT_MAX_TO_KEEP."
        )
    return list(found.values())[-count:]


def checkpoints(given: Sequence[str], last: int | None) -> list[str]:
    """A job folder stands for its newest checkpoint, or for its `last` ones."""
    if last is not None and (type(last) is not int or last < 1):
        raise InputError(f"--last takes a whole number above 0, not {last!r}.")
    by_content = dict[str, str]()
    for path in (path for each in given for path in _newest(each, last)):
        content = note.weights if (note := note_in(path)) else path
        if (earlier := by_content.get(content)) is not None:
            same = "is named twice" if earlier == path else f"has the same weights as {earlier}"
            raise InputError(f"{path} {same}, so it would count double. Leave out one of them.")
        by_content[content] = path
    if len(by_content) < 2:
        raise InputError(
            "An average takes at least two checkpoints. Name more, or pass --last N for the "
            "newest N of a run."
        )
    return list(by_content.values())
