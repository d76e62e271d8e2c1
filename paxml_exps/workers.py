"""Worker processes that never outlive their command."""

import multiprocessing
import os
import shutil
import threading
from pathlib import Path


def end_with_parent(folder: Path | str) -> None:
    """Call it first in a worker. However its parent ends, it removes `folder` and exits."""
    parent = multiprocessing.parent_process()
    assert parent

    def watch() -> None:
        parent.join()
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
