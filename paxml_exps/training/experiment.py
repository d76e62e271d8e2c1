"""The base of every experiment: the hooks that make a run correct under any entry point."""

import dataclasses
import sys
from typing import Any

from absl import flags
from etils import epath
from paxml import base_experiment, programs

from paxml_exps.catalog.describe import describe
from paxml_exps.catalog.spec import Spec, Trait
from paxml_exps.data.input_specs import static_specs
from paxml_exps.errors import InputError
from paxml_exps.training.device_mesh import fallback_partitioner
from paxml_exps.training.executor import Executor
from paxml_exps.training.job_folder import JobFolder
from paxml_exps.training.preflight import preflight
from paxml_exps.training.trackers import Tracker
from paxml_exps.training.validation import ValidationProgram


def _under_plain_paxml_main() -> bool:
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    return spec is not None and spec.name == "paxml.main"


def _make_job_dir_absolute() -> None:
    """With a relative one, Pax looks for the latest checkpoint under that path twice over."""
    if "job_log_dir" in flags.FLAGS and (folder := flags.FLAGS["job_log_dir"].value):
        is_local = "://" not in str(folder)
        flags.FLAGS["job_log_dir"].value = folder.resolve() if is_local else folder


class Experiment(base_experiment.BaseExperiment):
    """Adds checks before training, full validation, metrics.jsonl and run.json."""

    _traits = {Trait.PROTECTED}

    EVAL_AT_START = False

    def validate(self) -> None:
        _make_job_dir_absolute()
        try:
            preflight(self)
        except InputError as problem:
            if not _under_plain_paxml_main():
                raise
            print(f"Error: {problem}", file=sys.stderr)  # there it would end in a traceback
            sys.exit(problem.exit_status)

    def fit_task_to_data(self, task_p: Any) -> None:
        """Lets a dataset mixin tell the model what depends on its data."""

    def resolved_attributes(self) -> dict[str, Any]:
        """The attributes whose value in effect comes from outside the class."""
        return {}

    def _spec(self) -> Spec:
        spec = describe(self)
        resolved = {
            name: dataclasses.replace(spec.settings[name], value=value)
            for name, value in self.resolved_attributes().items()
        }
        return dataclasses.replace(spec, settings={**spec.settings, **resolved})

    def trackers(self, job_dir: epath.Path) -> list[Tracker]:
        """Who hears of the run's progress, on the first host. Extend it to add your own."""
        return [JobFolder(job_dir, self._spec())]

    def get_input_specs_provider_params(self) -> Any:
        return static_specs(self.train_datasets()[0]) or super().get_input_specs_provider_params()

    def partitioner(self) -> Any:
        return fallback_partitioner(self)

    def eval_programs(self) -> list[programs.BaseEvalProgram]:
        return [ValidationProgram(input_p) for input_p in self.eval_datasets()]

    def validates_before(self, first_step: int) -> bool:
        """Whether a run that starts from this step first scores the weights that it has."""
        return self.EVAL_AT_START and first_step == 0

    def executor(self) -> Executor:
        return Executor(
            eval_programs=self.eval_programs,
            trackers=self.trackers,
            validates_before=self.validates_before,
        )
