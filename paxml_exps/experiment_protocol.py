"""The type of an experiment, for the modules that its base class itself imports.

Every instance of `training.experiment.Experiment` fits it. This module imports no Pax.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from paxml import programs
    from praxis import pax_fiddle

    from paxml_exps import storage
    from paxml_exps.catalog.spec import Spec


class Experiment(Protocol):
    """Pax's hooks and ours. Other attributes than these two are read from `spec().values`."""

    ALLOW_TF32: bool
    JOB_DIR: str | None

    def task(self) -> pax_fiddle.Config: ...

    def datasets(self) -> list[pax_fiddle.Config]: ...

    def train_datasets(self) -> list[pax_fiddle.Config]: ...

    def eval_datasets(self) -> list[pax_fiddle.Config]: ...

    def decode_datasets(self) -> list[pax_fiddle.Config]: ...

    def get_input_specs_provider_params(self) -> pax_fiddle.Config: ...

    def eval_programs(self) -> list[programs.BaseEvalProgram]: ...

    def validate(self) -> None: ...

    def spec(self) -> Spec: ...

    def follow(self, job_dir: storage.Address | None) -> None: ...

    def prepare_data(self) -> None: ...

    def requires_base(self) -> bool: ...

    def writes_samples(self) -> bool: ...
