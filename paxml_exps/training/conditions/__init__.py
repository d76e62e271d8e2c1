"""What a run needs of its files before it can start. None of this imports JAX.

A run asks each condition at the point where it may act on the answer: that of the tokenizer before
it prepares any data, and the others once it holds its job folder. A launcher asks them all at once.
"""

from collections.abc import Callable, Mapping
from typing import Any

from paxml_exps import storage
from paxml_exps.catalog import inputs
from paxml_exps.catalog.attributes import source_of_weights
from paxml_exps.catalog.spec import Spec
from paxml_exps.storage import job_folder
from paxml_exps.storage.location import MOVING
from paxml_exps.training.conditions import folder, tokenizer

Condition = Callable[[], object]  # raises InputError


def seen_here(job_dir: str) -> Callable[[str], bool]:
    """For a run that has this machine's files. Its job folder need not exist yet."""
    return lambda path: path == job_dir or storage.at(path).exists()


def of_a_run(
    spec: Spec,
    job_dir: str,
    *,
    global_batch: int | None,
    misfits: folder.Misfits,
    sees: Callable[[str], bool],
    fresh: bool = False,
) -> dict[str, Condition]:
    """Each by what it is about. One on a path that the caller never `sees` holds."""
    chosen = inputs.chosen_inputs(spec.values, spec.overrides) if spec.reads_data else None
    spec = spec.overridden({"TOKENIZER": chosen.tokenizer}) if chosen else spec  # as in run.json
    goes_on = False

    def sees_tokenizer() -> bool:
        return bool(chosen and (chosen.tokenizer in inputs.PIECES or sees(chosen.tokenizer)))

    def batches() -> Mapping[str, Any]:
        """Those of `input_facts` that are known without Pax."""
        known = {"global_batch": global_batch, "seq_len": spec.attributes.get("MAX_SEQ_LEN")}
        digest = tokenizer.digest_of(spec) if sees_tokenizer() else None
        return {**known, "tokenizer": digest} if digest else known

    def of_the_tokenizer() -> None:
        if sees_tokenizer():
            tokenizer.require_usable(spec)

    def of_the_job_folder() -> None:
        nonlocal goes_on
        if not sees(job_dir):
            goes_on = True  # for all that we know
        elif (storage.at(job_dir) / MOVING).stat():
            return  # the run first finishes an earlier --fresh, which leaves the folder empty
        elif fresh:
            job_folder.holds_run(job_dir)
        elif (found := folder.survey(storage.at(job_dir))).good:
            goes_on = True
            folder.require_same_run(spec, batches(), found, misfits)

    def of_the_initial_weights() -> None:
        if not goes_on and (initial := source_of_weights(spec.attributes)) and sees(initial):
            folder.require_initial(spec, batches(), misfits, job_dir if fresh else None)

    return {
        "The tokenizer": of_the_tokenizer,
        "The job folder": of_the_job_folder,
        "The initial checkpoint": of_the_initial_weights,
    }
