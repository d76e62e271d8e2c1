"""What identifies an experiment's training batches and its validation sets."""

import contextlib
import json
from typing import Any

import msgspec

from paxml_exps import storage
from paxml_exps.data import seqio_tasks
from paxml_exps.data.protocols import Counted, HasContents, HasOrigin, Seekable
from paxml_exps.formats.job_folder import DIGESTS_FILE
from paxml_exps.formats.record import Input
from paxml_exps.training import hosts


class KnownFiles:
    """The digests of raw files, which a job folder keeps so that no start reads them again."""

    def __init__(self, job_dir: storage.Location) -> None:
        self._file, self.known = job_dir / DIGESTS_FILE, dict[str, str]()
        with contextlib.suppress(msgspec.DecodeError):  # the files are then read again
            stored = self._file.read_if_present() or b"{}"
            self.known = msgspec.json.decode(stored, type=dict[str, str])

    def save(self) -> None:
        content = json.dumps(self.known).encode()
        if self.known and content != self._file.read_if_present():
            self._file.write(content)


def _contents(input_p: Any, known: dict[str, str]) -> str | None:
    if isinstance(input_p.cls, HasContents):
        return input_p.cls.contents(input_p, known)
    return seqio_tasks.contents(input_p, known)


def of_training(experiment: Any) -> Input:
    """Without the `contents`, for which files may have to be read."""
    input_p = experiment.train_datasets()[0]
    origin = input_p.cls.origin(input_p) if isinstance(input_p.cls, HasOrigin) else None
    size = getattr(input_p, "batch_size", None)
    return Input(
        global_batch=size and size * (input_p.num_infeed_hosts or hosts.count()),
        seq_len=getattr(experiment, "MAX_SEQ_LEN", None),
        data=origin.data if origin else getattr(input_p, "mixture_name", None),
        tokenizer=origin.tokenizer if origin else None,
        vocabulary=seqio_tasks.vocabulary_digest(input_p),
        hosts=None if issubclass(input_p.cls, Seekable) else hosts.count(),
        is_stored=isinstance(input_p.cls, Counted),
    )


def of(experiment: Any, known: dict[str, str]) -> dict[str, Any]:
    """The fields of a makeup that tell of its data."""
    contents = _contents(experiment.train_datasets()[0], known)
    sets = experiment.eval_datasets() if experiment.task().train.eval_interval_steps else []
    return {
        "input": msgspec.structs.replace(of_training(experiment), contents=contents),
        "validation": {p.name: p.cls.origin(p).data for p in sets if isinstance(p.cls, HasOrigin)},
        "validation_contents": {p.name: found for p in sets if (found := _contents(p, known))},
    }
