"""MLPerf's Llama 3.1 8B benchmark: what its rules fix, and its log."""

from typing import cast

import jax
from etils import epath
from praxis import pax_fiddle

from paxml_exps.catalog import mlperf
from paxml_exps.catalog.spec import Trait
from paxml_exps.recipes import mlperf_reference
from paxml_exps.recipes.datasets import C4UnsupervisedDataset
from paxml_exps.recipes.llama import Llama
from paxml_exps.training.steps import failures
from paxml_exps.training.tracking import mlperf_log
from paxml_exps.training.tracking.trackers import Tracker


class MLPerfLlamaRules(Llama, C4UnsupervisedDataset):
    """Put it first among the bases. `check` holds the experiment against the rules."""

    _traits = {Trait.MLPERF_LLAMA}

    ADAM_EPSILON = cast(float, mlperf.LLAMA_RULES["ADAM_EPSILON"])
    TARGET_LOG_PPLX = cast(float, mlperf.LLAMA_RULES["TARGET_LOG_PPLX"])
    RESET_AT_DOCUMENTS = cast(bool, mlperf.LLAMA_RULES["RESET_AT_DOCUMENTS"])
    SPIKE_RECOVERY = cast(bool, mlperf.LLAMA_RULES["SPIKE_RECOVERY"])
    NUM_TRAIN_STEPS = mlperf.LLAMA_STEPS
    LR_COS_DECAY_END: int | None = mlperf.LLAMA_STEPS
    CHECKPOINT_EVERY_MINUTES = None  # a save would count towards the benchmark's time

    def architecture(self) -> pax_fiddle.Config:
        task_p = super().architecture()
        if self.MLPERF_REFERENCE:
            mlperf_reference.set_first_weights(task_p, self.NUM_LAYERS)
        return task_p

    def configure_optimizer(self, task_p: pax_fiddle.Config) -> None:
        super().configure_optimizer(task_p)
        if self.MLPERF_REFERENCE:
            mlperf_reference.decay_embeddings(task_p)

    def _adds_separators(self) -> bool:
        return not self.MLPERF_REFERENCE

    def validate(self) -> None:
        if self.MLPERF_SUBMITTER:
            with failures.without_traceback():
                mlperf_log.require_library()
        super().validate()

    def trackers(self, job_dir: epath.PathLike) -> list[Tracker]:
        trackers = super().trackers(job_dir)
        if self.MLPERF_SUBMITTER:
            folder, chip = self.claim(job_dir).mirror.path, jax.devices()[0].device_kind
            spec = self.spec().overridden(
                {"DATA": self.corpora() or None}
            )  # raw files by their store
            trackers.append(mlperf_log.MLPerfLog(folder, spec, chip))
        return trackers
