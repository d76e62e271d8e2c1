"""Rules about the optimizer and its schedule, and MLPerf's."""

from collections.abc import Iterator

from paxml_exps.catalog import mlperf
from paxml_exps.catalog.attributes import COSINE, FLAT, LINEAR
from paxml_exps.catalog.figures import schedule_of
from paxml_exps.catalog.mesh import global_batch
from paxml_exps.catalog.optimizers import optimizer_of
from paxml_exps.catalog.schedule import PREFIXES, Schedule
from paxml_exps.catalog.spec import Spec, Trait
from paxml_exps.catalog.terms.finding import Finding, either, error, warning
from paxml_exps.errors import InputError


def _name(spec: Spec, part: str) -> str | None:
    """The attribute behind a part of the schedule, if there is one."""
    if spec.has(Trait.CHOSEN_SCHEDULE):
        return f"{PREFIXES.get(spec.values.LR_SCHEDULE, 'LR_LRED')}_{part}"
    name = "WARMUP_END" if part == "WARMUP" else part
    return name if name in spec.settings else None


def _follows_attributes(spec: Spec) -> bool:
    if "LR_SCHEDULE" in spec.stated:  # its code builds another kind
        return False
    known = spec.traits & {Trait.MLP, Trait.TRANSFORMER}
    return spec.has(Trait.CHOSEN_SCHEDULE) or (bool(known) and not spec.has(Trait.UPSTREAM))


def schedule_order(spec: Spec) -> Iterator[Finding]:
    if not _follows_attributes(spec):
        return
    if spec.has(Trait.UPSTREAM) and spec.values.LR_SCHEDULE in (LINEAR, FLAT):
        yield error(
            "LR_SCHEDULE",
            f"Pax's own classes do not have LR_SCHEDULE={spec.values.LR_SCHEDULE}. "
            f"Use LR_SCHEDULE={COSINE}, or build on paxml_exps.params.",
        )
        return
    try:
        schedule = schedule_of(spec)
    except InputError as problem:
        yield error(str(problem).split()[0], str(problem))
        return
    warmup, start, end = schedule.warmup_steps, schedule.decay_start, schedule.decay_end
    if start < warmup:
        name = _name(spec, "DECAY_START")
        yield error(
            name,
            f"{name} ({start}) comes before the end of {_name(spec, 'WARMUP')} ({warmup}). "
            f"Use {name}={warmup + 1}.",
        )
    if end <= start and schedule.kind != FLAT:
        name = _name(spec, "DECAY_END")
        yield error(
            name,
            f"{name} ({end}) must come after the start of the decay ({start}). "
            f"Use at least {name}={max(start, warmup + 1) + 1}.",
        )


def rates(spec: Spec) -> Iterator[Finding]:
    if not _follows_attributes(spec):
        return
    schedule = schedule_of(spec)
    if schedule.peak == 0:
        yield warning("LEARNING_RATE", "LEARNING_RATE is 0, so no weight ever changes.")
    elif schedule.min_ratio > 1:
        name = _name(spec, "MIN_RATIO")
        yield warning(
            name,
            f"{name} ({schedule.min_ratio}) is over 1, so the rate rises from {schedule.peak:g} to "
            f"{schedule.peak * schedule.min_ratio:g} where it should decay. A tenth is {name}=0.1.",
        )


def weight_type(spec: Spec) -> Iterator[Finding]:
    if getattr(spec.values, "PARAM_DTYPE", None) != "bfloat16" or not spec.has(Trait.LLAMA):
        return
    if optimizer_of(spec.values):
        yield warning(
            "PARAM_DTYPE",
            "With PARAM_DTYPE=bfloat16, a step below about 1/512 of a weight is rounded away. "
            "PARAM_DTYPE=float32 with FPROP_DTYPE=bfloat16 computes as fast.",
        )
    else:
        yield error(
            "PARAM_DTYPE",
            "Pax's Adam would turn PARAM_DTYPE=bfloat16 back into float32. "
            "Use OPTIMIZER=adamw, or PARAM_DTYPE=float32.",
        )


def schedule_against_run(spec: Spec, schedule: Schedule, steps: int) -> Iterator[Finding]:
    """A run of epochs is held to it by `schedule_against_epochs`, once its steps are known."""
    if not spec.epochs:
        yield from _schedule_against(spec, schedule, steps)


def schedule_against_epochs(spec: Spec, schedule: Schedule, steps: int) -> Iterator[Finding]:
    said = f"NUM_TRAIN_EPOCHS ({spec.epochs:g}) takes {steps:,} step(s) on this data."
    for found in _schedule_against(spec, schedule, steps):
        yield warning("NUM_TRAIN_EPOCHS", f"{said} {found.message}")


def _schedule_against(spec: Spec, schedule: Schedule, steps: int) -> Iterator[Finding]:
    if steps == 0:
        return
    last = schedule.rate(steps - 1)
    if steps <= schedule.warmup_steps:
        name = _name(spec, "WARMUP")
        fix = f"{name}={steps // 10}" if name else f"NUM_TRAIN_STEPS={10 * schedule.warmup_steps}"
        yield warning(
            name or "NUM_TRAIN_STEPS",
            f"The run of {steps} steps ends inside the warm-up of {schedule.warmup_steps}: the "
            f"rate reaches only {last:.4g}, short of {schedule.peak:g}. {fix} gets past it.",
        )
    elif steps < schedule.decay_end:
        name = (steps > schedule.decay_start and _name(spec, "DECAY_END")) or "NUM_TRAIN_STEPS"
        fix = f"{name}={schedule.decay_end if name == 'NUM_TRAIN_STEPS' else steps}"
        yield warning(
            name,
            f"The run of {steps} steps ends before the decay does, at {schedule.decay_end}: the "
            f"last rate is {last:.3g}, not {schedule.peak * schedule.min_ratio:.3g}. "
            f"{fix} ends them together.",
        )


def untested_target(target: float | None, eval_interval: int | None) -> Iterator[Finding]:
    if target is not None and not eval_interval:
        yield warning(
            "TARGET_LOG_PPLX",
            f"TARGET_LOG_PPLX ({target}) is never tested, since validation is off. "
            "Use EVAL_INTERVAL_STEPS=100, or TARGET_LOG_PPLX=None.",
        )


def run_length(spec: Spec) -> Iterator[Finding]:
    """A CUSTOM experiment is held to the same on its real config."""
    if _follows_attributes(spec) and not spec.has(Trait.CUSTOM):
        a = spec.values
        yield from schedule_against_run(spec, schedule_of(spec), int(a.NUM_TRAIN_STEPS))
        yield from untested_target(a.TARGET_LOG_PPLX, a.EVAL_INTERVAL_STEPS)


def mlperf_rules(spec: Spec) -> Iterator[Finding]:
    a = spec.values
    if not spec.has(Trait.CHOSEN_SCHEDULE) or "PERCORE_BATCH_SIZE" not in spec.settings:
        return
    batch = global_batch(a)
    if batch and spec.has(Trait.UPSTREAM) and batch > mlperf.BATCHES[-1]:
        yield error(
            "PERCORE_BATCH_SIZE",
            f"PERCORE_BATCH_SIZE makes a global batch of {batch}, and Pax's own classes fail above "
            f"{mlperf.BATCHES[-1]}. Lower it, or build on paxml_exps.params.",
        )
        return
    if batch is None or not _follows_attributes(spec):
        return
    if not (spec.has(Trait.MLPERF) or a.LEARNING_RATE is None):
        return
    schedule = schedule_of(spec)
    if batch not in mlperf.BATCHES:
        yield warning(
            "PERCORE_BATCH_SIZE",
            f"PERCORE_BATCH_SIZE makes a global batch of {batch}, and MLPerf's rules cover "
            f"{either(mlperf.BATCHES)}. The rate is {schedule.learning_rate:g}, after "
            f"{schedule.warmup_steps} steps of warm-up.",
        )
        return
    if not spec.has(Trait.MLPERF):
        return
    rules = {
        "OPTIMIZER": None,
        "SCHEDULE_FREE": False,
        "LR_SCHEDULE": COSINE,
        "LEARNING_RATE": mlperf.learning_rate(batch),
        "LR_COS_WARMUP": mlperf.warmup_steps(batch),
        "LR_COS_DECAY_END": mlperf.decay_end(batch),
        "LR_COS_MIN_RATIO": mlperf.MIN_RATIO,
        "EVAL_INTERVAL_STEPS": mlperf.eval_interval(batch),
        "TARGET_LOG_PPLX": mlperf.TARGET_LOG_PPLX,
    }
    for name, required in rules.items():
        value = getattr(a, name, required)
        follows_rule = value is None and name.startswith(("LEARNING_", "LR_"))
        if value != required and not follows_rule:
            yield warning(
                name,
                f"{name} is {value}, but for a global batch of {batch} MLPerf's rules ask for "
                f"{name}={required}.",
            )
