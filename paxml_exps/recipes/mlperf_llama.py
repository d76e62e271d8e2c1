"""MLPerf's Llama 3.1 8B benchmark: what its rules fix, and its log."""

from typing import Any

import jax

from paxml_exps.catalog import mlperf
from paxml_exps.catalog.spec import Trait
from paxml_exps.training import failures
from paxml_exps.training.experiment import Experiment
from paxml_exps.training.tracking import mlperf_log
from paxml_exps.training.tracking.trackers import Tracker


class MLPerfLlamaRules(Experiment):
    """Put it first among the bases. `check` holds the experiment against the rules."""

    _traits = {Trait.MLPERF_LLAMA}

    ADAM_EPSILON: Any = mlperf.LLAMA_RULES["ADAM_EPSILON"]
    TARGET_LOG_PPLX: Any = mlperf.LLAMA_RULES["TARGET_LOG_PPLX"]
    NUM_TRAIN_STEPS = mlperf.LLAMA_STEPS
    LR_COS_DECAY_END: int | None = mlperf.LLAMA_STEPS

    def validate(self) -> None:
        if self.MLPERF_SUBMITTER:
            with failures.without_traceback():
                mlperf_log.require_library()
        super().validate()

    def trackers(self, job_dir: Any) -> list[Tracker]:
        trackers = super().trackers(job_dir)
        if self.MLPERF_SUBMITTER:
            folder, chip = self.claim(job_dir).mirror.path, jax.devices()[0].device_kind
            trackers.append(mlperf_log.MLPerfLog(folder, self.spec(), chip))
        return trackers
