"""The FLOPs, traffic and seconds of each operation that one device runs in a step.

`planning.rates` turns FLOPs and bytes into seconds, here as in `plan`.
"""

import collections
import dataclasses
import math
import re
from collections.abc import Iterable, Iterator

import numpy as np

from paxml_exps.catalog.mesh import Role
from paxml_exps.compiler import hlo, kernels
from paxml_exps.compiler.dataflow import (
    CARRY,
    COLLECTIVES,
    KERNEL,
    TO_DEVICE,
    TO_HOST,
    Graph,
    Scope,
    Value,
)
from paxml_exps.compiler.fusion import UPDATES, Task, stored_bytes, tasks_of
from paxml_exps.compiler.instructions import Instruction, layer_of, phase_of
from paxml_exps.compiler.reports import Operation, Part
from paxml_exps.planning.program import program_on
from paxml_exps.planning.rates import Device, Transfer

_FREE = frozenset({"parameter", "constant", "opt-barrier", "partition-id", CARRY})
_PASSES = {"highest": 6, "high": 3}  # through the matrix unit, for more than bfloat16's precision
_NUMBERS = re.compile(r"\d+")


def _sides(product: Value) -> tuple[int, int, int]:
    """Returns the rows of a product's result, the length of each sum, and the columns."""
    each, (left, right) = product.instruction, product.inputs[:2]
    elements = math.prod(product.sizes)
    if product.kind == "convolution":
        features = right.sizes[each.find(r"dim_labels=\w+?_(\w+)->").index("o")]
        return elements // features, math.prod(right.sizes) // features, features
    inner = math.prod(left.sizes[at] for at in each.numbers("lhs_contracting_dims"))
    if product.kind == "ragged-dot":
        return math.prod(left.sizes) // inner, inner, product.sizes[-1]
    batch = math.prod(left.sizes[at] for at in each.numbers("lhs_batch_dims"))
    columns = math.prod(right.sizes) // max(batch * inner, 1)
    return elements // max(columns, 1), inner, columns


def _effort(product: Value, side: int) -> float:
    """Returns the FLOPs of a product that fills the matrix unit and takes as long.

    A product that is narrower than the unit's `side` leaves a part of it idle.
    """
    rows, inner, columns = _sides(product)
    passes = _PASSES.get(product.instruction.find(r"operand_precision=\{(\w+)"), 1)
    passes = passes if any(v.array and v.array.dtype == "f32" for v in product.inputs) else 1
    return 2 * passes * rows * max(inner, side) * max(columns, side)


def _integers(text: str) -> list[int]:
    return list(map(int, _NUMBERS.findall(text)))


def _numbered(text: str) -> np.ndarray:
    """Expands XLA's short form of a list of devices, such as `[4,2]T(1,0)`."""
    sizes, _, order = map(_integers, text.partition("T"))
    devices = np.arange(math.prod(sizes)).reshape(sizes)
    return (devices.transpose(order) if order else devices).ravel()


def _partners(each: Instruction) -> list[list[int]]:
    """Groups of devices that exchange data. One group stands for all that are like it."""
    if pairs := each.find(r"source_target_pairs=\{(.*?\})\}"):
        return [_integers(pair) for pair in re.findall(r"\{(.*?)\}", pairs)]
    if short := each.find(r"replica_groups=(\[[\d,]+\]<=\[[\d,]+\](T\([\d,]+\))?)"):
        shape, numbering = short.split("<=")
        return [_numbered(numbering)[: _integers(shape)[-1]].tolist()]
    if not (mesh := each.find(r"replica_groups=mesh(\[.*?\})")):
        return [_integers(each.find(r"replica_groups=\{\{(.*?)\}"))]
    sizes = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", mesh)}
    order = re.search(r"device_ids=\((.*)\) ", mesh)
    devices = np.arange(math.prod(sizes.values()))
    if order:
        devices = _numbered(order[1]) if "[" in order[1] else np.array(_integers(order[1]))
    used = re.findall(r"'(\w+)'", mesh.rpartition("{")[2])
    group = devices.reshape(*sizes.values())[tuple(slice(None if n in used else 1) for n in sizes)]
    return [group.ravel().tolist()]


@dataclasses.dataclass(frozen=True)
class _Costs:
    device: Device
    shape: tuple[int, ...]  # of the mesh that the program numbers its devices on

    def of_scope(self, scope: Scope) -> list[Operation]:
        found = list[Operation]()
        for task in tasks_of(scope):
            if not task.value.scopes:
                found += self._of_task(task)
                continue
            # A conditional counts as its slowest branch.
            branches = map(self.of_scope, task.value.scopes)
            inside = max(branches, key=lambda branch: sum(each.seconds for each in branch))
            found += (each.times(task.value.turns) for each in inside if task.value.turns)
        return _merged(found)

    def _of_task(self, task: Task) -> Iterator[Operation]:
        value, device = task.value, self.device
        if value.kind in _FREE:
            return
        if value.kind in COLLECTIVES:
            yield from self._of_collective(value)
            return
        if value.kind in (TO_HOST, TO_DEVICE):
            size = value.bytes // (1 + value.is_narrow)
            kind = "to host" if value.kind == TO_HOST else "from host"
            yield _operation(value, kind, Part.HOST, device.host(size), size=size)
            return
        size = sum(task.reads.values()) + sum(map(stored_bytes, task.writes))
        if value.kind in UPDATES:  # the rest of it stays where it is
            written = value.inputs[1 if value.kind == "dynamic-update-slice" else -1]
            size -= task.reads.get(value.inputs[0].base, 0) + stored_bytes(value) - written.bytes
        if value.kind == KERNEL:
            flops, fit = kernels.flops(value), device.fit
            share = fit.grouped_products
            if kernels.is_attention(value):
                share = fit.attention / device.head_padding(kernels.query_of(value).sizes[-1])
            seconds = device.product(flops / share, size)
            yield _operation(value, "kernel", Part.KERNELS, seconds, flops, size)
        elif task.products:
            flops = sum(2 * math.prod(_sides(product)) for product in task.products)
            effort = sum(_effort(product, device.target.chip.mxu) for product in task.products)
            seconds = device.product(effort, size)
            yield _operation(task.products[0], "product", Part.PRODUCTS, seconds, flops, size)
        else:
            # These are all of its bytes, so they move at HBM's whole rate, as a thin product's do.
            yield _operation(value, "fusion", Part.FUSIONS, device.product(0, size), size=size)

    def _axes(self, value: Value) -> tuple[str, ...]:
        groups = [group for group in _partners(value.instruction) if group]
        if not groups:  # which means all devices
            groups = [list(range(math.prod(self.shape)))]
        places = np.unravel_index(np.array(groups), self.shape)
        differs = ((place != place[:, :1]).any() for place in places)
        return tuple(axis for axis, it in zip(self.device.mesh.axes, differs, strict=True) if it)

    def _of_collective(self, value: Value) -> Iterator[Operation]:
        device, size = self.device, value.bytes
        if not (axes := self._axes(value)):
            return
        if value.kind == "collective-permute":
            shifts = [device.shift(axis, size) for axis in axes]
            time = Transfer(*map(max, zip(*shifts, strict=True)))
        elif "all-to-all" in value.kind:
            time = device.all_to_all(axes, size)
        else:
            whole = max(size, sum(each.bytes for each in value.inputs))
            time = device.gather(axes, whole * (1 + (value.kind == "all-reduce")))
        part = Part.DCN if time.dcn > time.ici else Part.ICI
        found = _operation(value, value.kind, part, sum(time), size=size)
        yield dataclasses.replace(found, axes=list(axes))


def _operation(
    value: Value, kind: str, part: Part, seconds: float, flops: int = 0, size: int = 0
) -> Operation:
    name = value.instruction.op_name
    if not name:  # the partitioner made it, for the sake of a neighbour
        neighbours = (*value.users, *value.inputs)
        name = next((v.instruction.op_name for v in neighbours if v.instruction.op_name), "")
    array = value.array or max(value.parts, key=lambda each: each.bytes, default=value).array
    shape = "" if part is Part.FUSIONS else str(array)
    return Operation(
        kind, part.value, layer_of(name), phase_of(name), shape, 1, flops, size, seconds
    )


def _merged(operations: Iterable[Operation]) -> list[Operation]:
    """Merges the operations that differ only in their figures."""
    groups = collections.defaultdict[tuple[str, ...], list[Operation]](list)
    for each in operations:
        groups[(each.kind, each.part, each.layer, each.phase, each.shape, *each.axes)].append(each)
    return [
        dataclasses.replace(
            group[0],
            calls=sum(each.calls for each in group),
            flops=sum(each.flops for each in group),
            bytes=sum(each.bytes for each in group),
            seconds=sum(each.seconds for each in group),
        )
        for group in groups.values()
    ]


def operations(graph: Graph, device: Device, shape: tuple[int, ...]) -> list[Operation]:
    """Returns the operations, slowest first.

    `shape` is that of the mesh that the program was partitioned over.
    """
    return _overlapped(_Costs(device, shape).of_scope(graph.main), device)


def with_cycles(found: list[Operation], compiled: str, device: Device) -> list[Operation]:
    """The compiler's own estimates replace ours. It has none for kernels and transfers."""
    hertz = device.target.chip.clock_hz
    fusions = [
        Operation(
            "fusion", Part.FUSIONS.value, layer_of(name), phase_of(name), "", calls, 0, 0, n / hertz
        )
        for name, calls, n in hlo.cycles(compiled)
    ]
    others = [each for each in found if each.part not in (Part.PRODUCTS, Part.FUSIONS)]
    return (
        sorted(_merged([*fusions, *others]), key=lambda each: -each.seconds) if fusions else found
    )


def _overlapped(found: list[Operation], device: Device) -> list[Operation]:
    """Leaves each transfer only the seconds that computation does not hide. Slowest first."""
    fit, over_tensor = device.fit, set(device.mesh.axes_for(Role.TENSOR))
    program = program_on(device.target.chip)
    busy = collections.defaultdict[str, float](float)
    for each in found:
        busy[each.part] += each.seconds
    computing = busy[Part.PRODUCTS] + busy[Part.KERNELS] + busy[Part.FUSIONS]

    def share(each: Operation) -> float:
        if each.part in (Part.PRODUCTS, Part.KERNELS, Part.FUSIONS) or not each.seconds:
            return 1
        if each.part == Part.HOST:
            least = 0.0
        elif each.part == Part.DCN:
            least = 1
        elif over_tensor.issuperset(each.axes):
            least = fit.exposed_exchanges if program.hides_exchanges else 1
        elif each.kind == "reduce-scatter" and not program.scatters_gradients:
            return 2  # the compiler leaves it an all-reduce
        else:
            is_hidden = each.kind == "all-gather" and program.hides_gathers
            least = fit.exposed_transfers if is_hidden else 1
        return max(least, 1 - computing / busy[each.part])

    exposed = (dataclasses.replace(each, seconds=each.seconds * share(each)) for each in found)
    return sorted(exposed, key=lambda each: -each.seconds)


def collectives(found: Iterable[Operation]) -> list[hlo.Collective]:
    """Adds up the collectives by kind, and puts the kind with the most bytes first."""
    calls, sizes = collections.Counter[str](), collections.Counter[str]()
    for each in found:
        if each.kind in COLLECTIVES:
            calls[each.kind] += each.calls
            sizes[each.kind] += each.bytes
    return [hlo.Collective(kind, calls[kind], size) for kind, size in sizes.most_common()]


def flop_parts(found: list[Operation]) -> dict[str, int]:
    parts = Part.PRODUCTS, Part.KERNELS
    return {part.value: sum(each.flops for each in found if each.part == part) for part in parts}
