"""Worker processes that never outlive their command."""

import concurrent.futures
import contextlib
import multiprocessing
import os
import pickle
import shutil
import sys
import threading
import types
from collections.abc import Callable, Iterator
from multiprocessing.context import BaseContext
from pathlib import Path
from typing import Generic, TypeVar

from paxml_exps.errors import ExpsError, InputError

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


def in_a_worker(
    context: BaseContext,
    work: Callable[[], _Value],
    *,
    if_it_crashes: str,
    folder: str | None = None,
) -> _Value:
    """Returns what `work` gives in a new process, which removes `folder` if this one ends first."""
    with concurrent.futures.ProcessPoolExecutor(1, context, end_with_parent, (folder,)) as child:
        with without_main_module():
            working = child.submit(work)
        try:
            return working.result()
        except concurrent.futures.BrokenExecutor:
            raise ExpsError(if_it_crashes) from None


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
