"""Job folders with made-up losses, for what sweeps and reports decide without Pax."""

import math

from helpers import SPECS

from paxml_exps.training.tracking.job_tracker import JobFolder
from paxml_exps.training.tracking.trackers import RunState, Summary, Validation

TINY = SPECS["C4SpmdGpt3Tiny"]


def write_run(folder, loss_at, spec=TINY, first=0, tokenizer="t", data="v", text=None, **settings):
    """What a run records from step `first` on. It diverges where `loss_at(step)` is not finite.

    `text` has the bytes and the checksum of what its validations score.
    """
    spec = spec.overridden(settings)
    steps = spec.attributes["NUM_TRAIN_STEPS"]
    told = {"global_batch": 4, "seq_len": spec.attributes["MAX_SEQ_LEN"], "tokenizer": tokenizer}
    facts = {"run_id": "a", "input": told, "validation": {"C4Validation": data}}
    tracker = JobFolder(folder, spec, facts)
    tracker.start(first, steps)
    for step in sorted({*range(first + 1, steps, math.ceil(steps / 20)), steps}):
        rate = spec.attributes["LEARNING_RATE"] * (1 - 0.9 * step / steps)
        tracker.summary(Summary(step, loss_at(step), rate, 5.0, 0.5 + 1 / step))
        if not math.isfinite(loss_at(step)):
            tracker.finish(RunState.DIVERGED, step)
            return folder
        if step % 4 == 2 or step == steps:
            of_bytes = (loss_at(step) * 7 / text[0] / math.log(2), *text) if text else ()
            tracker.validation(Validation(step, loss_at(step), 7, "C4Validation", True, *of_bytes))
    tracker.finish(RunState.FINISHED, steps)
    return folder
