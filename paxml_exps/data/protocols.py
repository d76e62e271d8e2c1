"""What a training input can offer, so that a run resumes exactly and on the same data."""

import dataclasses
from collections.abc import Mapping, MutableMapping
from typing import Protocol, runtime_checkable

import numpy as np
from praxis import pax_fiddle

from paxml_exps.data.store.spelling import Spelling


@dataclasses.dataclass(frozen=True)
class Origin:
    """These digests stay the same when the files move, and change when the files change."""

    data: str
    tokenizer: str  # the SHA-256 of its file


@runtime_checkable
class HasOrigin(Protocol):
    @classmethod
    def origin(cls, config: pax_fiddle.Config) -> Origin:
        """Takes the input's config. Raises InputError if its data cannot be used."""


@runtime_checkable
class HasContents(Protocol):
    """An input offers this if its `Origin` does not cover every byte of its data."""

    @classmethod
    def contents(cls, config: pax_fiddle.Config, known: MutableMapping[str, str]) -> str:
        """Returns a digest that any edit of the data changes, and that a move or a touch does not.

        The job folder keeps `known` from start to start, so that no file is read for it twice.
        """


@runtime_checkable
class Named(Protocol):
    @classmethod
    def validation_name(cls, config: pax_fiddle.Config) -> str:
        """Takes the input's config, and returns what metrics.jsonl calls its data."""


@runtime_checkable
class Spelled(Protocol):
    def spelling(self) -> Spelling | None:
        """Returns the bytes that each id stands for, from which validation gets bits per byte."""


@runtime_checkable
class JoinsDocuments(Protocol):
    """A validation input offers this if it may join documents with no token between them."""

    def openings(self) -> np.ndarray | None:
        """Marks the labels of the newest batch that are the first token of a document."""


@runtime_checkable
class Seekable(Protocol):
    """An input offers this if its global batch N depends on N alone, on any number of hosts."""

    def seek(self, step: int) -> None:
        """Makes the next batch the one for a run that has taken `step` steps.

        The input adds any batches that it was told to skip.
        """


@runtime_checkable
class Drawn(Protocol):
    """A seekable input offers this to count each corpus's rows, so that another can take over."""

    def begin_at(self, step: int) -> None:
        """Says at which step the run took its first batch."""

    def rows_given(self, batches: int) -> dict[str, int]:
        """Returns the rows that each corpus has given after so many batches, by its digest."""

    def take_over(self, batches: int, given: Mapping[str, int]) -> None:
        """Makes the corpora go on from those rows, after so many batches."""


@runtime_checkable
class Counted(Protocol):
    @classmethod
    def sequences_per_epoch(cls, config: pax_fiddle.Config) -> int:
        """Takes the input's config, and answers without reading the data."""
