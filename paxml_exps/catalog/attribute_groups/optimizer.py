"""The attributes of the optimizer and its schedule."""

from paxml_exps.catalog.value_types import (
    FRACTION,
    NON_NEGATIVE,
    NUMBER,
    POSITIVE,
    STEPS,
    Type,
    one_of,
)

EXPONENTIAL = "linear_rampup_exponential_decay"
COSINE = "linear_rampup_cosine_decay"

GROUPS: dict[str, dict[str, tuple[Type, str]]] = {
    "Optimizer": {
        "LEARNING_RATE": (NON_NEGATIVE.or_none(), "Peak rate. None: MLPerf's for the batch."),
        "WEIGHT_DECAY": (NON_NEGATIVE.or_none(), "Decoupled weight decay."),
        "CLIP_GRADIENT_NORM_TO_VALUE": (NON_NEGATIVE.or_none(), "Global norm limit; 0: none."),
        "ADAM_BETA1": (FRACTION.or_none(), "Decay of the first moment."),
        "ADAM_BETA2": (FRACTION.or_none(), "Decay of the second moment."),
        "ADAM_EPSILON": (NON_NEGATIVE.or_none(), "Added outside the square root."),
        "ADAM_EPSILON_ROOT": (NON_NEGATIVE.or_none(), "Added inside the square root."),
        "ADAM_CLIP_THRESHOLD": (NUMBER.or_none(), "Limit on an update's RMS; 0 or less: none."),
    },
    "Schedule": {
        "DECAY_END": (STEPS, "End of the decay, where there is no LR_SCHEDULE."),
        "LR_SCHEDULE": (one_of(EXPONENTIAL, COSINE), "Chooses LR_LRED_* or LR_COS_*."),
        "LR_LRED_WARMUP": (STEPS, "Steps of linear warm-up."),
        "LR_LRED_DECAY_START": (STEPS, "First step of the exponential decay."),
        "LR_LRED_DECAY_END": (STEPS, "Its last step."),
        "LR_LRED_MIN_RATIO": (POSITIVE, "Final rate over peak rate."),
        "LR_LRED_MAX": (POSITIVE, "Peak rate over LEARNING_RATE."),
        "LR_COS_WARMUP": (STEPS.or_none(), "Steps of linear warm-up. None: MLPerf's."),
        "LR_COS_DECAY_START": (STEPS.or_none(), "First step of the cosine. None: after warm-up."),
        "LR_COS_DECAY_END": (STEPS.or_none(), "Its last step. None: MLPerf's."),
        "LR_COS_MIN_RATIO": (NON_NEGATIVE, "Final rate over peak rate."),
        "LR_COS_MAX": (POSITIVE, "Peak rate over LEARNING_RATE."),
    },
}
