"""The base of every experiment: the hooks that make a run correct under any entry point."""

import contextlib
import dataclasses
import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import msgspec
from absl import flags
from etils import epath
from paxml import base_experiment, partitioning, programs
from praxis import pax_fiddle

from paxml_exps import storage
from paxml_exps.catalog.attributes import ATTRIBUTES
from paxml_exps.catalog.budgets.following import FOLLOWERS
from paxml_exps.catalog.describe import describe, set_by_budget
from paxml_exps.catalog.spec import Spec, Trait
from paxml_exps.data.hellaswag_rows import Rows
from paxml_exps.data.input_specs import static_specs
from paxml_exps.errors import InputError
from paxml_exps.provenance import makeup
from paxml_exps.training import pax_patches
from paxml_exps.training.compiled import compilation_cache
from paxml_exps.training.evaluation import hellaswag, samples
from paxml_exps.training.evaluation.hooks import Evaluation
from paxml_exps.training.evaluation.validation import ValidationLimits, ValidationProgram
from paxml_exps.training.feeding import epochs
from paxml_exps.training.hosts import compiler_options
from paxml_exps.training.hosts.device_mesh import fallback_partitioner
from paxml_exps.training.starting import pax_flags
from paxml_exps.training.starting.claiming import FolderClaim, admit
from paxml_exps.training.starting.preflight import preflight
from paxml_exps.training.steps import failures
from paxml_exps.training.steps.executor import Executor
from paxml_exps.training.subclasses import derived, realize
from paxml_exps.training.tracking.job_tracker import JobFolder
from paxml_exps.training.tracking.trackers import Tracker
from paxml_exps.training.tracking.wandb_tracker import WandbTracker

_log = logging.getLogger(__name__)


def _absolute(folder: epath.PathLike) -> epath.Path:
    place = storage.at(folder)
    return epath.Path(str(place)) if place.is_remote else epath.Path(folder).resolve()


def _declare(cls: type) -> None:
    """Gives a recipe the attributes whose rows name it as their family."""
    for name, row in ATTRIBUTES.items():
        if row.family in vars(cls).get("_traits", ()) and name not in vars(cls):
            setattr(cls, name, realize(name, row.default))


class Experiment(base_experiment.BaseExperiment):
    """Adds checks before training, full validation, exact resume, metrics.jsonl and run.json."""

    _traits = {Trait.PROTECTED}
    _claim: FolderClaim | None = None
    _epoch_steps: int | None = None
    _earlier_input: Mapping[str, Any] = {}
    _hellaswag_rows: Rows | None = None
    _compiler_options: dict[str, str] | None = None

    JOB_DIR: str | None = None
    BRANCH_FROM: str | None
    ALLOW_TF32 = True

    EVAL_AT_START = False
    EVAL_STEPS = -1
    EVAL_TIMEOUT_SECONDS: float | None = None
    EVAL_LOG_INTERVAL_STEPS: int | None = None
    HELLASWAG_INTERVAL_STEPS: int | None = None
    HELLASWAG_FILE: str | None = None

    CHECKPOINT_MILESTONE_STEPS: int | None = None
    INITIAL_CHECKPOINT: str | None = None
    INITIAL_WEIGHTS: str | None = None
    INITIAL_STEP: int | None = None

    SLOW_HOST_ACTION = "warn"
    SLOW_HOST_WINDOW_STEPS = 20
    HOST_TIMEOUT_SECONDS: float | None = 1800

    WANDB_PROJECT: str | None = None
    WANDB_ENTITY: str | None = None
    WANDB_MODE = "online"

    def __new__(cls, *_: object, **__: object) -> "Experiment":
        """Every entry point makes an experiment before it calls Pax, so this protects them all."""
        pax_patches.install()
        return super().__new__(cls)

    def __init_subclass__(cls, **more: object) -> None:
        super().__init_subclass__(**more)
        _declare(cls)

    if not TYPE_CHECKING:

        def __getattribute__(self, name: str) -> object:
            """Gives every reader, Pax's builders included, what follows from a budget in tokens."""
            if name in FOLLOWERS and name in (values := set_by_budget(self)):
                return values[name]
            return super().__getattribute__(name)

    def validate(self) -> None:
        """Under `paxml.main`, this is the only hook before Pax writes to the job folder."""
        pax_patches.verify_every_restore()
        pax_flags.adopt_overrides(self)
        with failures.without_traceback():
            if folder := pax_flags.value("job_log_dir"):
                # With a relative one, Pax looks for the latest checkpoint under it twice over.
                flags.FLAGS["job_log_dir"].value = folder = _absolute(folder)
                self.follow(pax_flags.value("restore_checkpoint_dir") or folder)
            preflight(self)
            if pax_flags.value("mode") in ("train", None):
                self.evaluations()
                if count := self.spec().epochs:
                    self._epoch_steps = epochs.steps_for(count, self.train_datasets()[0])
                    epochs.check_schedule(self.spec(), self.task())
            elif self.writes_samples():
                self.decode_programs()  # which refuses what it cannot do
            if folder and pax_flags.value("mode") == "train":
                self.claim(folder)
            elif folder:
                read_from = pax_flags.value("restore_checkpoint_dir") or folder
                pax_patches.require_readable(self, read_from)

    def claim(self, job_dir: epath.PathLike, *, fresh: bool = False) -> FolderClaim:
        """Locks the job folder until the run ends. Refuses one that is in use, or another run's."""
        if self._claim is None or self._claim.folder != _absolute(job_dir):
            self.release()
            self._claim = admit(self, self.spec(), _absolute(job_dir), fresh=fresh)
            if compiler_options.on_tpu():
                applied = compiler_options.in_effect(self.tpu_compiler_options())
                self._claim.facts["compiler_options"] = applied
            compilation_cache.keep_with(self._claim.folder)
        return self._claim

    def release(self) -> None:
        if self._claim:
            compilation_cache.release()
            self._claim.release()
        self._claim = None

    def follow(self, job_dir: storage.Address | None) -> None:
        """Takes over the defaults of the run in that folder, or else of a new branch's parent.

        It also notes how that run read its data, so that this one reads it alike.
        """
        earlier = None
        with contextlib.suppress(InputError, storage.StorageError):  # which `claim` reports
            earlier = makeup.to_go_on_from(job_dir, self.BRANCH_FROM)
        if earlier is None:
            return
        self._earlier_input = msgspec.structs.asdict(earlier.input)
        if kept := makeup.values_to_keep(earlier, describe(self)):
            _log.info("%s", makeup.said_of_kept(kept))
            values = {name: realize(name, value) for name, value in kept.items()}
            self.__class__ = derived(type(self), (type(self),), values)

    def prepare_data(self) -> None:
        """Lets a dataset mixin do slow work on its data, once its attributes are found sound."""

    def fit_task_to_data(self, task_p: pax_fiddle.Config) -> None:
        """Lets a dataset mixin tell the model what depends on its data."""

    def resolved_attributes(self) -> Mapping[str, object]:
        """Returns the attributes whose value in effect comes from outside the class."""
        return {}

    def spec(self) -> Spec:
        """Returns the attributes as they are in effect."""
        spec = describe(self)
        resolved = {
            name: dataclasses.replace(spec.settings[name], value=value)
            for name, value in self.resolved_attributes().items()
        }
        return dataclasses.replace(spec, settings={**spec.settings, **resolved})

    def trackers(self, job_dir: epath.Path) -> list[Tracker]:
        """Returns the first host's listeners to the run's progress. Extend it to add your own."""
        spec, taken = self.spec(), self._claim
        facts, mirror = (taken.facts, taken.mirror) if taken else ({}, None)
        trackers: list[Tracker] = [JobFolder(job_dir, spec, facts, mirror)]
        if self.WANDB_PROJECT and self.WANDB_MODE != "disabled":
            trackers.append(WandbTracker(job_dir, spec, str(facts["run_id"])))
        return trackers

    def get_input_specs_provider_params(self) -> pax_fiddle.Config:
        return static_specs(self.train_datasets()[0]) or super().get_input_specs_provider_params()

    def eval_programs(self) -> list[programs.BaseEvalProgram]:
        limits = ValidationLimits(
            self.EVAL_STEPS, self.EVAL_TIMEOUT_SECONDS, self.EVAL_LOG_INTERVAL_STEPS
        )
        return [ValidationProgram(input_p, limits) for input_p in self.eval_datasets()]

    def hellaswag_rows(self) -> Rows | None:
        """Returns the items that training scores, or None without HELLASWAG_INTERVAL_STEPS."""
        if self.HELLASWAG_INTERVAL_STEPS and self._hellaswag_rows is None:
            self._hellaswag_rows = hellaswag.prepare_rows(self, self.HELLASWAG_FILE)
        return self._hellaswag_rows

    def evaluations(self) -> list[Evaluation]:
        """Returns what training scores beside validation. Extend it to add your own."""
        every, rows = self.HELLASWAG_INTERVAL_STEPS, self.hellaswag_rows()
        hooks = list[Evaluation]()
        if every and rows:
            hooks.append(hellaswag.HellaSwagEvaluation(every, self, rows))
        if every := self.spec().values.SAMPLE_INTERVAL_STEPS:
            hooks.append(samples.SampleEvaluation(every, self))
        return hooks

    def writes_samples(self) -> bool:
        """Tells whether Pax is in a decoding mode, with no input of the user's own to decode."""
        hooks = ("decode_datasets", "decoder_datasets", "decode_programs")
        is_ours = all(getattr(type(self), hook) is getattr(Experiment, hook) for hook in hooks)
        return pax_flags.is_decoding() and is_ours and samples.can_write(self)

    def decode_datasets(self) -> list[pax_fiddle.Config]:
        if self.writes_samples():  # samples read no input, but Pax lays out the model by one
            return (self.eval_datasets() or self.train_datasets())[:1]
        return super().decode_datasets()

    def decode_programs(self) -> list[programs.Program]:
        if self.writes_samples():
            return [samples.SampleProgram(self, self._earlier_input.get("tokenizer"))]
        return super().decode_programs()

    def validates_before(self, first_step: int) -> bool:
        """Tells whether a run that has taken this many steps first scores its present weights."""
        return self.EVAL_AT_START and first_step == 0

    def requires_base(self) -> bool:
        """Tells whether to refuse adapters or DPO on random weights. A miniature has no others."""
        return True

    def executor(self) -> Executor:
        return Executor(self)

    def partitioner(self) -> partitioning.Partitioner | None:
        return fallback_partitioner(self)

    def tpu_compiler_options(self) -> dict[str, str]:
        """Returns the options of the programs that Pax jits. All hosts must ask at one point.

        There are none off a TPU, and none for a model without a mesh, since pmap takes none.
        """
        if self._compiler_options is None:
            applies = compiler_options.on_tpu() and self.task().model.ici_mesh_shape is not None
            chosen = compiler_options.for_attached_tpus(self.spec()) if applies else {}
            self._compiler_options = chosen
        return self._compiler_options


_declare(Experiment)
