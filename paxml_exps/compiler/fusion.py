"""Which arrays the TPU's compiler will store, and the tasks that make them.

It fuses operations on single elements into whatever reads them, and a product into what follows it,
so most arrays of a program never reach memory. This module imitates that.
"""

import dataclasses
import functools
import itertools
import math

from paxml_exps.compiler.dataflow import (
    CARRY,
    KERNEL,
    PART,
    PRODUCTS,
    TO_DEVICE,
    VIEW,
    Scope,
    Value,
)
from paxml_exps.compiler.hlo import item_bits
from paxml_exps.compiler.instructions import phase_of

_SLICES = frozenset({"slice", "dynamic-slice"})
_ELEMENTWISE = frozenset(
    """abs add and atan2 bitcast-convert cbrt ceil clamp compare convert cosine count-leading-zeros
    divide erf exponential exponential-minus-one floor is-finite log log-plus-one logistic maximum
    minimum multiply negate not or popcnt power reduce-precision remainder round-nearest-afz
    round-nearest-even rsqrt select shift-left shift-right-arithmetic shift-right-logical sign sine
    sqrt subtract tan tanh xor""".split()  # noqa: SIM905
)
_FUSIBLE = _ELEMENTWISE | _SLICES | {"broadcast", "iota", "pad", "concatenate", "transpose"}
_REDUCTIONS = frozenset({"reduce", "reduce-window"})
UPDATES = frozenset({"dynamic-update-slice", "scatter"})  # which write into their first input
_TAKES_IN = _FUSIBLE | _REDUCTIONS | PRODUCTS | UPDATES | {VIEW, CARRY}
_MOST_SIBLINGS = 3  # four masks are as large as a float32
_LANES, _SUBLANES = 128, 8


def stored_bytes(value: Value) -> int:
    """Returns the value's size in HBM, where two of its dimensions are padded to whole tiles."""
    if value.array is None or value.on_host:
        return 0
    is_fixed = value.kind == PART and value.inputs[0].kind == KERNEL
    bits = 16 if value.is_narrow else item_bits(value.array.dtype)
    return _padded_elements(value.array.sizes, is_fixed) * bits // 8


@functools.cache
def _padded_elements(shape: tuple[int, ...], is_fixed: bool) -> int:
    """The compiler picks the two that waste least, unless a kernel has fixed the last two."""
    elements, sizes = math.prod(shape), [size for size in shape if size > 1]
    if len(sizes) > 1 and elements:
        pairs = [(sizes[-2], sizes[-1])] if is_fixed else itertools.permutations(sizes, 2)
        elements = min(
            elements // (rows * columns) * _tiled(rows, _SUBLANES) * _tiled(columns, _LANES)
            for rows, columns in pairs
        )
    return elements


def _tiled(size: int, tile: int) -> int:
    tile = min(tile, 1 << (size - 1).bit_length()) if tile == _SUBLANES else tile
    return math.ceil(size / tile) * tile


@dataclasses.dataclass(eq=False)
class Task:
    """A task is one fusion, kernel, collective or loop."""

    value: Value
    reads: dict[Value, int]  # stored values, each with the bytes that it reads of them
    writes: list[Value]
    products: list[Value]  # that are computed in it


def _readers(value: Value) -> list[Value]:
    """Returns the value's users, as seen through views.

    The view itself stands for leaving the scope.
    """
    found = [value] * value.is_result
    for user in dict.fromkeys(value.users):
        if user.kind != VIEW:
            found.append(user)
        elif user.inputs[0] is value:
            found += _readers(user)
    return list(dict.fromkeys(found))


def _is_maximum(value: Value) -> bool:
    return value.kind in _REDUCTIONS and value.inputs[-1].base.instruction.arguments == "-inf"


class _Fuser:
    def __init__(self, scope: Scope, is_squeezed: bool) -> None:
        self._is_squeezed = is_squeezed
        self.tasks = list[Task]()
        self._readers = {v: _readers(v) for v in scope.values if v.kind != VIEW}
        self._results = {result.base for result in scope.results}
        # A broadcast that was put back into a loop is still among the loop's results.
        self._results -= {v for v in self._results if v.kind == "broadcast" and not v.inputs}
        self._reads: dict[Value, dict[Value, int]] = {}  # by whatever uses this value
        self._products: dict[Value, list[Value]] = {}  # that it has taken in
        self._ends = self._count_ends(scope)
        for value in scope.values:
            self._visit(value)

    def _count_ends(self, scope: Scope) -> dict[Value, int]:
        """Counts the fusions that would compute each value, if nothing on the way were stored."""
        ends: dict[Value, set[Value]] = {}
        for value in reversed(scope.values):
            if value.kind != VIEW:
                found = set[Value]()
                for reader in self._readers[value]:
                    found |= ends.get(reader, {reader}) if reader.kind in _FUSIBLE else {reader}
                ends[value] = set(itertools.islice(found, 8))
        return {value: min(len(ends[value]), len(self._readers[value])) for value in ends}

    def _must_be_stored(self, value: Value) -> bool:
        def needs_it_whole(reader: Value) -> bool:
            is_written_into = reader.kind in UPDATES and reader.inputs[0].base is value
            return reader.kind not in _TAKES_IN or (is_written_into and value.kind != "broadcast")

        return value in self._results or any(map(needs_it_whole, self._readers[value]))

    def _goes_on(self, value: Value) -> bool:
        """Says whether a product's fusion goes on from this value to one that is no larger."""
        size = stored_bytes(value)
        while not self._must_be_stored(value) and self._ends[value] == 1:
            reader = self._readers[value][-1]
            if len(self._readers[value]) > 1 or any(
                self._products.get(each.base) for each in reader.inputs if each.base is not value
            ):
                return False
            if reader.kind in _REDUCTIONS | {"dynamic-update-slice"}:
                return True
            if reader.kind not in _ELEMENTWISE | {"transpose"}:
                return False
            if stored_bytes(value := reader) <= size:
                return True
        return False

    def _is_shared_factor(self, value: Value) -> bool:
        """Says whether two products of one pass read it as it is, so that it is computed once."""
        products = [each for each in self._readers[value] if each.kind in PRODUCTS]
        phases = {phase_of(each.instruction.op_name) for each in products}
        return len(phases) < len(products) and bool(value.array and value.array.dtype != "f32")

    def _shrinks_its_source(self, value: Value) -> bool:
        """Says whether it and its siblings are smaller than their input.

        A ReLU's result and mask are an example.
        """
        for source in value.inputs:
            siblings = self._readers[source.base]
            if not 1 < len(siblings) <= _MOST_SIBLINGS or source.base not in self._reads[source]:
                continue
            is_alike = all(v.kind in _ELEMENTWISE and v.sizes == value.sizes for v in siblings)
            if is_alike and sum(map(stored_bytes, siblings)) < stored_bytes(source.base):
                return True
        return False

    def _visit(self, value: Value) -> None:
        if value.kind == PART:
            self._reads[value] = {value: stored_bytes(value)}
            return
        reads, products = dict[Value, int](), [value] * (value.kind in PRODUCTS)
        for each in value.inputs:
            for source, size in self._reads[each].items():
                reads[source] = max(size, reads.get(source, 0))
            products += self._products.get(each, ())
        if value.kind in _SLICES | {"gather", TO_DEVICE}:
            reads = {source: min(size, value.bytes) for source, size in reads.items()}
        if self._is_fused(value, reads, products):
            self._reads[value], self._products[value] = reads, products
            return
        self._reads[value] = {value: stored_bytes(value)}
        self.tasks.append(Task(value, reads, [value, *value.parts], list(dict.fromkeys(products))))

    def _is_fused(self, value: Value, reads: dict[Value, int], products: list[Value]) -> bool:
        if value.kind == VIEW:
            return True
        if value.kind not in _FUSIBLE | PRODUCTS or self._must_be_stored(value):
            return False
        if self._shrinks_its_source(value):
            return False
        if products:
            return self._goes_on(value)
        ends, read = self._ends[value], sum(reads.values())
        if not self._is_squeezed and self._is_shared_factor(value) and read >= stored_bytes(value):
            return False
        if ends > 1 and value.kind == "select" and any(map(_is_maximum, self._readers[value])):
            return False  # a softmax's masked logits are written out together with their maxima
        # Each fusion that computes it reads its sources again. Storing it may move fewer bytes.
        return ends * read <= read + (1 + ends) * stored_bytes(value)


def tasks_of(scope: Scope, *, is_squeezed: bool = False) -> list[Task]:
    """Returns the scope's tasks, each after those whose results it reads.

    A compiler that `is_squeezed` for memory works out a factor anew for each of its products.
    """
    return _Fuser(scope, is_squeezed).tasks
