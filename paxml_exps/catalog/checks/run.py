"""Rules about the controls of a run."""

from collections.abc import Iterator

from paxml_exps.catalog.attributes import SOURCES_OF_WEIGHTS
from paxml_exps.catalog.mesh import accumulation_steps
from paxml_exps.catalog.spec import STEPS, Spec, Trait
from paxml_exps.catalog.terms.finding import Finding, error, warning


def start(spec: Spec) -> Iterator[Finding]:
    get = vars(spec.values).get
    if not (step := get("INITIAL_STEP")):
        return
    if get("INITIAL_WEIGHTS"):
        yield warning(
            "INITIAL_STEP",
            f"INITIAL_WEIGHTS starts the optimizer's state at zero, but INITIAL_STEP ({step}) "
            "gives it the rate and the bias correction of that step, so the first updates are off "
            "in size. Use INITIAL_CHECKPOINT, or remove INITIAL_STEP.",
        )
    if (get("INITIAL_WEIGHTS") or get("INITIAL_CHECKPOINT")) and get(STEPS) and not spec.epochs:
        yield from steps_left("INITIAL_STEP", step, int(spec.values.NUM_TRAIN_STEPS))


def steps_left(name: str, first: int, last: int) -> Iterator[Finding]:
    if first >= last:
        yield warning(
            name,
            f"With {name} the run starts at step {first:,}, and it ends at {last:,}, so it trains "
            f"nothing. Steps count from 0: for {last:,} more, use {STEPS}={first + last}.",
        )


def controls(spec: Spec) -> Iterator[Finding]:
    get = vars(spec.values).get
    if get("INITIAL_CHECKPOINT") and get("INITIAL_WEIGHTS"):
        yield error(
            "INITIAL_WEIGHTS",
            "INITIAL_CHECKPOINT and INITIAL_WEIGHTS are both set, and a run has one source of "
            "weights. Keep the first to take the optimizer's state too, or else the second.",
        )
    if get("BRANCH_FROM"):
        is_set = get("INITIAL_STEP") is not None and "INITIAL_STEP"
        if other := next(filter(get, SOURCES_OF_WEIGHTS[1:]), is_set):
            yield error(
                "BRANCH_FROM",
                f"A branch takes its weights and its step from its parent. Use {other}=None.",
            )
    elif get("INITIAL_STEP") is not None and not any(map(get, SOURCES_OF_WEIGHTS)):
        yield warning(
            "INITIAL_STEP",
            f"INITIAL_STEP ({get('INITIAL_STEP')}) has no effect: the weights are random. "
            "Set INITIAL_CHECKPOINT too, or remove it.",
        )
    is_synthetic = spec.has(Trait.SYNTHETIC) and not spec.has(Trait.OWN_INPUT)
    for name, what in (
        ("HELLASWAG_INTERVAL_STEPS", "HellaSwag"),
        ("SAMPLE_INTERVAL_STEPS", "Sampling"),
    ):
        if get(name) and (is_synthetic or spec.has(Trait.MLP)):
            yield error(
                name,
                f"{what} needs a transformer that trains on text, with a tokenizer. "
                f"Use {name}=None.",
            )
    if get("NUM_TRAIN_EPOCHS") and is_synthetic:
        yield error(
            "NUM_TRAIN_EPOCHS", f"Synthetic data has no end. Use {STEPS}, not NUM_TRAIN_EPOCHS."
        )
    elif get("NUM_TRAIN_EPOCHS") and spec.settings[STEPS].by_user and STEPS not in spec.overrides:
        yield warning(
            STEPS,
            f"{STEPS} ({get(STEPS)}) has no effect: NUM_TRAIN_EPOCHS sets the run's length. "
            "Remove one of them.",
        )
    is_cut = get("EVAL_STEPS", -1) > 0 and not spec.has(Trait.MLPERF_LLAMA)  # which asks for it
    if is_cut and get("TARGET_LOG_PPLX") is not None:
        yield warning(
            "EVAL_STEPS",
            f"TARGET_LOG_PPLX ({get('TARGET_LOG_PPLX')}) is tested on only the first EVAL_STEPS "
            f"({get('EVAL_STEPS')}) batches of the validation set. EVAL_STEPS=-1 scores it all.",
        )
    if accumulation_steps(spec.values) > 1 and get("USE_FP8"):
        yield error(
            "GRADIENT_ACCUMULATION_STEPS",
            "USE_FP8 carries its scales in the gradients, which accumulation would average. "
            "Use GRADIENT_ACCUMULATION_STEPS=1, or USE_FP8=False.",
        )
