"""What the driver of `data prepare` does: it appends parts, and marks how far it has come."""

import contextlib
import io
import time
import zipfile
from collections.abc import Iterator

import numpy as np

from paxml_exps import storage
from paxml_exps.data.store.writing import tokenizing
from paxml_exps.data.store.writing.scheduling import ScheduledTask
from paxml_exps.data.store.writing.store_folder import ResumeMark, StoreFolder
from paxml_exps.data.store.writing.store_writer import SplitWriter
from paxml_exps.data.store.writing.tokenizing import TokenizingJob
from paxml_exps.errors import ExpsError
from paxml_exps.formats.manifest import VALIDATION


class Appender:
    def __init__(
        self, folder: StoreFolder, job: TokenizingJob, start: ResumeMark, seconds: float
    ) -> None:
        """A mark is saved whenever `seconds` have passed since the last one."""
        self._seconds = seconds
        self._folder, self._job, self.mark = folder, job, start
        # Beside the latest mark stays the last in an earlier file, for when this one is repaired.
        self._marks = [*(mark for mark in folder.marks() if mark.file < start.file), start][-2:]
        folder.save_marks(self._marks)
        bos, eos = job.framing.bos.added, job.framing.eos.added
        self.writers = {
            name: SplitWriter(folder.path, name, job.token_bytes, eos, written, bos)
            for name, written in start.written.items()
        }
        self._spent: list[storage.Location] = []
        self._saved_at = time.monotonic()

    def _encoded(self, step: ScheduledTask) -> Iterator[tokenizing.Encoded]:
        kept = self._job.parts / step.task.name
        try:
            with io.BytesIO(step.part) if step.part else kept.open() as file:
                yield from tokenizing.read_part(file)
        except (EOFError, zipfile.BadZipFile):
            kept.delete()
            raise ExpsError(f"{kept} was damaged. Run the same command again.") from None

    def append(self, step: ScheduledTask, split: str, request: str) -> None:
        empty = self.mark.empty_texts[split] + step.empty_texts
        for some in self._encoded(step) if step.task.name else ():
            ids, lengths, is_out = some.ids, some.lengths, some.is_held_out
            if is_out.any():
                id_is_out = np.repeat(is_out, lengths)
                self.writers[VALIDATION].write_joined(ids[id_is_out], lengths[is_out])
                ids, lengths = ids[~id_is_out], lengths[~is_out]
            self.writers[split].write_joined(ids, lengths)
            empty += int(some.empty_texts)
        written = {name: writer.written for name, writer in self.writers.items()}
        empty_texts = self.mark.empty_texts | {split: empty}
        self.mark = mark = ResumeMark(request, step.file, step.documents, empty_texts, written)
        self._marks = [*(old for old in self._marks if old.file < mark.file), mark][-2:]
        if step.task.name and not step.part:
            self._spent.append(self._job.parts / step.task.name)
        if time.monotonic() - self._saved_at >= self._seconds:
            self.save()

    def save(self) -> None:
        for writer in self.writers.values():
            writer.sync()
        self._folder.save_marks(self._marks)
        storage.in_parallel(lambda part: part.delete(), self._spent)
        self._spent, self._saved_at = [], time.monotonic()

    def close(self) -> None:
        for writer in self.writers.values():
            with contextlib.suppress(OSError):
                writer.close()
