"""The conditions on a run that only adds to its first weights, which are then its base."""

from paxml_exps import storage
from paxml_exps.catalog.checks import weights
from paxml_exps.catalog.layers import table
from paxml_exps.catalog.spec import Spec
from paxml_exps.errors import InputError
from paxml_exps.formats import bases
from paxml_exps.formats.checkpoint_files import note_in
from paxml_exps.formats.record import Makeup


def require_named(spec: Spec) -> None:
    """Refuses a new run whose base, or whose reference for DPO, would be random."""
    for finding in weights.base(spec):
        raise InputError(finding.message)


def require_same_adapters(spec: Spec, before: Makeup | None, checkpoint: storage.Address) -> None:
    """Refuses first weights whose adapters would be lost, unless NEW_WEIGHTS asks for that."""
    theirs = before.attributes if before else {}
    if spec.attributes.get("NEW_WEIGHTS"):
        return
    for kind in table.KINDS.values():
        rank = kind.NEEDS_BASE and theirs.get(kind.NEEDS_BASE)
        if rank and rank != spec.attributes.get(kind.NEEDS_BASE or ""):
            values = ", ".join(f"{name}={theirs[name]}" for name in kind.rows() if theirs.get(name))
            raise InputError(
                f"What {checkpoint} has learnt is in adapters of rank {rank}. To train them "
                f"further, set {values}. For another rank or none, first merge them with "
                "`paxml-exps hf export`, and import the result."
            )


def require_found(checkpoint: storage.Address, also: str | None = None) -> None:
    """A checkpoint in a bucket may have its base on a disk that only the run's machines see."""
    base = note.base if (note := note_in(checkpoint)) else None
    if base and ("://" in base.path or not storage.at(checkpoint).is_remote):
        bases.find(checkpoint, also)
