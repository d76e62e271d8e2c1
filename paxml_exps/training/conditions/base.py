"""The conditions on a run that only adds to its first weights, which are then its base."""

from paxml_exps import storage
from paxml_exps.catalog.checks import weights
from paxml_exps.catalog.spec import Spec
from paxml_exps.errors import InputError
from paxml_exps.formats import bases
from paxml_exps.formats.checkpoint_files import note_in


def require_named(spec: Spec) -> None:
    """Refuses a new run whose base, or whose reference for DPO, would be random."""
    for finding in weights.base(spec):
        raise InputError(finding.message)


def require_found(checkpoint: storage.Address, also: str | None = None) -> None:
    """A checkpoint in a bucket may have its base on a disk that only the run's machines see."""
    base = note.base if (note := note_in(checkpoint)) else None
    if base and ("://" in base.path or not storage.at(checkpoint).is_remote):
        bases.find(checkpoint, also)
