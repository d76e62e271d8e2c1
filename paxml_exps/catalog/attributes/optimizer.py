"""The attributes of the optimizer and its schedule."""

from typing import Any

from paxml_exps.catalog.layers.shared_rows import STORED_DTYPES
from paxml_exps.catalog.terms.rows import Fact, row
from paxml_exps.catalog.terms.traits import Trait
from paxml_exps.catalog.terms.value_types import (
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

_OPTIMIZERS = one_of("adamw", "kron", "shampoo", "caspr", "muon")
_SHARE = Type("a number above 0, up to 1", lambda value: POSITIVE.accepts(value) and value <= 1)


def _own(type_: Type, meaning: str, field: str, default: object, *facts: Fact, **more: Any) -> Any:
    """A setting of the optimizers that have its prefix. `field` is one of their class."""
    more.update(field=f"rule.{field}", family=Trait.TRANSFORMER, default=default)
    return row(type_, meaning, *facts, **more)


def _released(type_: Type, meaning: str, field: str, default: object, *facts: Fact) -> Any:
    return _own(type_, meaning, field, default, Fact.GOLDEN, *facts)


class Optimizer:
    """Optimizer"""

    OPTIMIZER: str | None = row(
        _OPTIMIZERS.or_none(), "None: Pax's Adam, or adamw if SCHEDULE_FREE.", Fact.OPTIMIZER_STATE
    )
    LEARNING_RATE: float | None = row(
        NON_NEGATIVE.or_none(),
        "Peak rate. None: MLPerf's for the batch.",
        field="optimizer.learning_rate",
    )
    WEIGHT_DECAY: float | None = row(
        NON_NEGATIVE.or_none(), "Decoupled weight decay.", field="optimizer.weight_decay"
    )
    CLIP_GRADIENT_NORM_TO_VALUE: float | None = row(
        NON_NEGATIVE.or_none(),
        "Global norm limit; 0: none.",
        Fact.ZERO_IS_DEFAULT_UPSTREAM,
        field="optimizer.clip_gradient_norm_to_value",
    )
    ADAM_BETA1: float | None = row(
        FRACTION.or_none(),
        "Decay of the first moment.",
        Fact.ZERO_IS_DEFAULT_UPSTREAM,
        field="adam.beta1",
    )
    ADAM_BETA2: float | None = row(
        FRACTION.or_none(),
        "Decay of the second moment.",
        Fact.ZERO_IS_DEFAULT_UPSTREAM,
        field="adam.beta2",
    )
    ADAM_EPSILON: float | None = row(
        NON_NEGATIVE.or_none(),
        "Added outside the square root.",
        Fact.ZERO_IS_DEFAULT_UPSTREAM,
        field="adam.epsilon",
    )
    ADAM_EPSILON_ROOT: float | None = row(NON_NEGATIVE.or_none(), "Added inside the square root.")
    ADAM_CLIP_THRESHOLD: float | None = row(
        NUMBER.or_none(),
        "Limit on an update's RMS; 0 or less: none.",
        Fact.ZERO_IS_DEFAULT_UPSTREAM,
    )
    NESTEROV: bool = row(BOOL, "Nesterov's momentum, with an OPTIMIZER.")
    NORMALIZE_GRADIENTS: bool = row(
        BOOL, "Scale each weight's gradient to norm 1, with an OPTIMIZER."
    )
    SCHEDULE_FREE: bool = row(
        BOOL,
        "Average the weights, in place of momentum and the rate's decay.",
        Fact.OPTIMIZER_STATE,
    )
    SCHEDULE_FREE_BETA: float = row(
        _SHARE, "The share of that average in the weights that train.", needs="SCHEDULE_FREE"
    )
    KRON_UPDATE_PROBABILITY: float = _released(
        _SHARE, "Share of steps that refit; it falls to this from 1.", "final_probability", 0.03
    )
    KRON_INITIAL_SCALE: float = _released(
        POSITIVE, "Its square multiplies the first gradients.", "initial_scale", 1.0
    )
    KRON_MAX_TRIANGULAR_SIZE: int = _released(
        COUNT,
        "A longer side of a matrix gets a diagonal factor.",
        "max_triangular_size",
        8192,
        Fact.OPTIMIZER_STATE,
    )
    KRON_MEMORY_SAVE: str | None = _released(
        one_of("one_diag", "all_diag").or_none(),
        "A diagonal factor for each matrix's longer side, or for both.",
        "memory_save_mode",
        None,
        Fact.OPTIMIZER_STATE,
    )
    KRON_DTYPE: str = _released(
        STORED_DTYPES, "Type of Kron's factors.", "factor_dtype", "float32", Fact.OPTIMIZER_STATE
    )
    KRON_LAYERS_AT_ONCE: int | None = _released(
        COUNT.or_none(),
        "The matrices in one of a device's batches, say 8. None: all.",
        "layers_at_once",
        None,
    )
    KRON_TPU_GENERATOR: bool = _own(
        BOOL,
        "On a TPU, refit with the chip's random numbers, which depend on the mesh.",
        "tpu_generator",
        False,
        formerly=True,
    )
    SHAMPOO_BLOCK_SIZE: int = _released(
        COUNT, "Side of the blocks of Shampoo and CASPR.", "block_size", 256, Fact.OPTIMIZER_STATE
    )
    SHAMPOO_DECAY: float = _released(
        FRACTION, "Decay of their statistics.", "statistics_decay", 0.999
    )
    SHAMPOO_RIDGE: float = _own(
        FRACTION,
        "Share of the statistics' largest eigenvalue that is added to each before a root.",
        "ridge",
        0.01,
        formerly=0.0,
    )
    SHAMPOO_ROOT_INTERVAL: int = _released(
        COUNT, "Steps between their inverse roots.", "root_interval", 25
    )
    SHAMPOO_MAX_SIZE: int = _released(
        COUNT,
        "A matrix with a longer side takes RMSProp's step.",
        "max_size",
        8192,
        Fact.OPTIMIZER_STATE,
    )
    MUON_BETA: float = _own(
        FRACTION, "Decay of Muon's momentum, which is Nesterov's.", "momentum_decay", 0.95
    )
    MUON_STEPS: int = _own(COUNT.up_to(100), "Its Newton-Schulz iterations.", "iterations", 5)
    MUON_RMS: float = _own(POSITIVE, "The RMS of its step; about that of AdamW's.", "rms", 0.2)


class Schedule:
    """Schedule"""

    WARMUP_END: int = row(STEPS, "End of the warm-up, where there is no LR_SCHEDULE. Unset: 4,000.")
    DECAY_END: int = row(STEPS, "End of the decay, where there is no LR_SCHEDULE.")
    LR_SCHEDULE: str = row(
        one_of(EXPONENTIAL, COSINE, LINEAR, FLAT),
        "Chooses LR_LRED_*, LR_COS_*, or for the last two LR_LINEAR_*.",
    )
    LR_LRED_WARMUP: int = row(STEPS, "Steps of linear warm-up.")
    LR_LRED_DECAY_START: int = row(STEPS, "First step of the exponential decay.")
    LR_LRED_DECAY_END: int = row(STEPS, "Its last step.")
    LR_LRED_MIN_RATIO: float = row(POSITIVE, "Final rate over peak rate.")
    LR_LRED_MAX: float = row(POSITIVE, "Peak rate over LEARNING_RATE.")
    LR_COS_WARMUP: int | None = row(STEPS.or_none(), "Steps of linear warm-up. None: MLPerf's.")
    LR_COS_DECAY_START: int | None = row(
        STEPS.or_none(), "First step of the cosine. None: after warm-up."
    )
    LR_COS_DECAY_END: int | None = row(STEPS.or_none(), "Its last step. None: MLPerf's.")
    LR_COS_MIN_RATIO: float = row(NON_NEGATIVE, "Final rate over peak rate.")
    LR_COS_MAX: float = row(POSITIVE, "Peak rate over LEARNING_RATE.")
    LR_LINEAR_WARMUP: int = row(STEPS, "Steps of linear warm-up.")
    LR_LINEAR_DECAY_START: int | None = row(
        STEPS.or_none(), "Start of the decay. None: after warm-up."
    )
    LR_LINEAR_DECAY_END: int = row(STEPS, "Its last step.")
    LR_LINEAR_MIN_RATIO: float = row(NON_NEGATIVE, "Final rate over peak rate.")
    LR_LINEAR_MAX: float = row(POSITIVE, "Peak rate over LEARNING_RATE.")
