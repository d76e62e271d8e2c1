"""What a user should hear beside a result. A command prints it, and the API returns it.

The listeners belong to the context, so calls in different threads do not hear each other's notes.
A worker thread is heard if it runs in a copy of its caller's context, as in `storage.in_parallel`.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

Listener = Callable[[str], None]
_Listeners = contextvars.ContextVar[tuple[Listener, ...]]

_for_notes: _Listeners = contextvars.ContextVar("for_notes", default=())
_for_progress: _Listeners = contextvars.ContextVar("for_progress", default=())


def note(text: str) -> None:
    for listener in _for_notes.get():
        listener(text)


def progress(text: str) -> None:
    """Says that slow work goes on. It is of no interest once the work is done."""
    for listener in _for_progress.get():
        listener(text)


@contextlib.contextmanager
def _set(variable: _Listeners, *listeners: Listener) -> Iterator[None]:
    token = variable.set(listeners)
    try:
        yield
    finally:
        variable.reset(token)


@contextlib.contextmanager
def listening(to_notes: Listener, to_progress: Listener = lambda _: None) -> Iterator[None]:
    """Within this, these two are told as well as any outer listeners."""
    with (
        _set(_for_notes, *_for_notes.get(), to_notes),
        _set(_for_progress, *_for_progress.get(), to_progress),
    ):
        yield


@contextlib.contextmanager
def withheld() -> Iterator[list[str]]:
    """Within this, notes go into the list and nowhere else."""
    noted = list[str]()
    with _set(_for_notes, noted.append):
        yield noted


@contextlib.contextmanager
def without_repeats() -> Iterator[None]:
    with withheld() as noted:
        yield
    for text in dict.fromkeys(noted):
        note(text)
