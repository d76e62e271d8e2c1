"""How a run's failures reach the user."""

import contextlib
import re
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import NoReturn

from paxml_exps import storage
from paxml_exps.errors import ExpsError, StoppedError

_FULL_DISK = re.compile(r"No space left on device|Disk quota exceeded|ENOSPC")
_LOST_HOST = re.compile(r"gloo|nccl.*(abort|remote|timeout)|coordination.?service", re.IGNORECASE)
# XLA begins each error with its kind. A TPU whose peer has died may give any of these, whereas a
# program that is wrong or too large gives another kind, or fails to compile.
_OF_THE_MACHINES = re.compile(
    r"(?!.*[Cc]ompil)(.*?: )?"
    r"(UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|CANCELLED|FAILED_PRECONDITION|INTERNAL): "
)


class LostHostError(StoppedError):
    """Another host has died, hangs or never came. As after any stop, launchers start again."""

    @property
    def report(self) -> str:
        return f"Error: {self}"


def _hosts() -> ModuleType | None:
    """Returns the `hosts` module only if it is loaded, since loading it would import JAX.

    Without it, the run has no other hosts.
    """
    return sys.modules.get("paxml_exps.training.hosts")


def _is_lost_host(problem: BaseException) -> bool:
    if _LOST_HOST.search(str(problem)):
        return True
    return bool(_OF_THE_MACHINES.match(str(problem)) and (hosts := _hosts()) and hosts.have_met())


def is_full_disk(problem: BaseException) -> bool:
    """This also goes by the error's text, since TensorFlow raises errors of its own kinds."""
    return isinstance(problem, storage.FullError) or bool(_FULL_DISK.search(str(problem)))


def explained(problem: BaseException, folder: object) -> BaseException:
    """Turns a full disk or a lost host into an ExpsError, and returns any other error as it is."""
    if is_full_disk(problem):
        return ExpsError(
            f"The disk that holds {folder} is full. Free some space, or lower "
            "CHECKPOINT_MAX_TO_KEEP. The same command then goes on from the last checkpoint."
        )
    if not isinstance(problem, ExpsError) and _is_lost_host(problem):
        return LostHostError(
            f"Lost contact with another host ({' '.join(str(problem).split())[:200]}). Look at "
            "its log. Start every host again to go on from the last checkpoint."
        )
    return problem


def _under_plain_paxml_main() -> bool:
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    return spec is not None and spec.name == "paxml.main"


def exit_with(problem: ExpsError) -> NoReturn:
    """Prints the error and exits at once.

    A machine that is being taken away gives a stopped run only seconds.
    """
    print(problem.report, file=sys.stderr)
    if isinstance(problem, StoppedError) and (hosts := _hosts()):
        leave = hosts.exit_now if isinstance(problem, LostHostError) else hosts.exit_together
        leave(problem.exit_status)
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
