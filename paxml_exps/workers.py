"""Worker processes that never outlive their command."""

import contextlib
import multiprocessing
import os
import pickle
import shutil
import sys
import threading
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Generic, TypeVar

from paxml_exps.errors import InputError

_Value = TypeVar("_Value")


def end_with_parent(folder: Path | str | None = None) -> None:
    """Call it first in a worker. However its parent ends, it removes `folder` and exits."""
    parent = multiprocessing.parent_process()
    assert parent

    def watch() -> None:
        parent.join()
        if folder:
            shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@contextlib.contextmanager
def without_main_module() -> Iterator[None]:
    """Start workers within this. They would otherwise run the user's script again."""
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


class ByValue(Generic[_Value]):
    """Wraps an argument for a worker, so that it may hold a class that no file defines.

    The worker opens it itself, since that may import Pax.
    """

    def __init__(self, value: _Value) -> None:
        import cloudpickle

        try:
            self._pickled = cloudpickle.dumps(value)
        except (pickle.PicklingError, TypeError) as problem:
            raise InputError(
                f"The experiment cannot be handed to another process ({problem}). Define it in a "
                "module of its own."
            ) from None

    def open(self) -> _Value:
        return pickle.loads(self._pickled)
