"""Installing Pax, and finding out whether this installation can train."""

import dataclasses
from collections.abc import Callable

from paxml_exps.api.results import Result


@dataclasses.dataclass(frozen=True, kw_only=True)
class Health(Result):
    versions: dict[str, str]
    devices: str | None
    problems: list[str]


def doctor() -> Health:
    """Reports versions, devices and what is wrong. It imports Pax in another process."""
    from paxml_exps.inspection.health import diagnose

    return Health(**vars(diagnose()))


def setup(*, force: bool = False, progress: Callable[[str], None] = lambda _: None) -> None:
    """Installs Pax, ported to this Python. `force` replaces one that we did not install."""
    from paxml_exps.stack.port import set_up

    set_up(force=force, say=progress)
