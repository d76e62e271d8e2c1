"""The optimizer and its schedule as Megatron's flags."""

from paxml_exps.catalog.attributes import COSINE, EXPONENTIAL, FLAT, LINEAR, rows_in
from paxml_exps.catalog.attributes.budget import BUDGETS
from paxml_exps.catalog.optimizers import (
    OPTIMIZERS,
    optimizer_of,
    readers_of,
)
from paxml_exps.catalog.schedule import PREFIXES, Schedule
from paxml_exps.catalog.spec import Trait
from paxml_exps.errors import InputError
from paxml_exps.exchange.megatron.translation import Translation

_STYLES = {COSINE: "cosine", LINEAR: "linear", EXPONENTIAL: "exponential"}
_SAMPLES = 1000


def _rounded(rate: float) -> float:
    return float(f"{rate:.12g}")  # 6e-06, not 6.000000000000001e-06


def _exponential_gap(schedule: Schedule) -> float:
    """The largest gap between Megatron's curve and ours, over the peak."""
    floor = schedule.min_ratio
    return max(
        abs(floor + (1 - floor) * (2 * 0.5**done - 1) - floor**done)
        for done in (i / _SAMPLES for i in range(_SAMPLES))
    )


def _add_decay(t: Translation, schedule: Schedule) -> None:
    if schedule.min_ratio > 1:
        raise InputError(
            f"{PREFIXES[schedule.kind]}_MIN_RATIO is {schedule.min_ratio}, and Megatron's rate "
            "cannot rise after the warm-up. Use at most 1."
        )
    style, end = _STYLES[schedule.kind], int(schedule.decay_end)
    plateau = int(schedule.decay_start - schedule.warmup_steps)
    t.flags.update(min_lr=_rounded(schedule.peak * schedule.min_ratio), lr_decay_iters=end)
    if plateau <= 1 and schedule.kind != EXPONENTIAL:
        t.flags["lr_decay_style"] = style
        if plateau:
            t.differ("LR_SCHEDULE", "The decay starts one step earlier, and ends at the same step.")
        return
    t.flags.update(
        lr_decay_style="WSD",
        lr_wsd_decay_style=style,
        lr_wsd_decay_iters=end - int(schedule.decay_start),
    )
    if schedule.kind == EXPONENTIAL and (gap := _exponential_gap(schedule)) > 1e-9:
        t.differ(
            "LR_SCHEDULE",
            "Megatron's exponential decay has the same ends and another curve, up to "
            f"{gap:.1%} of the peak rate away.",
        )


def add_schedule(t: Translation) -> None:
    schedule = t.figures.schedule
    if schedule is None or schedule.kind not in (*_STYLES, FLAT):
        raise InputError(
            f"{t.spec.name} has a learning-rate schedule of its own, which cannot be exported. "
            "Use one that LR_SCHEDULE names."
        )
    t.covered("LEARNING_RATE", "LR_SCHEDULE", "WARMUP_END", "DECAY_END", *BUDGETS)
    for part in ("WARMUP", "DECAY_START", "DECAY_END", "MIN_RATIO", "MAX"):
        t.covered(*(f"{prefix}_{part}" for prefix in PREFIXES.values()))
    warmup, fraction = int(schedule.warmup_steps), t.choices.lr_warmup_fraction
    t.flags.update(train_iters=t.figures.steps, lr=_rounded(schedule.peak))
    if schedule.kind == FLAT:
        end = max(t.figures.steps, warmup + 1)  # Megatron wants it after the warm-up
        t.flags.update(min_lr=t.flags["lr"], lr_decay_iters=end, lr_decay_style="constant")
    else:
        _add_decay(t, schedule)
    if fraction is None:
        t.flags["lr_warmup_iters"] = warmup
    else:
        t.flags["lr_warmup_fraction"] = fraction
        steps = fraction * t.flags["lr_decay_iters"]
        t.differ("LR_SCHEDULE", f"As you chose, {steps:,.0f} steps warm up, not {warmup:,}.")


def _add_adam(t: Translation, chosen: str | None) -> None:
    scheduled = t.spec.has(Trait.CHOSEN_SCHEDULE)
    betas = t.read_or("ADAM_BETA1", 0.9), t.read_or("ADAM_BETA2", 0.999)
    epsilon = t.read_or("ADAM_EPSILON", 1e-6)
    root, threshold = t.read("ADAM_EPSILON_ROOT"), t.read_or("ADAM_CLIP_THRESHOLD", 1.0)
    if not (scheduled or chosen):  # Pax's default Adam reads none of those
        betas, epsilon, root, threshold = (0.9, 0.99), 1e-6, 0.0, 1.0
    t.flags.update(adam_beta1=betas[0], adam_beta2=betas[1], adam_eps=epsilon)
    if root and scheduled:
        t.differ("ADAM_EPSILON_ROOT", f"Nothing is added inside the root, where Pax adds {root}.")
    if threshold > 0 and not chosen:
        t.differ("ADAM_CLIP_THRESHOLD", f"An update's RMS is not limited to {threshold}.")


def add_optimizer(t: Translation) -> None:
    chosen, decay = optimizer_of(t.spec.values), t.read_or("WEIGHT_DECAY", 0.0)
    t.flags.update(weight_decay=decay, clip_grad=t.read_or("CLIP_GRADIENT_NORM_TO_VALUE", 5.0))
    _add_adam(t, chosen)
    t.covered("OPTIMIZER")
    t.covered(*(name for name in rows_in("rule") if chosen not in readers_of(name)))
    if chosen is not None and chosen != "adamw":
        if not OPTIMIZERS[chosen].exports_as_adamw:
            raise InputError(
                f"The script for Megatron cannot express OPTIMIZER={chosen}. To export the same "
                "model with AdamW, add --set OPTIMIZER=adamw"
            )
        t.differ(
            "OPTIMIZER",
            f"Megatron has no {chosen}. AdamW takes its place, at a rate not tuned for it.",
        )
    if t.read("SCHEDULE_FREE"):
        t.differ("SCHEDULE_FREE", "Momentum replaces the average of weights, at the flat rate.")
    else:
        t.covered("SCHEDULE_FREE_BETA")
    if t.read("NESTEROV") and chosen:
        t.differ("NESTEROV", "The momentum is plain.")
    if t.read("NORMALIZE_GRADIENTS") and chosen:
        unclipped = "" if t.flags["clip_grad"] else ", and nothing clips them"
        t.differ("NORMALIZE_GRADIENTS", f"Gradients are not normalized{unclipped}.")
    if decay:
        exempt = "also decays the embeddings" if chosen else "does not decay biases and norms"
        t.differ("WEIGHT_DECAY", f"Megatron {exempt}.")
