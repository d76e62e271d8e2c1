"""How a run's failures reach the user."""

import contextlib
import re
import sys
from collections.abc import Iterator
from typing import NoReturn

from paxml_exps import storage
from paxml_exps.errors import ExpsError, StoppedError

_FULL_DISK = re.compile(r"No space left on device|Disk quota exceeded|ENOSPC")
_LOST_HOST = re.compile(r"gloo|nccl.*(abort|remote|timeout)|coordination.?service", re.IGNORECASE)


def is_full_disk(problem: BaseException) -> bool:
    """By the text, since TensorFlow raises its own kinds."""
    return isinstance(problem, storage.FullError) or bool(_FULL_DISK.search(str(problem)))


def explained(problem: BaseException, folder: object) -> BaseException:
    """An ExpsError for the faults that a pod has, and anything else as it is."""
    if is_full_disk(problem):
        return ExpsError(
            f"The disk that holds {folder} is full. Free some space, or lower "
            "CHECKPOINT_MAX_TO_KEEP. The same command then goes on from the last checkpoint."
        )
    if not isinstance(problem, ExpsError) and _LOST_HOST.search(str(problem)):
        return ExpsError(
            f"Lost contact with another host ({' '.join(str(problem).split())[:200]}). Look at "
            "its log. Start every host again to go on from the last checkpoint."
        )
    return problem


def _under_plain_paxml_main() -> bool:
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    return spec is not None and spec.name == "paxml.main"


def exit_with(problem: ExpsError) -> NoReturn:
    """For an entry point. A machine that is being taken away gives a stopped run only seconds."""
    print(problem.report, file=sys.stderr)
    if isinstance(problem, StoppedError) and (hosts := sys.modules.get(f"{__package__}.hosts")):
        hosts.exit_together(problem.exit_status)
    sys.exit(problem.exit_status)


@contextlib.contextmanager
def without_traceback() -> Iterator[None]:
    """Under plain `paxml.main`, nothing else prints our errors and sets their exit status."""
    try:
        yield
    except ExpsError as problem:
        if not _under_plain_paxml_main():
            raise
        exit_with(problem)
