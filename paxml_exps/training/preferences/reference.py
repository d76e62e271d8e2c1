"""The reference's gaps for the pairs that a run reads: computed once, and kept in its job folder.

The reference is the first checkpoint of the run, or of the run that it branched from. Each later
checkpoint names it. A file's name and its checksum both follow from the reference, the precision
and the pairs' content, so scores of anything else are never found.
"""

import base64
import functools
import hashlib
from collections.abc import Iterable, Sequence

import numpy as np
from etils import epath
from paxml import tasks_lib
from paxml.train_states import TrainState
from praxis import base_input, pax_fiddle

from paxml_exps import storage
from paxml_exps.data.store_input import StoreInput
from paxml_exps.digests import digest_of
from paxml_exps.errors import InputError
from paxml_exps.formats.checkpoint_files import CheckpointFiles, Reference, note_in
from paxml_exps.training import hosts
from paxml_exps.training.checkpoints import restoring
from paxml_exps.training.preferences.gaps import Pairs, Scorer

FOLDER = "reference_scores"
_SUM_BYTES = 32
_FLOATS = np.dtype("<f4")


def _sum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def reference_of(checkpoint: storage.Address) -> Reference | None:
    """Returns None for a checkpoint that no run on pairs has saved."""
    note = hosts.together(lambda: note_in(checkpoint))
    return note.reference if note else None


class ReferenceScores:
    """All hosts must call its methods alike."""

    def __init__(self, reference: Reference, job_dirs: Sequence[storage.Address]) -> None:
        """It looks in `job_dirs` for scores and for weights, and then where the reference began."""
        self.reference = reference
        self._job_dirs = [storage.at(folder) for folder in (*job_dirs, reference.job_dir)]
        self._gaps: dict[str, np.ndarray] = {}  # by the name of their file
        self._names: dict[str, str] = {}  # by the digest of their pairs

    @classmethod
    def of(cls, checkpoint: epath.Path) -> "ReferenceScores":
        if (reference := reference_of(checkpoint)) is None:
            raise InputError(
                f"Pairs are scored against the reference of a DPO run, and no such run saved "
                f"{checkpoint}. Score it on text or on chats."
            )
        return cls(reference, [checkpoint.parent.parent])

    def _read(self, name: str, folder: storage.Location) -> bytes | None:
        content = (folder / FOLDER / name).read_if_present() or b""
        given, content = content[:_SUM_BYTES], content[_SUM_BYTES:]
        return content if given == _sum(name, content) else None

    def _stored(self, name: str) -> str | None:
        """Returns the gaps as text, in which they travel to the other hosts."""
        content = next(filter(None, (self._read(name, folder) for folder in self._job_dirs)), None)
        return base64.b64encode(content).decode() if content else None

    def _checkpoint(self, pairs: Pairs) -> str:
        reference = self.reference
        for folder in self._job_dirs:
            found = CheckpointFiles(folder).steps().get(reference.step)
            if found and (note := note_in(found)) and note.reference == reference:
                return str(found)
        raise InputError(
            f"The {pairs.split} pairs of {pairs.store.folder} have no reference scores yet, and "
            f"the reference is gone: the checkpoint of step {reference.step} in "
            f"{reference.job_dir}. Restore it, or start a new run with INITIAL_WEIGHTS."
        )

    def cover(
        self,
        inputs: Iterable[pax_fiddle.Config],
        task: tasks_lib.SingleTask,
        scorer: Scorer,
        state: TrainState | None = None,
    ) -> None:
        """Finds or computes the gaps of all pairs that these inputs read.

        `state` has the reference's weights. Without it, they are read if they are needed.
        """
        for pairs in (each for input_p in inputs for each in Pairs.read_by(input_p)):
            part = pairs.most_rows and (pairs.most_rows, pairs.length)
            key = self.reference.id, np.dtype(task.model.fprop_dtype).name, pairs.digest, part
            name = self._names[pairs.digest] = digest_of(key)[:32]
            if name in self._gaps:
                continue
            if text := hosts.from_first(functools.partial(self._stored, name)):
                self._gaps[name] = np.frombuffer(base64.b64decode(text), _FLOATS)
                continue
            if state is None:
                checkpoint = hosts.from_first(functools.partial(self._checkpoint, pairs))
                step = self.reference.step
                state = restoring.load(step, checkpoint, scorer.partitioner, weights_only=True)
            self._gaps[name] = scorer.gaps(state, pairs)

    def give_to(self, pipeline: base_input.BaseInput) -> None:
        if isinstance(pipeline, StoreInput):
            pipeline.use_reference_gaps({key: self._gaps[n] for key, n in self._names.items()})

    def keep_in(self, job_dir: storage.Address) -> None:
        """Writes the files that the folder lacks. Only the first host calls this."""
        folder = storage.at(job_dir)
        for name, gaps in self._gaps.items():
            if self._read(name, folder) is None:
                content = gaps.astype(_FLOATS).tobytes()
                (folder / FOLDER / name).write(_sum(name, content) + content)
