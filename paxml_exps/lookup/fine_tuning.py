"""The defaults of an import that trains on chats or pairs, from the stores' manifests."""

import dataclasses
import math
import sys
from collections.abc import Collection, Mapping

from paxml_exps.catalog import checks, figures, inputs
from paxml_exps.catalog.attributes import COSINE
from paxml_exps.catalog.checks import weights
from paxml_exps.catalog.corpora import chats, epochs, packing, supply
from paxml_exps.catalog.mesh import declared_mesh
from paxml_exps.catalog.schedule import PREFIXES
from paxml_exps.catalog.spec import STEPS, Spec
from paxml_exps.formats.stored_chats import StoredChats

# These decide how chats are scored, and so also apply to `eval` of an import.
OF_SCORING = ("MAX_SEQ_LEN", "PERCORE_BATCH_SIZE", "ATTENTION", "LOSS_CHUNK_TOKENS")

_RATE, _AT_WIDTH = 2e-5, 4096  # the usual rate of a 7B model. Narrower ones take more
_HIGHEST_RATE = 1e-4
_FOR_LORA, _FOR_PAIRS = 10, 1 / 20
_EPOCHS_OF_CHATS, _EPOCHS_OF_PAIRS = 2, 1
_SHORTEST_ROW, _ROW_UNIT = 512, 128
_STEPS_AN_EPOCH = 32  # a small store gets a batch that gives it about so many
_MOST_EXAMPLES = 128  # in a batch
_TOKENS_A_PASS = 2048  # on each device
_MOST_KEPT = 2**29  # numbers that a pass keeps for its gradients, in place of recomputing them
_CHUNK_OF_LOSS = 256
_WARMUP_SHARE = 0.05
_LOOKS, _FEWEST_STEPS_APART, _MOST_STEPS_APART = 4, 25, 500  # of validations and checkpoints


@dataclasses.dataclass(frozen=True)
class Accelerators:
    """The TPUs or GPUs that a run is meant for. Without `devices`, the mesh stays as it is."""

    devices: int | None = None  # in each slice
    slices: int = 1


class _Choosing:
    """Each choice sees the earlier ones, and gives way to a value that is stated."""

    def __init__(self, spec: Spec, stated: Collection[str], kept: Mapping[str, object]) -> None:
        self.spec, self.stated, self._kept = spec, stated, kept
        self.chosen = dict[str, object]()

    def choose(self, **values: object) -> None:
        for name, value in values.items():
            if name in self.spec.settings and name not in self.stated:
                self.chosen[name] = self._kept.get(name, value)
        self.spec = self.spec.overridden(self.chosen)


def _hardware(now: _Choosing, accelerators: Accelerators | None) -> None:
    """float32 is the quick type on a CPU, and the slow one anywhere else."""
    now.choose(FPROP_DTYPE="bfloat16" if accelerators else now.spec.values.FPROP_DTYPE)
    if accelerators and accelerators.devices:
        now.choose(ICI_MESH_SHAPE={"data": accelerators.devices})
    if accelerators and accelerators.slices > 1:
        now.choose(DCN_MESH_SHAPE={"replica": accelerators.slices})


def _rate(now: _Choosing, are_pairs: bool) -> None:
    rate = min(_RATE * _AT_WIDTH / now.spec.values.MODEL_DIMS, _HIGHEST_RATE)
    rate *= _FOR_LORA if weights.needing_base(now.spec) else 1
    rate *= _FOR_PAIRS if are_pairs else 1
    now.choose(LEARNING_RATE=float(f"{rate:.1e}"), WEIGHT_DECAY=0.0)


def _length(now: _Choosing, stores: Collection[StoredChats], positions: int) -> None:
    """Short rows cost the least attention. Text in a mixture keeps the import's length."""
    a = now.spec.values
    longest = max(split.longest for each in stores for split in (each.train, each.validation))
    has_text = len(inputs.chosen_corpora(a, now.spec.overrides)) > len(stores)
    least = a.MAX_SEQ_LEN if has_text else _SHORTEST_ROW
    now.choose(MAX_SEQ_LEN=min(max(math.ceil(longest / _ROW_UNIT) * _ROW_UNIT, least), positions))


def _batch(now: _Choosing, stores: Collection[StoredChats], devices: int) -> None:
    if "PERCORE_BATCH_SIZE" in now.stated:
        return
    length = now.spec.values.MAX_SEQ_LEN
    at_once = 2 ** int(math.log2(max(_TOKENS_A_PASS / length, 1)))
    if now.spec.values.BATCH_TOKENS:  # which decides the passes
        now.choose(PERCORE_BATCH_SIZE=at_once)
        return
    rows = sum(p.rows for each in stores for p in packing.patterns(each.train.lengths, length))
    examples = sum(sum(each.train.lengths.values()) for each in stores)
    wanted = rows / max(_STEPS_AN_EPOCH, examples / _MOST_EXAMPLES) / devices
    each = 2 ** int(math.log2(max(wanted, 1)))
    now.choose(GRADIENT_ACCUMULATION_STEPS=max(each // at_once, 1))
    passes = now.spec.values.GRADIENT_ACCUMULATION_STEPS
    now.choose(PERCORE_BATCH_SIZE=max(min(each // passes, at_once), 1))


def _speed(now: _Choosing) -> None:
    """A small model has the memory to keep the results of its products."""
    a = now.spec.values
    if sys.version_info >= (3, 11):  # which flash attention needs
        now.choose(ATTENTION="plain" if a.DROPOUT_PROB or a.RELATIVE_BIAS else "flash")
    now.choose(LOSS_CHUNK_TOKENS=_CHUNK_OF_LOSS)
    a_token = a.NUM_LAYERS * (2 * a.HIDDEN_DIMS + 4 * a.MODEL_DIMS)
    if a.PERCORE_BATCH_SIZE * a.MAX_SEQ_LEN * a_token <= _MOST_KEPT:
        now.choose(CHECKPOINT_POLICY="SAVE_DOT_EXCEPT_LOGITS")


def _steps(now: _Choosing, paths: Collection[str], are_pairs: bool) -> int | None:
    """In a mixture, the epochs are those of the chats that are read the most."""
    if now.spec.values.TRAIN_TOKENS:
        return now.spec.derivation.steps
    found = figures.derive(now.spec)
    if now.spec.epochs:
        return epochs.steps_on_store(now.spec, found)
    supplies = supply.supplies(now.spec, trial := dataclasses.replace(found, steps=1000))
    if read := max((each.epochs for each in supplies if each.data in paths), default=0):
        wanted = _EPOCHS_OF_PAIRS if are_pairs else _EPOCHS_OF_CHATS
        now.choose(**{STEPS: math.ceil(round(trial.steps * wanted / read, 6))})
    return int(now.spec.values.NUM_TRAIN_STEPS)


def _schedule(now: _Choosing, steps: int) -> None:
    kind = now.spec.values.LR_SCHEDULE
    warmup, start, end = (
        f"{PREFIXES[kind]}_{part}" for part in ("WARMUP", "DECAY_START", "DECAY_END")
    )
    now.choose(**{warmup: round(steps * _WARMUP_SHARE)})
    first = (now.spec.attributes[warmup] or 0) + (kind == COSINE)
    if now.spec.attributes[start] is not None:
        now.choose(**{start: first})
    now.choose(**{end: max(steps, (now.spec.attributes[start] or first) + 1)})


def _intervals(now: _Choosing, steps: int, stores: Collection[StoredChats]) -> None:
    apart = min(max(math.ceil(steps / _LOOKS), _FEWEST_STEPS_APART), _MOST_STEPS_APART)
    can_validate = now.spec.is_mixture or any(each.validation.lengths for each in stores)
    now.choose(EVAL_INTERVAL_STEPS=apart if can_validate else 0, CHECKPOINT_EVERY_N_STEPS=apart)


def defaults(spec: Spec, tuning: "Tuning") -> dict[str, object]:
    """Returns nothing unless DATA has a store of chats or pairs within reach."""
    if not (stores := chats.stores_of(spec)) or checks.errors_in(checks.check_structure(spec)):
        return {}
    now = _Choosing(spec, tuning.stated, tuning.kept)
    _rate(now, are_pairs := any(store.are_pairs for store in stores.values()))
    _hardware(now, tuning.accelerators)
    mesh = declared_mesh(now.spec.values)
    _length(now, stores.values(), tuning.positions or spec.values.MAX_SEQ_LEN)
    _batch(now, stores.values(), mesh.devices if mesh else 1)
    _speed(now)
    if steps := _steps(now, stores, are_pairs):
        _schedule(now, steps)
        _intervals(now, steps, stores.values())
    from paxml_exps.provenance import makeup  # which is slow to import

    idle = makeup.idle_among(now.spec, now.chosen)
    return {name: value for name, value in now.chosen.items() if name not in idle}


@dataclasses.dataclass(frozen=True)
class Tuning:
    """What an import's entry needs to choose its defaults anew, whenever an override changes."""

    of_import: Mapping[str, object]
    positions: int | None  # the model's longest context
    stated: frozenset[str] = frozenset()  # by the user, even if with the import's own value
    # The attributes of the run that this one resumes or branches from stand in for the defaults.
    kept: Mapping[str, object] = dataclasses.field(default_factory=dict)
    accelerators: Accelerators | None = None
    chosen: Mapping[str, object] = dataclasses.field(default_factory=dict)

    def summary(self) -> str:
        values = ", ".join(f"{name}={value}" for name, value in self.chosen.items())
        return f"The defaults for fine-tuning on this data are {values}. --set changes any."
