"""What a user should hear beside a result. A command prints it, and the API returns it."""

import contextlib
from collections.abc import Callable, Iterator

Listener = Callable[[str], None]

_for_notes: list[Listener] = []
_for_progress: list[Listener] = []


def note(text: str) -> None:
    for listener in _for_notes:
        listener(text)


def progress(text: str) -> None:
    """Says that slow work goes on. It is of no interest once the work is done."""
    for listener in _for_progress:
        listener(text)


@contextlib.contextmanager
def listening(to_notes: Listener, to_progress: Listener = lambda _: None) -> Iterator[None]:
    _for_notes.append(to_notes)
    _for_progress.append(to_progress)
    try:
        yield
    finally:
        _for_notes.pop()
        _for_progress.pop()


@contextlib.contextmanager
def withheld() -> Iterator[list[str]]:
    """Within this, notes go into the list and nowhere else."""
    listeners, noted = list(_for_notes), list[str]()
    _for_notes[:] = [noted.append]
    try:
        yield noted
    finally:
        _for_notes[:] = listeners


@contextlib.contextmanager
def without_repeats() -> Iterator[None]:
    with withheld() as noted:
        yield
    for text in dict.fromkeys(noted):
        note(text)
