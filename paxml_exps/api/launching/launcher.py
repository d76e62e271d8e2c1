"""What all launchers have in common. A launcher's fields are the flags of its command."""

import abc
import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

from paxml_exps import storage
from paxml_exps.api.arguments import require_range, several
from paxml_exps.api.launching.vetting import Launch, Request, prepare
from paxml_exps.api.results import Result, with_notes
from paxml_exps.errors import InputError
from paxml_exps.launch import shell
from paxml_exps.lookup.entries import Entry

BOUNDS = "bounds"


def within(least: float, most: float = math.inf) -> dict[str, tuple[float, float]]:
    """Returns the metadata of a field whose value is a number in that range."""
    return {BOUNDS: (least, most)}


POLL_SECONDS, POLL_BOUNDS = 60, within(0.1, 3600)


@dataclasses.dataclass(frozen=True)
class Terminal:
    """Where a launcher's news go, and how its script is run."""

    say: Callable[[str], None] = lambda _: None
    run: Callable[[str, Mapping[str, str]], None] = shell.run


# For a process that does nothing else. The script takes its place, and so gets its signals.
OWN_PROCESS = Terminal(lambda text: print(text, flush=True), shell.become)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Launched(Result):
    script: str  # what `--dry-run` prints. For GKE it is the manifest
    job_dir: str
    name: str | None = None  # of the TPU or the JobSet, or the number of Slurm's job


@dataclasses.dataclass(frozen=True, kw_only=True)
class Launcher(abc.ABC):
    runs_here: ClassVar[bool]  # whether the run sees the files of this machine

    env: Sequence[str] = dataclasses.field(default=(), repr=False)  # KEY, or KEY=VALUE

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if BOUNDS in field.metadata:
                require_range(field.name, value, *field.metadata[BOUNDS])
            if field.default == ():
                object.__setattr__(self, field.name, several(value))

    @property
    def starts_afresh(self) -> bool:
        return False

    def placed(self, entry: Entry) -> Entry:
        """Fits an import's defaults for fine-tuning to the devices that this launcher gets."""
        return entry

    @abc.abstractmethod
    def for_trials(self, at_once: int) -> "Launcher":
        """Returns a launcher that stays until its run ends, or refuses to serve a sweep."""

    @abc.abstractmethod
    def start(self, launch: Launch, terminal: Terminal) -> Launched:
        """Makes the launcher's own checks and, unless it is a dry run, starts the run."""

    @with_notes
    def launch(self, request: Request, terminal: Terminal, entry: Entry | None = None) -> Launched:
        with storage.briefly() if request.dry_run else contextlib.nullcontext():
            checked = prepare(
                request,
                self.env,
                self.placed,
                runs_here=self.runs_here,
                fresh=self.starts_afresh,
                entry=entry,
            )
            return self.start(checked, terminal)


def launch_entry(
    launcher: Launcher, entry: Entry, job_dir: str | None, modules: Sequence[str], *, dry_run: bool
) -> Launched:
    """Launches an experiment that was already found, as the command would by its name."""
    if not isinstance(launcher, Launcher):
        raise InputError(f"Launch with px.Tpu, px.Gke, px.Slurm or px.Local, not {launcher!r}.")
    stated = entry.tuning.stated if entry.tuning else ()
    own = {
        name: value
        for name, value in entry.overrides.items()
        if name in stated or entry.imported.get(name, ...) != value
    }
    request = Request.for_entry(dataclasses.replace(entry, overrides=own), job_dir, dry_run=dry_run)
    request = dataclasses.replace(request, modules=(*modules, *request.modules))
    as_named = dataclasses.replace(entry, overrides=entry.imported)
    return launcher.launch(request, Terminal(), as_named)
