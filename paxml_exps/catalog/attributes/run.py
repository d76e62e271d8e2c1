"""The attributes that control a run."""

import re
from typing import Any, Literal

from paxml_exps.catalog.terms.rows import Fact, row
from paxml_exps.catalog.terms.traits import Trait
from paxml_exps.catalog.terms.value_types import (
    BOOL,
    COUNT,
    INTERVAL,
    NON_NEGATIVE,
    NUMBER,
    POSITIVE,
    STEPS,
    TEXT,
    WHOLE,
    Type,
    one_of,
)

_COUNT_OR_ALL = Type(
    "a whole number above 0, or -1",
    lambda value: type(value) is int and value != 0,
)
_PATTERNS = Type(
    "a pattern, or a list of them, such as ['*.gate']",
    lambda value: all(map(TEXT.accepts, value if isinstance(value, list) and value else [value])),
    is_text=True,
)
_SPAN = POSITIVE.up_to(1e9)
_SEED = Type("a whole number from 0 to 2147483647", lambda v: WHOLE.accepts(v) and v < 2**31)
_PROMPTS = Type(
    "text, or a list of texts",
    lambda value: all(
        isinstance(each, str) for each in (value if isinstance(value, list) and value else [value])
    ),
    is_text=True,
)
# This option of the TPU's compiler changes the random numbers, so a free attribute cannot set it.
SPLIT_GENERATOR = "xla_tpu_spmd_rng_bit_generator_unsafe"


def _is_compiler_option(name: str, value: object) -> bool:
    is_named = bool(re.fullmatch(r"xla_\w+", str(name))) and name != SPLIT_GENERATOR
    return is_named and isinstance(value, str | int | float | None)


_COMPILER_OPTIONS = Type(
    "values by name, as in {'xla_tpu_scoped_vmem_limit_kib': 65536} (the flag for random numbers "
    "belongs in LIBTPU_INIT_ARGS)",
    lambda value: isinstance(value, dict) and all(_is_compiler_option(*o) for o in value.items()),
)


def _of_samples(type_: Type, meaning: str, default: object) -> Any:
    """Pax's decoding modes read them too."""
    needs, family = "SAMPLE_INTERVAL_STEPS", Trait.PROTECTED
    facts = Fact.SAME_SCORES, Fact.FREE
    return row(type_, meaning, *facts, needs=needs, family=family, default=default)


class RunControls:
    """Run"""

    JOB_DIR: str | None = row(
        TEXT.or_none(), "The job folder, where `run` is given no --job-dir.", Fact.FREE
    )
    NUM_TRAIN_STEPS: int = row(STEPS, "Steps to train.", Fact.FREE, field="train.num_train_steps")
    NUM_TRAIN_EPOCHS: float | None = row(
        _SPAN.or_none(), "Passes over the data, in place of the steps.", Fact.REAL_RUN, Fact.FREE
    )
    GRADIENT_ACCUMULATION_STEPS: int = row(COUNT, "Passes an update; multiplies the global batch.")
    RANDOM_SEED: int = row(
        _SEED, "Seed of the initial weights and of dropout.", field="train.random_seed"
    )
    ALLOW_TF32: bool = row(BOOL, "False: float32 products in full precision, on GPU and TPU.")
    TPU_COMPILER_OPTIONS: dict[str, str | float | None] | None = row(
        _COMPILER_OPTIONS.or_none(),
        "Options for the TPU's compiler, on top of ours. A value of None removes one.",
        Fact.FREE,
        family=Trait.PROTECTED,
    )
    ACCEPT_CHANGES: bool = row(
        BOOL,
        "Go on although the settings, code or data differ from the record.",
        Fact.FREE,
        family=Trait.PROTECTED,
        default=False,
    )
    MAX_SKIPPED_UPDATES: int | None = row(
        COUNT.or_none(),
        "So many in a row cause a rollback, or else end the run. None: never.",
        Fact.FREE,
        family=Trait.PROTECTED,
        default=10,
    )
    SPIKE_RECOVERY: bool = row(
        BOOL,
        "Skip an update whose loss is far too high, and go back if it stays so.",
        Fact.SAME_SCORES,
        Fact.NEVER_GOLDEN,
        family=Trait.PROTECTED,
        default=True,
        formerly=False,
    )
    SPIKE_DEVIATIONS: float = row(
        _SPAN,
        "Standard deviations above the recent losses that make a spike.",
        Fact.SAME_SCORES,
        needs="SPIKE_RECOVERY",
        family=Trait.PROTECTED,
        default=6.0,
    )
    MAX_ROLLBACKS: int = row(
        WHOLE,
        "Times that a run goes back, before it ends as diverged.",
        Fact.FREE,
        needs="SPIKE_RECOVERY",
        family=Trait.PROTECTED,
        default=3,
    )
    TARGET_LOG_PPLX: float | None = row(
        NUMBER.or_none(), "Stop once validation reaches this.", Fact.FREE
    )
    EVAL_INTERVAL_STEPS: int | None = row(
        STEPS.or_none(),
        "Steps between validations; 0: none at all.",
        Fact.FREE,
        field="train.eval_interval_steps",
    )
    EVAL_AT_START: bool = row(
        BOOL,
        "Also validate the initial weights.",
        Fact.FREE,
        needs="EVAL_INTERVAL_STEPS HELLASWAG_INTERVAL_STEPS SAMPLE_INTERVAL_STEPS",
    )
    EVAL_STEPS: int = row(
        _COUNT_OR_ALL, "Batches a validation; negative: the whole set.", needs="EVAL_INTERVAL_STEPS"
    )
    EVAL_TIMEOUT_SECONDS: float | None = row(
        _SPAN.or_none(),
        "Cuts a validation short, and marks it so.",
        Fact.REAL_RUN,
        Fact.FREE,
        needs="EVAL_INTERVAL_STEPS",
    )
    HELLASWAG_INTERVAL_STEPS: int | None = row(
        STEPS.or_none(), "Steps between HellaSwag scores; 0: none.", Fact.REAL_RUN, Fact.FREE
    )
    HELLASWAG_FILE: str | None = row(
        TEXT.or_none(),
        "Its items. None: the public set, downloaded once.",
        Fact.PATH,
        Fact.REAL_RUN,
        Fact.FREE,
        needs="HELLASWAG_INTERVAL_STEPS",
    )
    SAMPLE_INTERVAL_STEPS: int | None = row(
        STEPS.or_none(),
        "Steps between samples of text; 0: none.",
        Fact.REAL_RUN,
        Fact.SAME_SCORES,
        Fact.FREE,
        family=Trait.PROTECTED,
    )
    SAMPLE_PROMPTS: str | list[str] | None = _of_samples(
        _PROMPTS.or_none(), "The texts that they continue. None: the start of a document.", None
    )
    SAMPLE_MAX_TOKENS: int = _of_samples(COUNT, "The most new tokens of a sample.", 64)
    SAMPLE_TEMPERATURE: float = _of_samples(NON_NEGATIVE, "Their temperature; 0: greedy.", 1.0)


class Checkpoints:
    """Checkpoints"""

    CHECKPOINT_EVERY_N_STEPS: int = row(
        INTERVAL, "Steps between checkpoints.", field="train.save_interval_steps"
    )
    CHECKPOINT_EVERY_MINUTES: float | None = row(
        _SPAN.or_none(),
        "Also save once the last checkpoint is this old. None: only by steps.",
        Fact.REAL_RUN,
        family=Trait.PROTECTED,
    )
    CHECKPOINT_MAX_TO_KEEP: int | None = row(
        COUNT.or_none(), "Newest checkpoints kept. None: all.", field="train.save_max_to_keep"
    )
    CHECKPOINT_MILESTONE_STEPS: int | None = row(
        INTERVAL.or_none(), "Steps between those kept for good."
    )
    CHECKPOINT_OCDBT: bool = row(
        BOOL,
        "Few, large files. False: the layout of stock Pax's default.",
        family=Trait.PROTECTED,
        default=True,
    )
    INITIAL_CHECKPOINT: str | None = row(
        TEXT.or_none(),
        "Start with its weights, optimizer state and step.",
        Fact.PATH,
        Fact.REAL_RUN,
    )
    INITIAL_WEIGHTS: str | None = row(
        TEXT.or_none(), "Start with this checkpoint's weights alone.", Fact.PATH, Fact.REAL_RUN
    )
    NEW_WEIGHTS: str | list[str] | None = row(
        _PATTERNS.or_none(),
        "The weights that INITIAL_WEIGHTS leaves out. They start afresh.",
        Fact.REAL_RUN,
        needs="INITIAL_WEIGHTS",
        family=Trait.PROTECTED,
    )
    BRANCH_FROM: str | None = row(
        TEXT.or_none(),
        "Go on from this checkpoint, and from its place in the data.",
        Fact.PATH,
        Fact.REAL_RUN,
        family=Trait.PROTECTED,
    )
    INITIAL_STEP: int | None = row(
        WHOLE.or_none(), "The step to start at with either. None: see Running.", Fact.REAL_RUN
    )


class Hosts:
    """Hosts"""

    SLOW_HOST_ACTION: str = row(one_of("warn", "exit", "ignore"), "exit: checkpoint, and exit 75.")
    SLOW_HOST_WINDOW_STEPS: int = row(COUNT, "Steps averaged; a slowdown must last two windows.")
    HOST_TIMEOUT_SECONDS: float | None = row(
        _SPAN.or_none(), "Several hosts exit after so long at a halt."
    )


class Reporting:
    """Reporting"""

    SUMMARY_INTERVAL_STEPS: int = row(
        INTERVAL,
        "Steps between summaries and rows of metrics.jsonl.",
        field="train.summary_interval_steps",
    )
    LOG_INTERVAL_STEPS: int | None = row(
        INTERVAL.or_none(),
        "Steps between losses in Pax's log.",
        field="train.log_train_output_interval_steps",
    )
    EVAL_LOG_INTERVAL_STEPS: int | None = row(
        COUNT.or_none(), "Batches between lines during a validation.", needs="EVAL_INTERVAL_STEPS"
    )
    WANDB_PROJECT: str | None = row(
        TEXT.or_none(), "Report to this Weights & Biases project.", Fact.REAL_RUN
    )
    WANDB_ENTITY: str | None = row(
        TEXT.or_none(), "Its user or team. None: your default.", needs="WANDB_PROJECT"
    )
    WANDB_MODE: Literal["online", "offline", "disabled"] = row(
        one_of("online", "offline", "disabled"), "offline: for `wandb sync`.", needs="WANDB_PROJECT"
    )
    MLPERF_SUBMITTER: str | None = row(
        TEXT.or_none(),
        "Write MLPerf's log, in the name of this organisation.",
        Fact.REAL_RUN,
        family=Trait.MLPERF_LLAMA,
    )
    PROFILER_CAPTURE_STEP: int | None = row(
        WHOLE.or_none(),
        "Step after which JAX's profiler starts.",
        Fact.REAL_RUN,
        field="train.profiler_capture_step",
    )
    PROFILER_NUM_STEPS: int = row(
        WHOLE,
        "Steps that it covers.",
        needs="PROFILER_CAPTURE_STEP",
        field="train.profiler_num_steps",
    )
    PROFILER_MIN_DURATION_SEC: float = row(
        NON_NEGATIVE,
        "Its least duration.",
        needs="PROFILER_CAPTURE_STEP",
        field="train.profiler_min_duration_sec",
    )
