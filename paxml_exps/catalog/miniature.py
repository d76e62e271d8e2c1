"""Shrinking an experiment until a laptop trains it in a minute, with its structure intact."""

import itertools
import math
import os
from collections.abc import Iterator

from paxml_exps.catalog import checks, inputs
from paxml_exps.catalog.attributes import Fact, names_with
from paxml_exps.catalog.corpora import chats
from paxml_exps.catalog.layers import table
from paxml_exps.catalog.layers.kind import Miniature
from paxml_exps.catalog.layers.shared_rows import Sizes
from paxml_exps.catalog.mesh import accumulation_steps, batch_on, declared_mesh
from paxml_exps.catalog.optimizers import descriptor_of
from paxml_exps.catalog.schedule import PREFIXES
from paxml_exps.catalog.spec import Spec, Trait

STEPS = 20
WARMUP = 2
LEARNING_RATE = 0.01
SGD_RATE = 0.3
PMAP_DEVICES = 2
MOST_PARAMS = 50_000_000
_SEQUENCE = 32
_HEAD_WIDTH = 8
_ROWS = 16
_SYNTHETIC_VOCABULARY = 128
_MESHES = ("ICI_MESH_SHAPE", "DCN_MESH_SHAPE", "MESH_SHAPE")


def _mesh(spec: Spec) -> dict[str, object]:
    shapes = {name: getattr(spec.values, name, None) for name in _MESHES}
    return {
        name: {axis: min(size, 2) for axis, size in shape.items()}
        if isinstance(shape, dict)
        else [min(size, 2) for size in shape]
        for name, shape in shapes.items()
        if shape
    }


def _axis(spec: Spec, name: str) -> int:
    mesh = declared_mesh(spec.values)
    return mesh.sizes.get(name, 1) if mesh else 1


def _model(spec: Spec) -> dict[str, object]:
    a = spec.values
    if spec.has(Trait.MLP):
        widths = dict.fromkeys(("INPUT_DIM", "HIDDEN_DIM", "OUTPUT_DIM"), 64)
        return {"NUM_LAYER": min(a.NUM_LAYER, 2), **widths}
    if not spec.has(Trait.TRANSFORMER):
        return {}
    heads = 4  # every axis is now 1, 2 or 4
    width = heads * _HEAD_WIDTH
    changes: dict[str, object] = {
        "NUM_LAYERS": min(a.NUM_LAYERS, 2),
        "MODEL_DIMS": width,
        "HIDDEN_DIMS": 4 * width,
        "NUM_HEADS": a.NUM_HEADS and heads,
        "DIMS_PER_HEAD": getattr(a, "DIMS_PER_HEAD", None) and _HEAD_WIDTH,
        "REL_POS_EMB_DIM": getattr(a, "REL_POS_EMB_DIM", None) and _HEAD_WIDTH,
    }
    if spec.has(Trait.LLAMA):
        groups = a.NUM_KV_HEADS and (heads // 2 if Sizes(a).heads > a.NUM_KV_HEADS else heads)
        changes.update(NUM_KV_HEADS=groups, MIN_SHARDED_MB=0.0)
        if Sizes(a).has_own_head_width:
            changes["DIMS_PER_HEAD"] = 2 * _HEAD_WIDTH
    if Sizes(a).PARAMETRIZATION:  # with a smaller base, so that every multiplier is in play
        changes.update(BASE_MODEL_DIMS=width // 2, BASE_DIMS_PER_HEAD=_HEAD_WIDTH // 2)
        changes["BASE_NUM_LAYERS"] = a.BASE_NUM_LAYERS and 1
    small = Miniature(width, _HEAD_WIDTH, _SEQUENCE, is_pipelined=spec.has(Trait.PIPELINE))
    for kind in table.chosen_by(a, spec.traits):
        changes.update(kind.miniature(small))
    if optimizer := descriptor_of(a):
        changes.update(optimizer.miniature(a, width, WARMUP))
    if getattr(a, "TRAINABLE_POSITION_EMB", False):
        changes["TRAINABLE_PE_MAX_SEQ_LEN"] = 2 * _SEQUENCE
    if spec.has(Trait.PIPELINE):
        stages, repeats = _axis(spec, "stage"), min(a.CIRCULAR_REPEAT, 2)
        each = min(a.NUM_LAYERS // (a.NUM_STAGES * a.CIRCULAR_REPEAT), 2)
        layers = stages * repeats * (each if a.USE_REPEATED_LAYER else 1)
        changes.update(NUM_STAGES=stages, CIRCULAR_REPEAT=repeats, NUM_LAYERS=layers)
    return changes


def _data(spec: Spec, original: Spec) -> dict[str, object]:
    """A path in the class is for the pod. Only one given for this command is used."""
    a, changes = spec.values, dict[str, object](MAX_SEQ_LEN=_SEQUENCE)
    pieces = _SYNTHETIC_VOCABULARY if spec.has(Trait.SYNTHETIC) else None
    if spec.has(Trait.C4) and not (a.TRAIN_MIXTURE and a.EVAL_MIXTURE):
        given = {
            name
            for name, variable in inputs.VARIABLES.items()
            if name in spec.overrides or os.environ.get(variable)
        }
        has_own_task = a.TRAIN_MIXTURE or a.EVAL_MIXTURE  # whose tokenizer must stay the same
        if "DATA" not in given and not has_own_task:
            changes.update(DATA=inputs.DEMO, DATA_WEIGHTS=None, TARGET_CORPUS=None)
            if "TOKENIZER" not in given:
                changes["TOKENIZER"] = None
        small = spec.overridden(changes)
        chosen = inputs.chosen_inputs(small.values, small.overrides)
        pieces = None if has_own_task else inputs.count_pieces(chosen.tokenizer)
        if stores := chats.stores_of(small).values():  # whose examples are never cut
            longest = max(split.longest for s in stores for split in (s.train, s.validation))
            changes["MAX_SEQ_LEN"] = length = math.ceil(longest / _SEQUENCE) * _SEQUENCE
            if getattr(a, "TRAINABLE_POSITION_EMB", False):
                changes["TRAINABLE_PE_MAX_SEQ_LEN"] = 2 * length
    if getattr(a, "TRAINING_NUM_BATCHES_TO_SKIP", None):
        changes["TRAINING_NUM_BATCHES_TO_SKIP"] = 1
    if pieces and spec.has(Trait.TRANSFORMER) and not spec.has(Trait.OWN_INPUT):
        is_padded = bool(a.VOCAB_SIZE % _axis(original, "mdl"))
        changes["VOCAB_SIZE"] = math.ceil(pieces / 4) * 4 + is_padded
    return changes


def _run(spec: Spec) -> dict[str, object]:
    changes: dict[str, object] = {
        "LEARNING_RATE": LEARNING_RATE,
        "NUM_TRAIN_STEPS": STEPS,
        "SUMMARY_INTERVAL_STEPS": 1,
        "CHECKPOINT_EVERY_N_STEPS": STEPS,
        "CHECKPOINT_MAX_TO_KEEP": 2,
        "EVAL_INTERVAL_STEPS": getattr(spec.values, "EVAL_INTERVAL_STEPS", True) and STEPS,
        "GRADIENT_ACCUMULATION_STEPS": min(accumulation_steps(spec.values), 2),
        **dict.fromkeys(names_with(Fact.REAL_RUN)),
    }
    if spec.has(Trait.CHOSEN_SCHEDULE):
        prefix = PREFIXES.get(spec.values.LR_SCHEDULE, "LR_LRED")
        points = {"WARMUP": WARMUP, "DECAY_START": WARMUP + 1, "DECAY_END": 2 * STEPS}
        changes.update({f"{prefix}_{part}": step for part, step in points.items()})
        changes[f"{prefix}_MAX"] = 1.0
    return changes


def _like(each: float, devices: int) -> list[float]:
    """Batches a device of the same kind as `each`: below one, another fraction, or whole."""
    if each % 1 == 0:
        return [max(_ROWS // devices, 1), 4, 8]
    return [0.5, 0.75, 1.5] if each < 1 else [1.5, 2.5]


def _microbatches(spec: Spec, batch: int) -> Iterator[dict[str, object]]:
    if not spec.has(Trait.PIPELINE):
        yield {}
        return
    stages = spec.values.NUM_STAGES
    for count in (2 * stages, stages, 3, 2, 1):
        if batch % count == 0 and spec.values.NUM_MICROBATCHES:
            yield {"NUM_MICROBATCHES": count}
        elif batch % count == 0:
            yield {"MICROBATCH_SIZE": batch // count}


def _batch(spec: Spec) -> dict[str, object]:
    """The first batch of the original's kind that the checks pass."""
    a, mesh = spec.values, declared_mesh(spec.values)
    if not hasattr(a, "PERCORE_BATCH_SIZE"):
        return {}
    devices = mesh.devices if mesh else PMAP_DEVICES
    in_validation = getattr(a, "PERCORE_EVAL_BATCH_SIZE", None)
    for each, other in itertools.product(
        _like(a.PERCORE_BATCH_SIZE, devices),
        _like(in_validation, max(devices // 2, 1)) if in_validation else [None],
    ):
        for microbatches in _microbatches(spec, batch_on(devices, each)):
            changes = {"PERCORE_BATCH_SIZE": each, "PERCORE_EVAL_BATCH_SIZE": other, **microbatches}
            if not checks.errors_in(checks.check_structure(_apply(spec, changes))):
                return changes
    return {}


def _apply(spec: Spec, changes: dict[str, object]) -> Spec:
    return spec.overridden({name: changes[name] for name in changes if hasattr(spec.values, name)})


def shrink(spec: Spec, *, with_data: bool = True) -> dict[str, object]:
    """The overrides that make the miniature of an experiment that has no errors.

    One that will read no data keeps its data and its vocabulary, and no tokenizer is opened for it.
    """
    spec = spec.overridden(written_out := spec.budget_written_out())
    small = _apply(spec, _mesh(spec))
    data = _data(small, spec) if with_data else {"MAX_SEQ_LEN": _SEQUENCE}
    small = _apply(small, {**_model(small), **data, **_run(small)})
    small = _apply(small, _batch(small))
    before = spec.attributes
    return written_out | {n: value for n, value in small.attributes.items() if value != before[n]}
