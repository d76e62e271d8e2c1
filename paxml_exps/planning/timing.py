"""The seconds of a train step: each product, kernel and transfer of the program, on one device.

Nothing here was timed on a TPU. The constants below count passes in the program. Those that were
fitted to published runs are in `rates.Fit`.
"""

import collections
import dataclasses
import math
from collections.abc import Iterable, Sequence

from paxml_exps.catalog.mesh import Role
from paxml_exps.catalog.shape import Shape
from paxml_exps.planning.hardware import Target
from paxml_exps.planning.program import Program, program_on
from paxml_exps.planning.rates import FITTED, Device, Fit, Transfer
from paxml_exps.planning.shares import Footprint, Group, Product, Shares, blocks_of, shares_of
from paxml_exps.planning.workload import Mlp, Workload

PARTS = ("compute", "attention", "recompute", "update", "ici", "dcn", "host", "bubble")

# Reads and writes of HBM outside the large products, in a layer's forward and backward pass.
_SCORE_BYTES = (14, 22)  # for each logit of plain attention, whose softmax is in float32
_KEEPING_PASSES = 2  # of an activation, into a stack and out of it. As many again for the host
_LOGIT_PASSES = 5  # of the loss
_UPDATE_BYTES = 32  # a weight: the gradient twice, and the weight and Adam's moments in and out
_DCN_GRADIENT_BYTES = 4  # a replica's gradients cross the DCN in float32
_SUM_BYTES = 10  # a weight, to add one pass's gradient to the sum in float32


@dataclasses.dataclass
class _Tally:
    """The seconds of one stretch of the program."""

    compute: float = 0
    attention: float = 0
    recompute: float = 0
    update: float = 0
    ici: float = 0
    dcn: float = 0
    hidden_ici: float = 0  # it runs beside the computation, and counts only where it outlasts it
    to_host: float = 0  # by how much a copy to the host outlasts the forward pass, or below 0
    from_host: float = 0  # the same for the copy back, and the backward pass

    @classmethod
    def mean(cls, tallies: Sequence[tuple[float, "_Tally"]]) -> "_Tally":
        """Each comes with its share. What one layer cannot hide, those around it may."""
        names = vars(tallies[0][1])
        return cls(*(sum(share * vars(each)[name] for share, each in tallies) for name in names))

    def send(self, times: float, seconds: Transfer) -> None:
        self.ici += times * seconds.ici
        self.dcn += times * seconds.dcn

    @property
    def busy(self) -> float:
        return self.compute + self.attention + self.recompute

    def exposed(self) -> dict[str, float]:
        parts = dict(vars(self))
        parts["ici"] += max(0, parts.pop("hidden_ici") - self.busy)
        parts["host"] = max(0, parts.pop("to_host")) + max(0, parts.pop("from_host"))
        return parts


def _visited(length: int, window: int | None, side: int) -> float:
    """The share of all logits that lie in blocks which the mask does not hide altogether."""
    count = math.ceil(length / side)
    reach = min(count, math.ceil(((window or length) - 1) / side) + 1)
    return (reach * count - reach * (reach - 1) / 2) / count**2


@dataclasses.dataclass(frozen=True)
class _Step:
    work: Workload
    device: Device
    program: Program

    def product(self, rows: float, weights: float, activations: float) -> float:
        """`activations` counts the numbers that go into it and come out of it."""
        size = self.work.item_bytes * (weights + activations)
        return self.device.product(2 * rows * weights, size)

    def gather_weights(self, tally: _Tally, times: float, seconds: Transfer) -> None:
        self._send_weights(tally, times, seconds, is_hidden=self.program.hides_gathers)

    def scatter_gradients(self, tally: _Tally, times: float, seconds: Transfer) -> None:
        seconds = Transfer(seconds.ici * (2 - self.program.scatters_gradients), seconds.dcn)
        self._send_weights(tally, times, seconds, is_hidden=self.program.hides_gradients)

    def sum_gradients(self, tally: _Tally, times: float, axis: str, count: float) -> None:
        """An all-reduce, which is a reduce-scatter and an all-gather."""
        ici, dcn = self.device.gather((axis,), count)
        tally.send(2 * times, Transfer(ici * self.work.item_bytes, dcn * _DCN_GRADIENT_BYTES))

    def _send_weights(
        self, tally: _Tally, times: float, seconds: Transfer, *, is_hidden: bool
    ) -> None:
        hidden = seconds.ici * is_hidden * (1 - self.device.fit.exposed_transfers)
        tally.hidden_ici += times * hidden
        tally.send(times, Transfer(seconds.ici - hidden, seconds.dcn))

    def exchange(self, tally: _Tally, times: float, count: float) -> None:
        """A gather of activations over mdl, or a scatter."""
        seconds = self.device.gather(("mdl",), count * self.work.item_bytes)
        exposed = self.device.fit.exposed_exchanges if self.program.hides_exchanges else 1
        tally.hidden_ici += times * seconds.ici * (1 - exposed)
        tally.send(times, Transfer(seconds.ici * exposed, seconds.dcn))


def _attention(step: _Step, group: Group) -> tuple[float, float]:
    """The seconds of its logits in the forward pass and in the backward pass."""
    work, device, attention = step.work, step.device, group.layer.attention
    if not (scores := group.size("scores")):
        return 0, 0
    widths = attention.head_width, attention.value_width
    seconds = device.product(sum(2 * scores * n * device.head_padding(n) for n in widths))
    if not work.layout.flash:
        size = scores * work.logit_bytes / 2 * device.fit.memory / device.fit.scores
        forward, back = (device.memory(n * size) for n in _SCORE_BYTES)
        return max(seconds, forward), max(2 * seconds, back)
    blocks = step.program.blocks or blocks_of(work, group, device.target.chip)
    forward = seconds * _visited(work.seq_len, attention.window, blocks.side) / device.fit.attention
    return forward, forward * (5 if blocks.is_fused else 7) / 2  # products, to the forward's two


def _products(step: _Step, products: Iterable[Product]) -> dict[str, float]:
    """The seconds of these products in the forward pass, by the name of their result."""
    seconds = collections.defaultdict[str, float](float)
    for each in products:
        rate = step.device.fit.grouped_products if each.is_grouped else 1
        one = step.product(each.rows, each.weights, each.activations)
        seconds[each.result] += each.copies * one / rate
    return seconds


def _move_tokens(step: _Step, group: Group, tally: _Tally, passes: int) -> None:
    """Adds the collectives of the layer's own parts, in each forward and backward pass."""
    device = step.device
    for move in group.footprint.costs.moves:
        size = move.size * step.work.item_bytes
        if move.way == "shift":
            seconds = device.shift(move.axis, size)
        else:
            seconds = getattr(device, move.way)((move.axis,), size)
        tally.send(move.times * passes - move.spared * ("rest" not in group.kept), seconds)


def _weight_gathers(step: _Step, footprint: Footprint) -> list[Transfer]:
    mesh, size, of_experts = step.work.layout.mesh, step.work.item_bytes, footprint.expert_weights
    sharing = mesh.axes_for(Role.WEIGHTS)
    gathers = [step.device.gather(sharing, (footprint.weights - of_experts) * size)]
    if of_experts:
        others = [axis for axis in sharing if axis not in mesh.axes_for(Role.EXPERTS)]
        gathers.append(step.device.gather(others, of_experts * size))
    return gathers


def _layer(step: _Step, s: Shares, group: Group) -> _Tally:
    """The forward and backward pass of one layer of this group, on one microbatch."""
    work, device, layout, size = step.work, step.device, step.work.layout, step.work.item_bytes
    footprint, kept = group.footprint, group.kept
    products = _products(step, footprint.products)
    if footprint.flops:
        products["rest"] = device.product(footprint.flops)
    attention, attention_back = _attention(step, group)
    rest, rest_back = (device.memory(size * count) for count in footprint.costs.passes)
    # The backward pass has two products for each, but only one for a matrix that does not train.
    frozen = _products(step, (each for each in footprint.products if not each.trains))
    compute = 3 * sum(products.values()) - sum(frozen.values())
    tally = _Tally(compute + rest + rest_back, attention + attention_back)
    forward = sum(products.values()) + rest + attention
    stacked = group.count(kept - {"rest"}) * bool(layout.scanned or layout.pipeline)
    offloaded = group.count(group.offloaded)
    tally.compute += device.memory(_KEEPING_PASSES * size * (stacked + offloaded))

    # Each block gathers its input over mdl and scatters its output, and so does its gradient.
    exchanges, passes = 8, 2
    if "rest" not in kept:
        again = sum(seconds for name, seconds in products.items() if name not in kept) + rest
        # Of plain attention, a kept context spares only the last product.
        tally.recompute = again + (0 if layout.flash and "context" in kept else attention)
        if not group.layer.norms.follow_blocks:  # no gradient then needs the block's result
            tally.recompute -= products["down"]
        exchanges, passes = exchanges + 2 + ("out" not in kept), passes + 1
        if layout.pipeline and layout.scanned:  # the stage's checkpoint encloses the layer's
            tally.recompute += again + (0 if "context" in kept else attention)
            exchanges, passes = exchanges + 4 - ("out" in kept), passes + 1
    # A copy to the host runs beside a forward pass, and the copy back beside a backward pass.
    copy = device.host(size * offloaded)
    tally.to_host, tally.from_host = copy - forward, copy - (tally.busy - forward)
    if work.surveys_batch:
        tally.recompute += forward
        exchanges, passes = exchanges + 4, passes + 1
    step.exchange(tally, exchanges, s.gathered)
    _move_tokens(step, group, tally, passes)
    for seconds in _weight_gathers(step, footprint):
        # The backward pass uses the weights that its recomputation has gathered.
        step.gather_weights(tally, passes - ("rest" not in kept), seconds)
        step.scatter_gradients(tally, footprint.trained, seconds)
    return tally


def _ends(step: _Step, model: Shape, s: Shares) -> _Tally:
    """The embedding and the loss, in one pass."""
    work, device, layout = step.work, step.device, step.work.layout
    table, logits = s.vocab * model.width, s.loss_tokens * s.vocab
    one = step.product(s.loss_tokens, table, logits + s.loss_tokens * model.width)
    trains = model.logits.trains
    tally = _Tally((2 + trains + (1 + trains) * layout.one_hot_lookup) * one)
    tally.compute += device.memory(_LOGIT_PASSES * logits * work.logit_bytes)
    if chunk := layout.loss_chunk:  # each adds to the table's gradient, in float32
        tally.compute += device.memory(math.ceil(s.loss_tokens / chunk) * 8 * table * trains)
        # DPO weighs a token by its pair's whole score, so the backward pass needs the logits anew.
        tally.recompute += work.has_pairs * one
    # The lookup and the output layer each gather a table, and each scatter a gradient.
    # That of a chunked loss is in float32.
    seconds = device.gather(layout.mesh.axes_for(Role.WEIGHTS), table * work.item_bytes)
    step.gather_weights(tally, 2, seconds)
    step.scatter_gradients(tally, trains * (1 + (4 / work.item_bytes if chunk else 1)), seconds)
    step.exchange(tally, 4, s.loss_tokens * model.width)
    return tally


def _update(step: _Step, trained: float, summed_over: tuple[str, ...]) -> _Tally:
    passes, device, more = step.work.layout.passes, step.device, step.work.optimizer_work
    tally = _Tally(update=device.memory(trained * (_UPDATE_BYTES + _SUM_BYTES * (passes - 1))))
    if more.flops:
        # A matrix is written and read once more on each side of an all-to-all.
        tally.update += device.product(more.bfloat16_flops) + device.memory(4 * more.traffic)
        mesh = device.mesh
        axes = (*mesh.axes_for(Role.WEIGHTS), *mesh.axes_for(Role.TENSOR))
        tally.send(1, device.all_to_all(axes, more.traffic))
    for axis in summed_over:
        step.sum_gradients(tally, passes, axis, trained)
    return tally


def _transformer(step: _Step, model: Shape) -> list[tuple[float, _Tally]]:
    """What runs how many times. The layers come first."""
    work, device, s = step.work, step.device, shares_of(step.work, model)
    layout = work.layout
    layer = _Tally.mean([(group.share, _layer(step, s, group)) for group in s.groups])
    update = _update(step, s.trained, () if layout.pipeline else ("replica",))
    if layout.pipeline:
        # Every iteration adds to the gradients of all the device's layers, and sums over replicas.
        layer.compute += device.memory(3 * s.trained_layers * work.item_bytes) / s.block
        step.sum_gradients(layer, 1, "replica", s.trained_layers / s.layers)
        trips = 2 * (1 + layout.stream_io + (layout.pipeline.repeats > 1) / 2)
        layer.send(trips / s.block, device.shift("stage", s.residual * work.item_bytes))
        for axis in ("stage", "replica"):
            step.sum_gradients(update, layout.passes, axis, s.trained_embeddings)
    return [
        (layout.passes * s.iterations * s.block, layer),
        (layout.passes, _ends(step, model, s)),
        (1, update),
    ]


def _mlp(step: _Step, model: Mlp) -> list[tuple[float, _Tally]]:
    work = step.work
    tokens = work.rows() * work.seq_len
    stored = work.params / math.prod(work.axes[axis] for axis in model.weight_axes)
    layers = _Tally(3 * step.product(tokens, work.params, 2 * tokens * model.layers * model.hidden))
    layers.compute += step.device.memory(_LOGIT_PASSES * tokens * model.vocab * work.item_bytes)
    seconds = step.device.gather(model.weight_axes, work.params * work.item_bytes)
    step.gather_weights(layers, 2, seconds)
    step.scatter_gradients(layers, 1, seconds)
    whole_on = tuple(axis for axis in ("replica", "data") if axis not in model.weight_axes)
    return [(work.layout.passes, layers), (1, _update(step, stored, whole_on))]


def step_parts(
    work: Workload, target: Target, fit: Fit = FITTED, program: Program | None = None
) -> dict[str, float]:
    """Seconds that add up to the step. A transfer counts only where no computation hides it."""
    step = _Step(work, Device(work.layout.mesh, target, fit), program or program_on(target.chip))
    model, pipeline = work.model, work.layout.pipeline
    runs = _mlp(step, model) if isinstance(model, Mlp) else _transformer(step, model)
    parts = dict.fromkeys(PARTS, 0.0)
    for position, (times, tally) in enumerate(runs):
        idle = pipeline.bubble if pipeline and position == 0 else 0
        for name, seconds in tally.exposed().items():
            parts[name] += times * seconds * (1 - idle)
            parts["bubble"] += times * seconds * idle
    parts["dcn"] += sum(parts.values()) * fit.slice_waits * (1 - 1 / target.slices)
    return parts
