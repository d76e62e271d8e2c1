"""Deciding what a start's reference is, and getting its scores before the first step."""

from collections.abc import Sequence

from etils import epath
from paxml import tasks_lib
from paxml.train_states import TrainState
from praxis import pax_fiddle

from paxml_exps.errors import InputError
from paxml_exps.formats.checkpoint_files import CheckpointRecord, Reference
from paxml_exps.training.preferences.gaps import Scorer
from paxml_exps.training.preferences.reference import ReferenceScores, reference_of
from paxml_exps.training.starting.claiming import FolderClaim


class RunOnPairs:
    def __init__(
        self,
        claim: FolderClaim,
        task: tasks_lib.SingleTask,
        inputs: Sequence[pax_fiddle.Config],
        scorer: Scorer,
    ) -> None:
        self._claim, self._task, self._inputs, self._scorer = claim, task, inputs, scorer
        self._scores: ReferenceScores | None = None

    def _covered(self, reference: Reference, state: TrainState | None = None) -> ReferenceScores:
        if not (self._scores and self._scores.reference == reference):
            parents = [epath.Path(self._claim.initial).parent.parent] if self._claim.initial else []
            self._scores = ReferenceScores(reference, [self._claim.folder, *parents])
        self._scores.cover(self._inputs, self._task, self._scorer, state)
        return self._scores

    def before_going_on_from(self, checkpoint: str) -> None:
        """Scores any new pairs while the devices do not hold the run's own weights yet."""
        if reference := reference_of(checkpoint):
            self._covered(reference)

    def scores(
        self, state: TrainState, step: int, note: CheckpointRecord | None, *, is_resumed: bool
    ) -> ReferenceScores:
        """`note` is that of the checkpoint which this start resumes or branches from, if any."""
        if note and note.reference:
            return self._covered(note.reference)
        if is_resumed:
            raise InputError(
                f"The checkpoint of step {step} in {self._claim.folder} names no reference, so its "
                "run cannot go on with pairs. Start a new run from it with INITIAL_WEIGHTS."
            )
        reference = Reference(self._claim.start_id, step, str(self._claim.folder))
        return self._covered(reference, state.to_eval_state())
