"""The attributes of the optimizer and its schedule."""

from paxml_exps.catalog.attributes.model import STORED_DTYPES
from paxml_exps.catalog.attributes.value_types import (
    BOOL,
    COUNT,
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
LINEAR = "linear_rampup_linear_decay"
FLAT = "linear_rampup_flat"

_OPTIMIZERS = one_of("adamw", "kron", "shampoo", "caspr")
_SHARE = Type("a number above 0, up to 1", lambda value: POSITIVE.accepts(value) and value <= 1)

GROUPS: dict[str, dict[str, tuple[Type, str]]] = {
    "Optimizer": {
        "OPTIMIZER": (_OPTIMIZERS.or_none(), "None: Pax's Adam, or adamw if SCHEDULE_FREE."),
        "LEARNING_RATE": (NON_NEGATIVE.or_none(), "Peak rate. None: MLPerf's for the batch."),
        "WEIGHT_DECAY": (NON_NEGATIVE.or_none(), "Decoupled weight decay."),
        "CLIP_GRADIENT_NORM_TO_VALUE": (NON_NEGATIVE.or_none(), "Global norm limit; 0: none."),
        "ADAM_BETA1": (FRACTION.or_none(), "Decay of the first moment."),
        "ADAM_BETA2": (FRACTION.or_none(), "Decay of the second moment."),
        "ADAM_EPSILON": (NON_NEGATIVE.or_none(), "Added outside the square root."),
        "ADAM_EPSILON_ROOT": (NON_NEGATIVE.or_none(), "Added inside the square root."),
        "ADAM_CLIP_THRESHOLD": (NUMBER.or_none(), "Limit on an update's RMS; 0 or less: none."),
        "NESTEROV": (BOOL, "Nesterov's momentum, with an OPTIMIZER."),
        "NORMALIZE_GRADIENTS": (BOOL, "Scale each weight's gradient to norm 1, with an OPTIMIZER."),
        "SCHEDULE_FREE": (BOOL, "Average the weights, in place of momentum and the rate's decay."),
        "SCHEDULE_FREE_BETA": (_SHARE, "The share of that average in the weights that train."),
        "KRON_UPDATE_PROBABILITY": (_SHARE, "Share of steps that refit; it falls to this from 1."),
        "KRON_INITIAL_SCALE": (POSITIVE, "Its square multiplies the first gradients."),
        "KRON_MAX_TRIANGULAR_SIZE": (COUNT, "A longer side of a matrix gets a diagonal factor."),
        "KRON_MEMORY_SAVE": (
            one_of("one_diag", "all_diag").or_none(),
            "A diagonal factor for each matrix's longer side, or for both.",
        ),
        "KRON_DTYPE": (STORED_DTYPES, "Type of Kron's factors."),
        "KRON_LAYERS_AT_ONCE": (COUNT.or_none(), "Scanned layers in a batch, say 8. None: all."),
        "SHAMPOO_BLOCK_SIZE": (COUNT, "Side of the blocks of Shampoo and CASPR."),
        "SHAMPOO_DECAY": (FRACTION, "Decay of their statistics."),
        "SHAMPOO_ROOT_INTERVAL": (COUNT, "Steps between their inverse roots."),
        "SHAMPOO_MAX_SIZE": (COUNT, "A matrix with a longer side takes RMSProp's step."),
    },
    "Schedule": {
        "DECAY_END": (STEPS, "End of the decay, where there is no LR_SCHEDULE."),
        "LR_SCHEDULE": (
            one_of(EXPONENTIAL, COSINE, LINEAR, FLAT),
            "Chooses LR_LRED_*, LR_COS_*, or for the last two LR_LINEAR_*.",
        ),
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
        "LR_LINEAR_WARMUP": (STEPS, "Steps of linear warm-up."),
        "LR_LINEAR_DECAY_START": (STEPS.or_none(), "Start of the decay. None: after warm-up."),
        "LR_LINEAR_DECAY_END": (STEPS, "Its last step."),
        "LR_LINEAR_MIN_RATIO": (NON_NEGATIVE, "Final rate over peak rate."),
        "LR_LINEAR_MAX": (POSITIVE, "Peak rate over LEARNING_RATE."),
    },
}
