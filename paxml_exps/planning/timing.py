"""The seconds of a train step, from the work on one device and the rates of its chip.

Nothing here was timed on a TPU. The two constants of `Fit` were set to match Pax's three published
utilisations; the other constants count the passes in the compiler's programs.
"""

import dataclasses
import math
from collections.abc import Iterable

from paxml_exps.catalog.mesh import Role
from paxml_exps.catalog.shape import Shape
from paxml_exps.planning.hardware import DCN_BYTES_PER_SECOND, Target
from paxml_exps.planning.placement import place
from paxml_exps.planning.shares import Shares, shares_of
from paxml_exps.planning.workload import Mlp, Workload


@dataclasses.dataclass(frozen=True)
class Fit:
    matmul_efficiency: float = 0.83  # of the peak rate
    memory_efficiency: float = 0.36  # of HBM's bandwidth, for the work between the products


FITTED = Fit()

# Reads and writes of HBM outside the large products, in a layer's forward and backward pass.
_SCORE_BYTES = (14, 22)  # for each logit of plain attention, whose softmax is in float32
_RESIDUAL_PASSES = (10, 20)  # norms, residual sums and transposes
_ROUTING_PASSES = 12  # sorting the rows of experts, and adding up their results
_LOGIT_PASSES = 5  # of the loss
_UPDATE_BYTES = 32  # a weight: the gradient twice, and the weight and Adam's moments in and out
_FLASH_BLOCK = 512
_FLASH_BACKWARD = 3.5  # forward passes: its two backward kernels each compute the logits again


@dataclasses.dataclass(frozen=True)
class _Device:
    """Turns amounts into seconds."""

    work: Workload
    target: Target
    fit: Fit

    def memory(self, size: float) -> float:
        chip = self.target.chip
        return size * chip.devices / (chip.hbm_bytes_per_second * self.fit.memory_efficiency)

    def flops(self, count: float) -> float:
        chip = self.target.chip
        return count * chip.devices / (chip.flops * self.fit.matmul_efficiency)

    def product(self, tokens: int, weights: float) -> float:
        """With few tokens, it takes as long as reading the weights."""
        reading = self.memory(self.work.item_bytes * weights) * self.fit.memory_efficiency
        return max(self.flops(2 * tokens * weights), reading)

    def _links(self, axis: str) -> tuple[int, int, float, float]:
        mesh, target = self.work.layout.mesh, self.target
        at = mesh.axes.index(axis)
        dcn_rate = DCN_BYTES_PER_SECOND * target.hosts / target.devices
        return mesh.ici[at], mesh.dcn[at], place(mesh.ici, target).bytes_per_second[at], dcn_rate

    def gather(self, axis: str, size: float) -> tuple[float, float]:
        """ICI and DCN seconds of an all-gather to `size` bytes, or a reduce-scatter from it."""
        ici, dcn, ici_rate, dcn_rate = self._links(axis)
        return size * (1 - 1 / ici) / ici_rate, size / ici * (1 - 1 / dcn) / dcn_rate

    def gather_all(self, axes: Iterable[str], size: float) -> tuple[float, float]:
        """The same along several axes, one after another."""
        ici = dcn = 0.0
        for axis in axes:
            seconds = self.gather(axis, size)
            ici, dcn, size = ici + seconds[0], dcn + seconds[1], size / self.work.axes[axis]
        return ici, dcn

    def shift(self, axis: str, size: float) -> tuple[float, float]:
        """The same for passing `size` bytes to the next device along the axis."""
        ici, dcn, _, dcn_rate = self._links(axis)
        link = self.target.chip.ici_bytes_per_second / self.target.chip.devices
        return size / link * (ici > 1), size / dcn_rate * (dcn > 1)


@dataclasses.dataclass
class _Tally:
    compute: float = 0
    recompute: float = 0
    ici: float = 0
    dcn: float = 0
    prefetch: float = 0  # ICI transfers of weights, which need not wait for the computation

    def send(self, times: float, seconds: tuple[float, float], *, ahead: bool = False) -> None:
        self.prefetch += times * seconds[0] * ahead
        self.ici += times * seconds[0] * (not ahead)
        self.dcn += times * seconds[1]

    def exposed(self) -> dict[str, float]:
        late = max(0, self.prefetch - self.compute - self.recompute)
        ici = self.ici + late
        return {"compute": self.compute, "recompute": self.recompute, "ici": ici, "dcn": self.dcn}


def _layer(device: _Device, model: Shape, s: Shares) -> _Tally:
    """Forward and backward, on one microbatch."""
    work, layout, size = device.work, device.work.layout, device.work.item_bytes
    head, mxu = model.head_width, device.target.chip.mxu
    attention = device.flops(4 * s.scores * math.ceil(head / mxu) * mxu)
    if layout.flash:  # it skips the blocks that the causal mask hides
        seen = model.attended(work.seq_len) / model.layers / work.seq_len
        attention *= min(1, (seen + _FLASH_BLOCK / work.seq_len) / 2)
        attention_back = _FLASH_BACKWARD * attention
    else:
        forward, backward = (device.memory(n * s.scores * size / 2) for n in _SCORE_BYTES)
        attention, attention_back = max(attention, forward), max(2 * attention, backward)
    out = model.width * s.heads / s.tokens
    held = (model.experts or 1) // layout.mesh.splits[Role.EXPERTS]
    products = {
        "qkv": device.product(s.tokens, s.attention_weights - out),
        "out": device.product(s.tokens, out),
        "up": (up := held * device.product(s.block_tokens // held, s.matrix)),
        "gate": up * model.gated,
    }
    down = products["up"]  # which no gradient needs, so it is not recomputed
    rest, rest_back = (device.memory(n * s.residual * size) for n in _RESIDUAL_PASSES)
    tally = _Tally(3 * (sum(products.values()) + down) + attention + attention_back)
    tally.compute += rest + rest_back + device.memory(_ROUTING_PASSES * s.routed * size)

    # Each block gathers its input over mdl and scatters its output, and so does its gradient.
    exchanges, weight_trips = 8, 3
    if "rest" not in s.kept:
        again = sum(seconds for name, seconds in products.items() if name not in s.kept) + rest
        # Of plain attention, a kept context spares only the last product.
        kept_attention = layout.flash and "context" in s.kept
        tally.recompute = again + (0 if kept_attention else attention)
        exchanges += 2 + ("out" not in s.kept)
        if layout.pipeline and layout.scanned:  # the stage's checkpoint encloses the layer's
            tally.recompute += again + down + (0 if "context" in s.kept else attention)
            exchanges, weight_trips = exchanges + 4 - ("out" in s.kept), weight_trips + 1
    tally.send(exchanges, device.gather("mdl", s.gathered * size))
    sharing = layout.mesh.axes_for(Role.WEIGHTS)
    of_experts = (s.layer_weights - s.attention_weights) * bool(model.experts)
    tally.send(
        weight_trips, device.gather_all(sharing, (s.layer_weights - of_experts) * size), ahead=True
    )
    if of_experts:
        others = (axis for axis in sharing if axis != "expert")
        tally.send(weight_trips, device.gather_all(others, of_experts * size), ahead=True)
    passes = 2 + ("rest" not in s.kept)
    if groups := work.axes.get("expert"):  # tokens are gathered, and the results scattered
        tally.send(2 * passes, device.gather("expert", groups * s.gathered * size))
    if s.all_keys:  # and so are keys and values. Queries and their results change places
        tally.send(2 * passes, device.gather("sequence", s.all_keys * size))
        tally.send(2 * passes, device.shift("sequence", s.heads * size))
    return tally


def _ends(device: _Device, model: Shape, s: Shares) -> _Tally:
    """The embedding and the loss, in one pass."""
    size, table = device.work.item_bytes, s.vocab * model.width
    products = 3 + 2 * device.work.layout.one_hot_lookup
    tally = _Tally(products * device.product(s.loss_tokens, table))
    tally.compute += device.memory(_LOGIT_PASSES * s.loss_tokens * s.vocab * size)
    if chunk := device.work.layout.loss_chunk:  # each adds to the table's gradient, in float32
        tally.compute += device.memory(math.ceil(s.loss_tokens / chunk) * 8 * table)
    sharing = device.work.layout.mesh.axes_for(Role.WEIGHTS)
    tally.send(products, device.gather_all(sharing, table * size), ahead=True)
    tally.send(4, device.gather("mdl", s.loss_tokens * model.width * size))
    return tally


def _update(device: _Device, stored: float, summed_over: tuple[str, ...]) -> _Tally:
    work = device.work
    tally = _Tally(device.memory(stored * (_UPDATE_BYTES + 10 * (work.layout.passes - 1))))
    for axis in summed_over:  # an all-reduce is a reduce-scatter and an all-gather
        tally.send(2 * work.layout.passes, device.gather(axis, stored * work.item_bytes))
    return tally


def _transformer(device: _Device, model: Shape) -> tuple[list[tuple[float, _Tally]], float]:
    """What runs how many times, and the share of the first that is the pipeline's bubble."""
    work, s = device.work, shares_of(device.work, model)
    layout, layer = work.layout, _layer(device, model, s)
    if layout.pipeline:
        # Every iteration adds to the gradients of all the device's layers, and sums over replicas.
        layer.compute += device.memory(3 * s.stored_layers * work.item_bytes) / s.block
        layer.send(2, device.gather("replica", s.stored_layers / s.layers * work.item_bytes))
        trips = 2 * (1 + layout.stream_io + (layout.pipeline.repeats > 1) / 2)
        layer.send(trips / s.block, device.shift("stage", s.residual * work.item_bytes))
    update = _update(device, s.stored, () if layout.pipeline else ("replica",))
    if layout.pipeline:
        for axis in ("stage", "replica"):
            table = s.stored_embeddings * work.item_bytes
            update.send(2 * layout.passes, device.gather(axis, table))
    runs: list[tuple[float, _Tally]] = [
        (layout.passes * s.iterations * s.block, layer),
        (layout.passes, _ends(device, model, s)),
        (1, update),
    ]
    return runs, layout.pipeline.bubble if layout.pipeline else 0


def _mlp(device: _Device, model: Mlp) -> list[tuple[float, _Tally]]:
    work = device.work
    tokens = work.rows() * work.seq_len
    stored = work.params / math.prod(work.axes[axis] for axis in model.weight_axes)
    layers = _Tally(3 * device.product(tokens, work.params))
    layers.compute += device.memory(_LOGIT_PASSES * tokens * model.vocab * work.item_bytes)
    for axis in model.weight_axes:
        layers.send(3, device.gather(axis, work.params * work.item_bytes), ahead=True)
    whole_on = tuple(axis for axis in ("replica", "data") if axis not in model.weight_axes)
    return [(work.layout.passes, layers), (1, _update(device, stored, whole_on))]


def step_parts(work: Workload, target: Target, fit: Fit = FITTED) -> dict[str, float]:
    """Seconds that add up to the step. Those of ICI are what computation does not hide."""
    device, model = _Device(work, target, fit), work.model
    runs, bubble = (
        (_mlp(device, model), 0.0) if isinstance(model, Mlp) else _transformer(device, model)
    )
    parts = dict.fromkeys(("compute", "recompute", "ici", "dcn", "bubble"), 0.0)
    for position, (times, tally) in enumerate(runs):
        idle = bubble if position == 0 else 0
        for name, seconds in tally.exposed().items():
            parts[name] += times * seconds * (1 - idle)
            parts["bubble"] += times * seconds * idle
    return parts
