"""The step at which a run begins."""

from paxml_exps.catalog import mlperf
from paxml_exps.catalog.mesh import global_batch
from paxml_exps.catalog.spec import Spec, Trait
from paxml_exps.errors import ExpsError


def stated_step(spec: Spec) -> int | None:
    """None for the checkpoint's own, or 0 for weights alone."""
    a = spec.values
    if a.INITIAL_STEP is None and a.INITIAL_CHECKPOINT and spec.has(Trait.MLPERF):
        return (batch := global_batch(a)) and mlperf.start_step(batch)
    return a.INITIAL_STEP


def first_step(spec: Spec) -> int | None:
    """None if a checkpoint decides it that is out of reach."""
    a = spec.values
    has_weights = a.INITIAL_CHECKPOINT or a.INITIAL_WEIGHTS
    if has_weights and (step := stated_step(spec)) is not None:
        return step
    if not (path := a.BRANCH_FROM or a.INITIAL_CHECKPOINT):
        return 0
    from paxml_exps import storage
    from paxml_exps.formats.checkpoint_files import find_checkpoint

    try:
        with storage.briefly():
            return find_checkpoint(path)[0]
    except ExpsError:
        return None
