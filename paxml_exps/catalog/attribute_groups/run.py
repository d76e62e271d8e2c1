"""The attributes that control a run."""

from paxml_exps.catalog.value_types import (
    BOOL,
    COUNT,
    INTERVAL,
    NON_NEGATIVE,
    NUMBER,
    STEPS,
    WHOLE,
    Type,
)

GROUPS: dict[str, dict[str, tuple[Type, str]]] = {
    "Run": {
        "NUM_TRAIN_STEPS": (STEPS, "Steps to train."),
        "TARGET_LOG_PPLX": (NUMBER.or_none(), "Stop once validation reaches this."),
        "EVAL_INTERVAL_STEPS": (STEPS.or_none(), "Steps between validations; 0: none at all."),
        "EVAL_AT_START": (BOOL, "Also validate the initial weights."),
        "SUMMARY_INTERVAL_STEPS": (INTERVAL, "Steps between summaries and rows of metrics.jsonl."),
        "CHECKPOINT_EVERY_N_STEPS": (INTERVAL, "Steps between checkpoints."),
        "CHECKPOINT_MAX_TO_KEEP": (COUNT.or_none(), "Newest checkpoints kept. None: all."),
        "PROFILER_CAPTURE_STEP": (WHOLE.or_none(), "Step at which Pax's profiler starts."),
        "PROFILER_NUM_STEPS": (WHOLE, "Steps that it covers."),
        "PROFILER_MIN_DURATION_SEC": (NON_NEGATIVE, "Its least duration."),
    },
}
