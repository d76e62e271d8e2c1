"""The data, validation, checkpoints and reporting as Megatron's flags."""

import operator
import os
import re

from paxml_exps import json_input
from paxml_exps.catalog import inputs
from paxml_exps.catalog.corpora import chats
from paxml_exps.catalog.mesh import global_batch
from paxml_exps.catalog.spec import STEPS, Trait
from paxml_exps.errors import InputError
from paxml_exps.exchange.megatron.translation import Translation

_EVAL_ITERS = 10  # where the experiment has no number
_MANY_SAMPLES = 10**9
_SHARE = r"\d+(\.\d+)?"
_ONLY_WITH = {
    "PROFILER_CAPTURE_STEP": ("PROFILER_NUM_STEPS", "PROFILER_MIN_DURATION_SEC"),
    "HELLASWAG_INTERVAL_STEPS": ("HELLASWAG_FILE",),
    "TRAIN_MIXTURE": ("TRAIN_SPLIT",),
    "EVAL_MIXTURE": ("EVAL_SPLIT",),
}
_OFF_IF_UNSET = (
    *("JOB_DIR", "LOG_INTERVAL_STEPS", "EVAL_AT_START", "EVAL_TIMEOUT_SECONDS"),
    *("EVAL_LOG_INTERVAL_STEPS", "CHECKPOINT_MAX_TO_KEEP", "CHECKPOINT_MILESTONE_STEPS"),
    *("DATA", "TOKENIZER", "INITIAL_STEP", "HOST_TIMEOUT_SECONDS", "TRAINING_NUM_BATCHES_TO_SKIP"),
    *_ONLY_WITH,
)


def _path(given: str | None) -> str | None:
    """As the nodes will see it, so a relative one stays so. It must not look like a flag."""
    if given is None:
        return None
    if not given.strip() or "://" in given:
        raise InputError(f"Megatron needs a path on the nodes' file system, not {given!r}.")
    return f"./{given}" if given.startswith("-") else os.path.expanduser(given)


def _pieces_in(vocab_file: str) -> int:
    try:
        with open(vocab_file, "rb") as file:
            return 1 + max(map(operator.index, json_input.loads(file.read()).values()))
    except (OSError, ValueError, TypeError, AttributeError):
        raise InputError(
            f"--vocab-file {vocab_file} is not a vocab.json, with an id for each piece."
        ) from None


def _add_tokenizer(t: Translation) -> None:
    vocab_file, merge_file = _path(t.choices.vocab_file), _path(t.choices.merge_file)
    rows = t.read("VOCAB_SIZE")
    if not (vocab_file or merge_file):  # training on ids needs no pieces
        t.flags.update(tokenizer_type="NullTokenizer", vocab_size=rows)
        return
    if not (vocab_file and merge_file):
        raise InputError("--vocab-file and --merge-file are one tokenizer. Give both.")
    t.flags.update(tokenizer_type="GPT2BPETokenizer", vocab_file=vocab_file, merge_file=merge_file)
    if not os.path.exists(vocab_file):
        t.differ("VOCAB_SIZE", f"{vocab_file!r} is not here. It must have {rows:,} pieces at most.")
    elif (pieces := _pieces_in(vocab_file)) > rows:
        raise InputError(
            f"VOCAB_SIZE is {rows:,}, but {vocab_file} has {pieces:,} pieces. "
            f"Add --set VOCAB_SIZE={-(-pieces // 128) * 128}."
        )


def add_data(t: Translation) -> None:
    choices = t.choices
    if choices.mock_data and choices.data_path:
        raise InputError("Give either --data-path or --mock-data.")
    shares = choices.split.replace(" ", "")
    if not re.fullmatch(f"{_SHARE}(,{_SHARE}){{2}}", shares) or not float(shares.split(",")[0]):
        raise InputError(
            f"--split takes the shares of training, validation and test, such as 969,30,1, not "
            f"{choices.split!r}."
        )
    prefixes = [re.sub(r"\.(bin|idx)$", "", _path(path) or "") for path in choices.data_path]
    t.flags.update(data_path=prefixes or None, mock_data=not prefixes, split=shares)
    _add_tokenizer(t)
    t.covered("DEFAULT_TOKENIZER")
    if t.read("RESET_AT_DOCUMENTS"):
        t.flags.update(reset_position_ids=True, reset_attention_mask=True)
    name = "DATA" if t.spec.has(Trait.C4) else None
    tokenizer = "the same tokenizer"
    if name and not choices.vocab_file:
        tokenizer += f" ({inputs.chosen_inputs(t.spec.values, t.spec.overrides).tokenizer!r})"
    if prefixes:
        t.differ(
            name,
            f"Megatron reads --data-path in its own order, and validates on a share of it. The "
            f"losses compare only if it is the same text under {tokenizer}, with ids below "
            f"{t.read('VOCAB_SIZE'):,}.",
        )
    elif stores := chats.stores_of(t.spec):
        raise InputError(
            f"{next(iter(stores))} holds chats or pairs, and Megatron's script would train on "
            "every token of a text. Export the experiment without that data."
        )
    elif t.spec.has(Trait.SYNTHETIC) and not t.spec.has(Trait.OWN_INPUT):
        t.differ(None, "Megatron's mock data is not Pax's synthetic data.")
    else:
        t.differ(
            name,
            "THIS TRAINS ON MOCK DATA. Megatron reads only its own format: run its "
            f"tools/preprocess_data.py with {tokenizer}, and pass --data-path.",
        )


def add_validation(t: Translation, replicas: int) -> None:
    interval, ours = int(t.read("EVAL_INTERVAL_STEPS", 100) or 0), t.read("EVAL_STEPS", -1)
    given = t.choices.eval_iters
    t.covered("PERCORE_EVAL_BATCH_SIZE")
    t.flags["eval_interval"] = interval or t.figures.steps
    if given is None and not interval:
        t.flags["eval_iters"] = 0
        return
    if given is None and ours < 0 and t.flags["data_path"]:
        t.flags.update(full_validation=True, eval_iters=_EVAL_ITERS)  # those of the final test
        return
    t.flags["eval_iters"] = iters = (
        given if given is not None else ours if ours > 0 else _EVAL_ITERS
    )
    if iters != ours:
        instead = "the whole set" if ours < 0 else ours
        t.differ("EVAL_STEPS", f"A validation has {iters} batch(es), not {instead}.")
        return
    size = t.flags["global_batch_size"]
    batch = global_batch(t.spec.values, training=False) if t.figures.mesh else None
    if batch and batch != size and batch % replicas == 0:
        t.flags.update(eval_global_batch_size=batch, eval_micro_batch_size=1)
    elif batch != size:
        t.differ("PERCORE_EVAL_BATCH_SIZE", f"A validation batch has {size:,} sequences.")


def _add_tracker(t: Translation) -> None:
    project, entity, mode = (t.read(f"WANDB_{part}") for part in ("PROJECT", "ENTITY", "MODE"))
    if project:
        t.flags.update(wandb_project=project, wandb_entity=entity, wandb_exp_name=t.spec.name)
        t.environment["WANDB_MODE"] = mode or "online"


def add_run(t: Translation) -> None:
    save = _path(t.choices.save) or f"checkpoints/{t.spec.name}"
    t.flags.update(
        log_interval=int(t.read("SUMMARY_INTERVAL_STEPS", 100)),
        save_interval=int(t.read("CHECKPOINT_EVERY_N_STEPS", 5000)),
        save=save,
        load=_path(t.choices.load) or save,
        seed=t.read("RANDOM_SEED") or 1234,
        failslow_aware=t.choices.failslow_aware,
    )
    _add_tracker(t)
    t.covered(STEPS, "NUM_TRAIN_EPOCHS")
    if t.read("RANDOM_SEED") == 0:
        t.differ("RANDOM_SEED", "Megatron refuses 0, and gets 1234.")
    if (target := t.read("TARGET_LOG_PPLX")) is not None:
        t.differ("TARGET_LOG_PPLX", f"Megatron does not stop at a validation loss of {target}.")
    if t.read("SPIKE_RECOVERY"):
        t.differ("SPIKE_RECOVERY", "This command skips no high loss, and makes no rollback.")
    if (samples := t.figures.steps * t.flags["global_batch_size"]) >= _MANY_SAMPLES:
        t.differ(
            STEPS,
            f"Megatron first builds an index of all {samples:,} sequences, in memory. "
            f"Add --set {STEPS}=N with the steps that you mean to train.",
        )
    for name in ("INITIAL_CHECKPOINT", "INITIAL_WEIGHTS"):
        if source := t.read(name):
            t.differ(name, f"Megatron cannot read {source!r}. It starts from --load, or at random.")
    values = t.spec.attributes
    for name in _OFF_IF_UNSET:
        if values.get(name) is None or values[name] is False:
            t.covered(name, *_ONLY_WITH.get(name, ()))
