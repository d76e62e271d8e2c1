"""The checkpoints of an average, and the conditions under which they are of one model."""

import dataclasses
import functools
import logging

from etils import epath

from paxml_exps import storage
from paxml_exps.catalog.attributes import Fact, names_with
from paxml_exps.data.store import encoders
from paxml_exps.exchange.hf.adapters.merging import WITHOUT_LORA, is_adapter
from paxml_exps.experiment_protocol import Experiment
from paxml_exps.formats import chat_template, job_folder
from paxml_exps.formats.record import Makeup, RunRecord
from paxml_exps.provenance import makeup, new_weights, refusals
from paxml_exps.provenance.comparison import Kind, changed_attributes
from paxml_exps.training.checkpoints import carrying
from paxml_exps.training.conditions.weights import of_the_model

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Source:
    experiment: Experiment
    step: int
    checkpoint: epath.Path
    tokenizer: str | None  # the file, if its folder has one

    @property
    def job_dir(self) -> storage.Location:
        return storage.at(self.checkpoint.parent.parent)

    @functools.cached_property
    def record(self) -> RunRecord | None:
        return job_folder.read_typed(self.job_dir)

    @functools.cached_property
    def made_of(self) -> Makeup:
        """Adapters are left out, since they are merged into the weights first."""
        found = self.record.at(self.step) if self.record else makeup.of_spec(self.experiment.spec())
        return found.replaced(attributes=found.attributes | WITHOUT_LORA)

    @functools.cached_property
    def _stored(self) -> dict[str, carrying.Array]:
        return carrying.stored_arrays(self.checkpoint)

    @property
    def has_adapters(self) -> bool:
        return any(map(is_adapter, self._stored))

    @property
    def arrays(self) -> list[carrying.Array]:
        return [array for path, array in self._stored.items() if not is_adapter(path)]

    @property
    def forms(self) -> new_weights.Forms:
        """Neither the type of a weight nor the way in which layers are stacked matters."""
        return {p: a.form._replace(dtype="") for a in self.arrays for p in a.places}


def _other_shapes(there: Source, here: Source) -> list[str]:
    theirs, ours = there.forms, here.forms
    if not (theirs and ours) or theirs == ours:  # Pax's oldest checkpoints describe no weights
        return []
    changed = changed_attributes(there.made_of.attributes, here.made_of.attributes)
    causes = (name for name in names_with(Fact.SHAPES) if name in changed)
    places = [place for place in {*theirs, *ours} if theirs.get(place) != ours.get(place)]
    return [
        *(f"{name}: {changed[name][0]} there, {changed[name][1]} here" for name in causes),
        *new_weights.differing(places, theirs, ours),
    ]


def _have_one_tokenizer(there: Source, here: Source) -> bool:
    """Tells whether two files with different digests are forms of one tokenizer."""
    files = there.tokenizer, here.tokenizer
    theirs, ours = (storage.at(file).read_if_present() if file else None for file in files)
    return bool(theirs and ours and encoders.are_alike(theirs, ours))


def _other_maths(there: Source, here: Source) -> list[str]:
    return [
        str(each)
        for each in of_the_model(there.made_of, here.made_of)
        if not (each.kind is Kind.TOKENIZER and _have_one_tokenizer(there, here))
    ]


def require_one_model(source: Source, pattern: Source) -> None:
    """The average takes its settings and its tokenizer from `pattern`."""
    both = f"{source.checkpoint} (there) and {pattern.checkpoint} (here)"
    advice = "Average only checkpoints of one model."
    if lines := _other_shapes(source, pattern):
        raise refusals.refusal(f"{both} have different weights", lines, advice)
    if lines := _other_maths(source, pattern):
        head = f"The weights of {both} have the same shapes, but not the same meaning"
        raise refusals.refusal(head, lines, advice)
    if (source.made_of.input.tokenizer is None) != (pattern.made_of.input.tokenizer is None):
        _log.warning("Only one of %s records its tokenizer. Make sure that it is the same.", both)
    theirs, ours = (chat_template.Settings.of_job(s.job_dir).sources() for s in (source, pattern))
    if theirs and theirs != ours:
        _log.warning("The chat templates of %s differ. The average has that of the second.", both)
