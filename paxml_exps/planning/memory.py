"""The HBM that one device needs at the peak of a train step.

The state is always there. On top of it comes the largest of three moments: the loss, the backward
pass through one layer, and the update. Sizes follow from shapes. How many copies of an array the
compiler keeps alive at once does not, so `Copies` holds those counts.
"""

import dataclasses
import math

from paxml_exps.catalog.mesh import Role
from paxml_exps.catalog.shape import Shape
from paxml_exps.planning.hardware import Chip, Target
from paxml_exps.planning.shares import QKV, Group, Shares, blocks_of, shares_of
from paxml_exps.planning.workload import Mlp, Workload

_FLOAT32, _BFLOAT16 = 4, 2
_LAYERS_IN_TRANSIT = 2  # whose offloaded activations are in HBM: one in use, and one on its way
SQUEEZE_TO = 0.95  # of the capacity: above this the compiler recomputes more than it was asked to


@dataclasses.dataclass(frozen=True)
class Copies:
    """benchmarks/planning/fit.py sets these from the calibration compiles."""

    score_bytes: float = 9.0  # a logit of plain attention, in the layer's backward pass
    capped_score_bytes: float = 0.9  # more, under a cap
    plain_activations: float = 1.3  # of a layer's activations, beside those logits
    activations: float = 2.2  # of them at the layer's products
    gathered_inputs: float = 2.4  # whole inputs of a block, under tensor parallelism
    gathered_weights: float = 0.4  # of one layer, under data sharding
    lingering: float = 0.8  # of what the table's gradient is made from, which is computed late
    squeezable: float = 0.12  # the share of a layer's work that the compiler can recompute


FITTED = Copies()


def _stored(work: Workload) -> tuple[float, float]:
    """The weights that a device holds, and those of them that train."""
    if isinstance(work.model, Mlp):
        stored = work.params / math.prod(work.axes[axis] for axis in work.model.weight_axes)
        return stored, stored
    s = shares_of(work, work.model)
    return s.stored, s.trained


def _state(work: Workload, stored: float, trained: float) -> dict[str, float]:
    optimizer = work.optimizer.state(work.shards) * trained
    return {"weights": work.weight_bytes * stored, "optimizer": optimizer}


def state_bytes(work: Workload) -> float:
    return sum(_state(work, *_stored(work)).values())


def _saved_by_layer(work: Workload, s: Shares, group: Group, kept: frozenset[str]) -> float:
    """The bytes that a layer keeps for its backward pass, beside its input."""
    heads, hidden, scores = map(group.size, ("context", "up", "scores"))
    saved = work.item_bytes * group.count(kept - {"rest", "scores"})
    saved += work.logit_bytes * group.count(kept & {"scores"})
    if "context" in kept and not work.layout.flash:
        # Only products read the context, the keys and the values, so bfloat16 will do for them.
        saved -= (work.item_bytes - _BFLOAT16) * (1 + len(kept & {"key", "value"})) * heads
    if "rest" in kept:
        saved += _BFLOAT16 * 3 * s.residual
        if work.layout.scanned:  # a loop stores what fusion would have recomputed
            saved += work.item_bytes * (5 * s.residual + 5 * hidden)
        if work.layout.flash:  # its operands, transposed, and its statistics, padded
            saved += _BFLOAT16 * (3 * heads + hidden) + _FLOAT32 * heads
        else:
            saved += _FLOAT32 * scores
            copies = work.layout.scanned * (2 + group.layer.attention.is_capped)
            saved += copies * work.logit_bytes * scores
    return saved


def _saved(work: Workload, s: Shares) -> float:
    """What the forward pass leaves for the backward pass."""
    layout, one_input = work.layout, work.item_bytes * s.residual
    each = s.mean(lambda group: _saved_by_layer(work, s, group, group.kept - group.offloaded))
    offloaded = max(group.count(group.offloaded) for group in s.groups)
    in_transit = _LAYERS_IN_TRANSIT * work.item_bytes * offloaded
    if not layout.pipeline:
        return s.layers * (one_input * ("input" not in layout.offloaded) + each) + in_transit
    # The input and output of every microbatch, which streaming spreads over the stages.
    microbatches, stages = layout.pipeline.microbatches, layout.pipeline.stages
    buffers = 2 * microbatches / stages if layout.stream_io else 2 * microbatches + s.iterations
    if layout.pipeline.repeats > 1:
        buffers += microbatches
    masks = 0 if layout.flash else microbatches * s.tokens * work.seq_len * work.item_bytes
    return s.iterations * (one_input + s.block * each) + buffers * one_input + masks + in_transit


def _layer(work: Workload, s: Shares, group: Group, chip: Chip, copies: Copies) -> float:
    """The arrays of a layer of this group while its gradient is being computed."""
    size, layout, footprint = work.item_bytes, work.layout, group.footprint
    activations, attention = size * (group.inner + 3 * s.residual), group.layer.attention
    splits = layout.mesh.splits
    apart = splits[Role.EXPERTS] if footprint.expert_weights else 1
    weights = _BFLOAT16 * footprint.weights * (splits[Role.WEIGHTS] > apart)
    used = copies.activations * activations + copies.gathered_weights * weights
    # These are counted from the code, with no fitted constant. Experts' weights are gathered whole.
    used += size * footprint.costs.buffers
    if footprint.expert_weights:
        used += (1 + footprint.trained - copies.gathered_weights) * weights
    if not layout.flash:  # then the peak is more often in attention than in the products
        each = copies.score_bytes + copies.capped_score_bytes * attention.is_capped
        each += work.has_dropout + work.logit_bytes - size  # its mask, and unrounded logits
        used = max(used, each * group.size("scores") + copies.plain_activations * activations)
    elif attention.heads and not attention.window:
        sums = blocks_of(work, group, chip).partial_sums
        used = max(used, sums + copies.plain_activations * activations)
    if "rest" in group.kept:
        used = max(used - _saved_by_layer(work, s, group, group.kept), used / 4)
    elif layout.pipeline and layout.scanned:  # the stage is recomputed, a layer at a time
        used += s.block * (size * s.residual + _saved_by_layer(work, s, group, group.kept))
    elif layout.pipeline:  # or all at once
        everything = frozenset({*QKV, "context", "out", "up", "rest"}) - group.kept
        used += (s.block - 1) * _saved_by_layer(work, s, group, everything)
    return used + copies.gathered_inputs * _BFLOAT16 * s.gathered * (work.axes["mdl"] > 1)


def _loss(work: Workload, model: Shape, s: Shares) -> tuple[float, float]:
    """The bytes at the loss, and those of them that stay through the backward pass."""
    size, table = work.item_bytes, s.vocab * model.width
    hidden = size * s.loss_tokens * s.residual / s.tokens
    whole_input = _BFLOAT16 * s.loss_tokens * model.width * (work.axes["mdl"] > 1)
    if chunk := work.layout.loss_chunk:
        logits = _FLOAT32 * min(chunk, s.loss_tokens) * s.vocab
        gradient = _FLOAT32 * table * model.logits.trains
        return logits + gradient + _BFLOAT16 * table + 4 * hidden + whole_input, gradient
    count = s.loss_tokens * s.vocab
    # Float32 logits, or bfloat16 ones and their gradients, or float32 ones and bfloat16 gradients.
    with_gradients = (_FLOAT32 + work.logit_bytes - size) * count
    lingering = _BFLOAT16 * (count + table) * model.logits.trains
    return with_gradients + size * table + 2 * hidden + whole_input, lingering


def _moments(
    work: Workload, model: Shape, s: Shares, chip: Chip, copies: Copies
) -> list[dict[str, float]]:
    layout, size = work.layout, work.item_bytes
    loss, lingering = _loss(work, model, s)
    saved, layer = _saved(work, s), max(_layer(work, s, group, chip, copies) for group in s.groups)
    # The compiler lifts the weights' cast to bfloat16 out of a loop, even for float32 layers.
    in_loop = bool(layout.scanned or layout.pipeline)
    cast = _BFLOAT16 * s.stored_layers * in_loop
    if layout.passes > 1 and not in_loop:  # and their gathering out of accumulation's loop
        cast = _BFLOAT16 * s.layers * s.mean(lambda group: group.footprint.weights)
    gradients = size * s.trained_layers * (1 if in_loop else 0.5)
    if layout.pipeline:  # the iteration's own, beside their sum
        gradients += size * s.trained_layers * s.block / s.layers
    summed = _FLOAT32 * s.trained * (layout.passes > 1)
    # Gradients cross the DCN in float32, from one buffer to another.
    over_dcn = dict(zip(layout.mesh.axes, layout.mesh.dcn, strict=True))
    crosses_dcn = any(n > 1 for axis, n in over_dcn.items() if axis not in ("stage", "mdl"))
    update = (2 * _FLOAT32 + _BFLOAT16 if crosses_dcn else _FLOAT32) * s.trained
    return [
        {"gradients": summed, "cast weights": cast, "activations": saved, "loss": loss},
        {
            "gradients": summed + gradients,
            "cast weights": cast,
            "activations": saved,
            "one layer": layer,
            "loss": copies.lingering * lingering,
        },
        {
            "gradients": max(update, summed),
            "update": work.optimizer.scratch(work.shards) * s.trained + work.optimizer_work.memory,
        },
    ]


def _mlp_moment(work: Workload, model: Mlp) -> dict[str, float]:
    tokens = work.rows() * work.seq_len
    return {
        "gradients": _FLOAT32 * _stored(work)[1] * (1 + (work.layout.passes > 1)),
        "activations": (_BFLOAT16 + 1) * model.layers * tokens * model.hidden,  # and ReLU's mask
        "loss": (_FLOAT32 + _BFLOAT16) * tokens * model.vocab,
    }


def offloaded_bytes(work: Workload) -> int:
    """What one device keeps in its host's memory."""
    if isinstance(work.model, Mlp) or not work.layout.offloaded:
        return 0
    s = shares_of(work, work.model)
    each = s.mean(lambda group: group.count(group.offloaded))
    return round(s.iterations * s.block * work.item_bytes * each)


def _squeezed(
    work: Workload, s: Shares, moment: dict[str, float], room: float, copies: Copies
) -> dict[str, float]:
    """The moment, once the compiler has recomputed what it can to get it into `room` bytes."""
    if (excess := sum(moment.values()) - room) <= 0:
        return moment
    moment = dict(moment)
    if "one layer" in moment:
        moment["one layer"] -= (saving := min(excess, copies.squeezable * moment["one layer"]))
        excess -= saving
    # The logits' gradient needs no array of its own, if the products that read it work it out anew.
    # Only in a pipeline has the compiler been seen to give up what lingers of it, too.
    is_spare = "one layer" not in moment or work.layout.pipeline
    is_whole = "loss" in moment and not work.layout.loss_chunk
    if is_spare and is_whole and work.item_bytes == _BFLOAT16:
        moment["loss"] -= min(excess, moment["loss"], _BFLOAT16 * s.loss_tokens * s.vocab)
    return moment


def hbm_parts(work: Workload, target: Target, copies: Copies = FITTED) -> dict[str, int]:
    model, chip = work.model, target.chip
    if isinstance(model, Mlp):
        parts = _state(work, *_stored(work)) | _mlp_moment(work, model)
    else:
        s = shares_of(work, model)
        parts = _state(work, s.stored, s.trained)
        room = SQUEEZE_TO * chip.usable_bytes - sum(parts.values())
        moments = _moments(work, model, s, chip, copies)
        squeezed = (_squeezed(work, s, moment, room, copies) for moment in moments)
        parts |= max(squeezed, key=lambda moment: sum(moment.values()))
    return {name: round(size) for name, size in parts.items() if size}
