"""The model that a run's adapters belong on, and the weights that have changed since."""

import dataclasses
import logging
import os
import shlex
from collections.abc import Collection, Iterable, Mapping

from etils import epath

from paxml_exps import storage
from paxml_exps.catalog.attributes import ATTRIBUTES, Fact
from paxml_exps.catalog.layers import patterns
from paxml_exps.errors import InputError
from paxml_exps.exchange.hf.adapters.merging import WITHOUT_LORA
from paxml_exps.exchange.hf.adapters.targets import layer_of
from paxml_exps.exchange.hf.decoder import Decoder
from paxml_exps.formats import bases, job_folder
from paxml_exps.formats.checkpoint_files import find_checkpoint, step_of
from paxml_exps.formats.record import RunRecord
from paxml_exps.provenance import makeup

_log = logging.getLogger(__name__)

_MERGE = "Export it without --adapter, as a whole model."
_MOST_ANCESTORS = 100


def _trained_by(record: RunRecord, weights: Iterable[str]) -> set[str]:
    given = record.attributes.get("TRAINED_WEIGHTS")
    trained = patterns.listed(given if isinstance(given, str | list) else None)
    return {name for name in weights if patterns.any_matches(trained, *layer_of(name)[::-1])}


def _stated(decoder: Decoder, attributes: Mapping[str, object]) -> Decoder:
    """Returns the model that these attributes give on the decoder's recipe, without adapters."""
    of_model = {n for n, row in ATTRIBUTES.items() if row.is_optional and row.group == "Model"}
    names = of_model.union(decoder.attributes).difference(WITHOUT_LORA)
    positions = dict.fromkeys(("MAX_SEQ_LEN", "TRAINABLE_PE_MAX_SEQ_LEN"), decoder.positions)
    return Decoder.of(
        decoder.recipe, {n: v for n, v in attributes.items() if n in names} | positions
    )


@dataclasses.dataclass(frozen=True)
class Origin:
    """Attributes:
    checkpoint: The nearest ancestor that is an import, or a run without adapters.
    record: That ancestor's run.json, if it has one.
    changed: The weights that may differ from those of the model which the adapter is loaded on.
    """

    checkpoint: epath.Path
    record: RunRecord | None
    changed: frozenset[str]

    def require_same_model(
        self, decoder: Decoder, kind: str, attributes: Mapping[str, object]
    ) -> None:
        """An adapter has no config.json, so the base's must describe the run's model too."""
        if self.record is None:
            return
        if (about := self.record.imported) and about.model_type != kind:
            raise InputError(f"The run is a {kind}, and its base a {about.model_type}. {_MERGE}")
        ours, theirs = (_stated(decoder, each) for each in (attributes, self.record.attributes))
        for name in {**ours.attributes, **theirs.attributes}:
            here, there = getattr(ours.values, name), getattr(theirs.values, name)
            if here != there and Fact.SAME_SCORES not in ATTRIBUTES[name].facts:
                raise InputError(
                    f"The run has {name}={here!r} and its base {there!r}, which an adapter cannot "
                    f"change. {_MERGE}"
                )

    def name(self) -> tuple[str | None, str | None]:
        """Returns the base's name and revision, or else says how to get the base."""
        about = self.record.imported if self.record else None
        if self.record and about and about.model and not about.part_of:
            folder = os.path.join(self.record.working_directory or "", about.model)
            return os.path.abspath(folder) if os.path.exists(
                folder
            ) else about.model, about.revision
        job = shlex.quote(str(self.checkpoint.parent.parent))
        if about and about.adapter:
            source = f"the text part of {about.model}. Import that model by itself and export it"
        else:
            step = step_of(self.checkpoint.name)
            source = f"what `paxml-exps hf export {job} --step {step} --dtype float32` writes"
        _log.warning("The adapter names no base. It belongs on %s.", source)
        return None, None


def find(checkpoint: epath.Path, weights: Collection[str], outside_base: Iterable[str]) -> Origin:
    """`outside_base` has the weights that the checkpoint does not leave to a base, if it has one.

    A run that has stacked its layers anew holds all of them. Its record says which weights trained.
    """
    changed: set[str] = set()
    if base := bases.find(checkpoint):
        own = job_folder.read_typed(storage.at(checkpoint.parent.parent))
        checkpoint, changed = base, set(outside_base)
        in_layers = {name for name in weights if name[0].isdigit()}
        if own and in_layers <= changed:
            changed -= in_layers - _trained_by(own, in_layers)
    for hops in range(_MOST_ANCESTORS):
        record = job_folder.read_typed(storage.at(checkpoint.parent.parent))
        if record and record.imported:
            return Origin(checkpoint, record, frozenset(changed.union(record.imported.replaced)))
        if not (record and record.attributes.get("LORA_RANK")):
            if base or hops:
                return Origin(checkpoint, record, frozenset(changed))
            break
        changed |= _trained_by(record, weights)
        if not (parent := makeup.parent_of(record.attributes, record.working_directory)):
            break
        try:
            checkpoint = find_checkpoint(parent)[1]
        except InputError:
            break
    raise InputError(
        f"The weights that {checkpoint} started from cannot be found, so it is unknown what its "
        f"adapters belong on. {_MERGE}"
    )
