"""The condition on TRAIN_TOKENS, which counts every step from 0 at today's batch."""

from etils import epath

from paxml_exps.catalog.attributes.budget import TRAIN_TOKENS, tokens_in
from paxml_exps.catalog.spec import STEPS, Spec
from paxml_exps.errors import InputError
from paxml_exps.formats.record import Makeup
from paxml_exps.provenance import makeup


def require_countable(spec: Spec, now: Makeup, step: int, checkpoint: epath.Path) -> None:
    """Refuses a budget if any of the steps that led to the checkpoint had another batch."""
    if STEPS not in spec.derivation.values:
        return
    earlier = makeup.record_of(checkpoint)
    done, a_step = earlier and earlier.tokens_at(step), now.tokens_of_a_step
    if done and a_step and done != step * a_step:
        left = (tokens_in(spec.values.TRAIN_TOKENS) or 0) - done
        raise InputError(
            f"{TRAIN_TOKENS} counts all steps at {a_step:,} tokens, but the first {step:,} had "
            f"{done:,} in all. Keep one batch throughout, or give the length as --steps "
            f"{step + max(round(left / a_step), 1)}, with the schedule in steps and "
            f"{TRAIN_TOKENS}=None."
        )


def is_changed(earlier: Makeup, now: Makeup) -> bool:
    there, here = (
        (tokens_in(each.attributes.get(TRAIN_TOKENS)), each.tokens_of_a_step)
        for each in (earlier, now)
    )
    return there != here
