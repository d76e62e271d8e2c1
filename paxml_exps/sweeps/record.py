"""sweep.json: a sweep's trials, and what was decided of them. Their folders have the results."""

import dataclasses
import json
from collections.abc import Mapping

import msgspec

from paxml_exps import json_input, secrecy, storage
from paxml_exps.catalog.figures import Figures
from paxml_exps.errors import InputError
from paxml_exps.formats.metrics_file import damaged
from paxml_exps.formats.record import FirstWeights, Input, Makeup
from paxml_exps.storage.lock import LEASE_FILE
from paxml_exps.sweeps.space import Point

FORMAT_VERSION = 2
SWEEP_FILE = "sweep.json"


@dataclasses.dataclass
class Trial:
    folder: str  # within the sweep's
    overrides: Point
    steps: int
    flops_per_token: int | None
    losses: dict[str, float] = dataclasses.field(default_factory=dict)  # by the step of a halving
    stopped_at: int | None = None  # the halving that it did not survive


@dataclasses.dataclass
class SweepRecord:
    experiment: str
    attributes: dict[str, object]  # before any trial's overrides
    halve_at: list[int]
    full_flops: float | None  # for a ladder, those of the experiment that it forecasts
    trials: list[Trial] = dataclasses.field(default_factory=list)
    # Format 1 has none of the rest.
    stated: dict[str, str] | None = None
    release: str | None = None
    global_batch: int | None = None
    sources: list[FirstWeights] = dataclasses.field(default_factory=list)  # of its trials' weights
    accepted: list[str] = dataclasses.field(default_factory=list)  # the differences between trials

    @property
    def shared(self) -> Makeup:
        """Returns what its trials' settings have in common. Their records have the rest."""
        return Makeup(
            experiment=self.experiment,
            attributes=self.attributes,
            stated=self.stated,
            release=self.release,
            input=Input(self.global_batch),
        )

    @classmethod
    def read(cls, folder: storage.Location) -> "SweepRecord | None":
        if (text := (path := folder / SWEEP_FILE).read_if_present()) is None:
            return None
        try:
            found = json_input.loads(text)
            if (version := found.pop("format_version")) <= FORMAT_VERSION:
                found.update(secrecy.withheld(found))  # earlier releases recorded secrets
                return msgspec.convert(found, cls)
        except msgspec.ValidationError as problem:
            raise damaged(path, problem) from None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise damaged(path, "it is not the record of a sweep") from None
        raise InputError(
            f"{path} has format {version}, and this paxml_exps reads up to {FORMAT_VERSION}. "
            "Upgrade it."
        )

    def write(self, folder: storage.Location) -> None:
        content = {"format_version": FORMAT_VERSION, **msgspec.to_builtins(self)}
        (folder / SWEEP_FILE).write(f"{json.dumps(content, indent=2)}\n".encode())

    def caveats(self) -> list[str]:
        said = (
            f"Later trials differ from earlier ones, as was accepted: {'; '.join(self.accepted)}."
        )
        return [said] if self.accepted else []

    @property
    def swept(self) -> list[str]:
        return list(dict.fromkeys(name for trial in self.trials for name in trial.overrides))

    @classmethod
    def in_folder(cls, folder: storage.Location) -> "SweepRecord | None":
        """Refuses a folder that holds anything else."""
        earlier = cls.read(folder)
        if not earlier and any(name != LEASE_FILE and name[0] != "." for name in folder.children()):
            raise InputError(f"{folder} holds files, but no sweep. Use a new folder.")
        return earlier

    def trial_for(self, point: Mapping[str, object], figures: Figures) -> Trial:
        """Adds one, unless the point has been tried."""
        for trial in self.trials:
            if trial.overrides == point:
                return trial
        folder = f"trial-{len(self.trials) + 1:03}"
        self.trials.append(Trial(folder, dict(point), figures.steps, figures.flops_per_token))
        return self.trials[-1]
