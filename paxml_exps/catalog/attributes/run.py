"""The attributes that control a run."""

from paxml_exps.catalog.attributes.value_types import (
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
_SPAN = POSITIVE.up_to(1e9)
_SEED = Type("a whole number from 0 to 2147483647", lambda v: WHOLE.accepts(v) and v < 2**31)

GROUPS: dict[str, dict[str, tuple[Type, str]]] = {
    "Run": {
        "JOB_DIR": (TEXT.or_none(), "The job folder, where `run` is given no --job-dir."),
        "NUM_TRAIN_STEPS": (STEPS, "Steps to train."),
        "NUM_TRAIN_EPOCHS": (_SPAN.or_none(), "Passes over the data, in place of the steps."),
        "GRADIENT_ACCUMULATION_STEPS": (COUNT, "Passes an update; multiplies the global batch."),
        "RANDOM_SEED": (_SEED, "Seed of the initial weights and of dropout."),
        "ALLOW_TF32": (BOOL, "False: float32 products in full precision, on GPU and TPU."),
        "MAX_SKIPPED_UPDATES": (COUNT.or_none(), "So many in a row end the run. None: never."),
        "TARGET_LOG_PPLX": (NUMBER.or_none(), "Stop once validation reaches this."),
        "EVAL_INTERVAL_STEPS": (STEPS.or_none(), "Steps between validations; 0: none at all."),
        "EVAL_AT_START": (BOOL, "Also validate the initial weights."),
        "EVAL_STEPS": (_COUNT_OR_ALL, "Batches a validation; negative: the whole set."),
        "EVAL_TIMEOUT_SECONDS": (_SPAN.or_none(), "Cuts a validation short, and marks it so."),
        "HELLASWAG_INTERVAL_STEPS": (STEPS.or_none(), "Steps between HellaSwag scores; 0: none."),
        "HELLASWAG_FILE": (TEXT.or_none(), "Its items. None: the public set, downloaded once."),
    },
    "Checkpoints": {
        "CHECKPOINT_EVERY_N_STEPS": (INTERVAL, "Steps between checkpoints."),
        "CHECKPOINT_MAX_TO_KEEP": (COUNT.or_none(), "Newest checkpoints kept. None: all."),
        "CHECKPOINT_MILESTONE_STEPS": (INTERVAL.or_none(), "Steps between those kept for good."),
        "CHECKPOINT_OCDBT": (BOOL, "Few, large files. False: the layout of stock Pax's default."),
        "INITIAL_CHECKPOINT": (TEXT.or_none(), "Start with its weights, optimizer state and step."),
        "INITIAL_WEIGHTS": (TEXT.or_none(), "Start with this checkpoint's weights alone."),
        "INITIAL_STEP": (WHOLE.or_none(), "The step to start at with either. None: see Running."),
    },
    "Hosts": {
        "SLOW_HOST_ACTION": (one_of("warn", "exit", "ignore"), "exit: checkpoint, and exit 75."),
        "SLOW_HOST_WINDOW_STEPS": (COUNT, "Steps averaged; a slowdown must last two windows."),
        "HOST_TIMEOUT_SECONDS": (_SPAN.or_none(), "Several hosts exit after so long at a halt."),
    },
    "Reporting": {
        "SUMMARY_INTERVAL_STEPS": (INTERVAL, "Steps between summaries and rows of metrics.jsonl."),
        "LOG_INTERVAL_STEPS": (INTERVAL.or_none(), "Steps between losses in Pax's log."),
        "EVAL_LOG_INTERVAL_STEPS": (COUNT.or_none(), "Batches between lines during a validation."),
        "WANDB_PROJECT": (TEXT.or_none(), "Report to this Weights & Biases project."),
        "WANDB_ENTITY": (TEXT.or_none(), "Its user or team. None: your default."),
        "WANDB_MODE": (one_of("online", "offline", "disabled"), "offline: for `wandb sync`."),
        "PROFILER_CAPTURE_STEP": (WHOLE.or_none(), "Step after which JAX's profiler starts."),
        "PROFILER_NUM_STEPS": (WHOLE, "Steps that it covers."),
        "PROFILER_MIN_DURATION_SEC": (NON_NEGATIVE, "Its least duration."),
    },
}
