"""Turning SIGTERM and Ctrl-C into a request that the training loop answers between steps."""

import signal
import threading
import types
from collections.abc import Callable

from paxml_exps.errors import StoppedError

_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class StopRequest:
    def __init__(self) -> None:
        self.signal: signal.Signals | None = None
        self._before: dict[int, Callable[[int, types.FrameType | None], object] | int | None] = {}
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            self._before = {number: signal.signal(number, self._note) for number in _SIGNALS}

    def _note(self, number: int, _: types.FrameType | None) -> None:
        # Schedulers repeat SIGTERM, but a second Ctrl-C is a person who will not wait.
        if self.signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = signal.Signals(number)

    def check(self) -> None:
        """Raises if a signal has come.

        Long work before the first step calls this, since it has nothing to save.
        """
        if self.signal:
            raise StoppedError(f"Stopped by {self.signal.name} before training began.")

    def close(self) -> None:
        for number, handler in self._before.items():
            # None is a handler from C, which Python cannot put back.
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        self._before = {}
