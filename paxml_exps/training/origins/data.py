"""What identifies an experiment's training batches and its validation sets."""

import contextlib
import json
from typing import TypedDict

import msgspec
from praxis import pax_fiddle

from paxml_exps import storage
from paxml_exps.data import seqio_tasks
from paxml_exps.data.protocols import Counted, HasContents, HasOrigin, Seekable
from paxml_exps.experiment_protocol import Experiment
from paxml_exps.formats.job_folder import DIGESTS_FILE
from paxml_exps.formats.record import Input
from paxml_exps.training import hosts


class KnownFiles:
    """A job folder keeps the digests of raw files, so that no later start reads them again."""

    def __init__(self, job_dir: storage.Location) -> None:
        self._file, self.known = job_dir / DIGESTS_FILE, dict[str, str]()
        with contextlib.suppress(msgspec.DecodeError):  # the files are then read again
            stored = self._file.read_if_present() or b"{}"
            self.known = msgspec.json.decode(stored, type=dict[str, str])

    def save(self) -> None:
        content = json.dumps(self.known).encode()
        if self.known and content != self._file.read_if_present():
            self._file.write(content)


def _contents(input_p: pax_fiddle.Config, known: dict[str, str]) -> str | None:
    if isinstance(input_p.cls, HasContents):
        return input_p.cls.contents(input_p, known)
    return seqio_tasks.contents(input_p, known)


def of_training(experiment: Experiment) -> Input:
    """Describes the training batches, except for `contents`, for which files must be read."""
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


class DataFields(TypedDict):
    input: Input
    validation: dict[str, str]
    validation_contents: dict[str, str]


def of(experiment: Experiment, known: dict[str, str]) -> DataFields:
    """Returns the fields of a makeup that describe its data."""
    contents = _contents(experiment.train_datasets()[0], known)
    sets = experiment.eval_datasets() if experiment.task().train.eval_interval_steps else []
    return {
        "input": msgspec.structs.replace(of_training(experiment), contents=contents),
        "validation": {p.name: p.cls.origin(p).data for p in sets if isinstance(p.cls, HasOrigin)},
        "validation_contents": {p.name: found for p in sets if (found := _contents(p, known))},
    }
