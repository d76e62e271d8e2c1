"""The log of MLPerf's Llama 3.1 8B benchmark, through `mlperf-logging`."""

import logging
import time
import types
from pathlib import Path

from paxml_exps.catalog import figures
from paxml_exps.catalog.attributes import COSINE
from paxml_exps.catalog.checks import benchmark
from paxml_exps.catalog.mesh import Role, accumulation_steps, global_batch
from paxml_exps.catalog.optimizers import optimizer_of
from paxml_exps.catalog.spec import Spec
from paxml_exps.errors import InputError
from paxml_exps.training.tracking.trackers import RunState, Tracker, Validation

_log = logging.getLogger(__name__)

_LOADED_AT = time.time()


def require_library() -> types.ModuleType:
    try:
        from mlperf_logging.mllog import mllog
    except ImportError:
        raise InputError(
            "MLPERF_SUBMITTER needs a library. Run: pip install mlperf-logging"
        ) from None
    return mllog


def _settings(spec: Spec, platform: str) -> dict[str, object]:
    """Returns the settings as the run has them, whatever the benchmark's rules ask for."""
    a, found = spec.values, figures.derive(spec)
    schedule, mesh, batch = found.schedule, found.mesh, found.global_batch
    if not (schedule and mesh and batch):
        raise InputError("MLPerf's log states the mesh. Set ICI_MESH_SHAPE.")
    precision = "fp8" if a.USE_FP8 else {"float32": "fp32"}.get(a.FPROP_DTYPE, a.FPROP_DTYPE)
    kind = "cosine with linear warmup" if schedule.kind == COSINE else schedule.kind
    return {
        "submission_benchmark": "llama31_8b",
        "submission_org": a.MLPERF_SUBMITTER,
        "submission_status": "cloud",
        "submission_platform": f"{mesh.devices}x{platform}",
        "config_filename": spec.path,
        "seed": a.RANDOM_SEED,
        "global_batch_size": batch,
        "gradient_accumulation_steps": accumulation_steps(a),
        "micro_batch_size": max(batch // accumulation_steps(a) // mesh.splits[Role.BATCH], 1),
        "max_sequence_length": found.seq_len,
        "max_steps": found.steps,
        "train_samples": found.steps * batch,
        "eval_samples": a.EVAL_STEPS * (global_batch(a, training=False) or 0),
        "opt_name": optimizer_of(a) or "adam",
        "opt_base_learning_rate": schedule.peak,
        "opt_end_learning_rate": schedule.peak * schedule.min_ratio,
        "opt_learning_rate_warmup_steps": schedule.warmup_steps,
        "opt_learning_rate_decay_steps": schedule.decay_end - schedule.warmup_steps,
        "opt_learning_rate_decay_schedule": kind,
        "opt_adamw_beta_1": a.ADAM_BETA1,
        "opt_adamw_beta_2": a.ADAM_BETA2,
        "opt_adamw_epsilon": a.ADAM_EPSILON,
        "opt_adamw_weight_decay": a.WEIGHT_DECAY,
        "opt_gradient_clip_norm": a.CLIP_GRADIENT_NORM_TO_VALUE,
        "tensor_parallelism": mesh.splits[Role.TENSOR],
        "pipeline_parallelism": mesh.splits[Role.STAGE],
        "context_parallelism": mesh.splits[Role.SEQUENCE],
        "expert_parallelism": mesh.splits[Role.EXPERTS],
        **{
            f"lowest_numerical_precision_in_{part}": precision
            for part in ("linear", "attn", "comm")
        },
    }


class MLPerfLog(Tracker):
    """`folder` is on this machine. A start from a later step writes a file of its own.

    The division is "closed" only for a run that keeps every rule, from its first step on.
    """

    def __init__(self, folder: Path, spec: Spec, platform: str) -> None:
        self._folder, self._settings = folder, _settings(spec, platform)
        self._breaks_a_rule = any(benchmark.llama_rules(spec))
        self._batch = global_batch(spec.values) or 0
        self._lines = logging.Logger("mlperf")
        self._events = require_library().MLLogger(self._lines)
        self._is_in_block = False

    def _samples(self, step: int) -> dict[str, int]:
        return {"samples_count": step * self._batch}

    def start(self, step: int, total: int) -> None:
        if step >= total:
            return
        if step:
            _log.warning("MLPerf takes no resumed run. This start's log is mlperf-%d.log.", step)
        division = "open" if step or self._breaks_a_rule else "closed"
        _log.info("MLPerf's log puts this run in the %s division.", division)
        file = self._folder / (f"mlperf-{step}.log" if step else "mlperf.log")
        self._lines.addHandler(logging.FileHandler(file, "w"))
        self._events.event("cache_clear", False, time_ms=round(1000 * _LOADED_AT))
        self._events.start("init_start", time_ms=round(1000 * _LOADED_AT))
        for key, value in (self._settings | {"submission_division": division}).items():
            self._events.event(key, value)
        self._events.end("init_stop")
        self._events.start("run_start")

    def step(self, step: int, loss: float, tokens_per_second: float) -> None:
        if not self._is_in_block:
            self._events.start("block_start", metadata=self._samples(step - 1))
        self._is_in_block = True

    def _end_block(self, step: int) -> None:
        if self._is_in_block:
            self._events.end("block_stop", metadata=self._samples(step))
        self._is_in_block = False

    def validation(self, validation: Validation) -> None:
        samples = self._samples(validation.step)
        self._events.event("eval_accuracy", validation.eval_log_pplx, metadata=samples)
        self._end_block(validation.step)

    def finish(self, state: RunState, step: int) -> None:
        self._end_block(step)
        status = "success" if state is RunState.TARGET_REACHED else "aborted"
        self._events.end("run_stop", metadata={"status": status, **self._samples(step)})
        for handler in self._lines.handlers:
            handler.close()
