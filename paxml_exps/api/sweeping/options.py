"""How the trials of a sweep or a ladder are priced and trained."""

import dataclasses
import os
from collections.abc import Sequence

from paxml_exps.api import planning, training
from paxml_exps.api.launching.launcher import Launcher
from paxml_exps.catalog.overrides import Path
from paxml_exps.errors import InputError
from paxml_exps.lookup.entries import Entry
from paxml_exps.training.tracking.trackers import Tracker


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrialOptions:
    job_dir: Path | None = None
    target: str | None = None
    slices: int | None = None
    price: float | None = None  # of a chip-hour
    launch: Launcher | str | Sequence[str] | None = None  # or its name and flags. None: here
    at_once: int = 1
    dry_run: bool = False
    trackers: Sequence[Tracker] = ()  # they hear of each trial that trains here

    def __post_init__(self) -> None:
        planning.require_price(self.price)
        if self.price is not None and not self.target:
            raise InputError("--price is that of a chip-hour, so it needs a --target.")
        if self.at_once < 1 or (self.at_once > 1 and self.launch is None):
            raise InputError("--at-once is 1 or more, and more than 1 only with --launch.")
        if self.trackers and self.launch is not None:
            raise InputError("Trackers cannot hear a launched trial. Add them in its class.")

    def folder_for(self, entry: Entry) -> str | None:
        """Returns None for a dry run that does without a folder."""
        given = None if self.job_dir is None else os.fspath(self.job_dir)
        needs_folder = self.launch is not None or not self.dry_run or given is not None
        return training.job_folder_for(entry, given) if needs_folder else None
