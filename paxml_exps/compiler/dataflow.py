"""A partitioned program as a graph of arrays, without tuples and calls.

It also anticipates some of what the TPU's compiler does after partitioning. That compiler joins an
all-reduce and a slice into a reduce-scatter, puts broadcasts back into loops, keeps in bfloat16
what only products read, and follows arrays to the host's memory.
"""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable, Iterator

from paxml_exps.compiler.instructions import Array, Instruction, Module, Shape

PRODUCTS = frozenset({"dot", "ragged-dot", "convolution"})
COLLECTIVES = frozenset(
    {"all-gather", "all-reduce", "reduce-scatter", "all-to-all", "ragged-all-to-all"}
    | {"collective-permute", "collective-broadcast"}
)
TO_HOST, TO_DEVICE, KERNEL = "MoveToHost", "MoveToDevice", "tpu_custom_call"
# We add three kinds of value. A part is one result of an operation that has several. A view is its
# first input under another name, and waits for its other input. A carry is what a loop starts with.
PART, VIEW, CARRY = "part", "view", "carry"
_RENAMINGS = frozenset({"copy", "reshape", "bitcast"})
_MOVEMENTS = frozenset(
    {VIEW, CARRY, "parameter", "transpose", "broadcast", "slice", "dynamic-slice", "concatenate"}
    | {"dynamic-update-slice", "pad", "select", "gather", "all-gather", "all-to-all"}
    | {"collective-permute", TO_HOST, TO_DEVICE}
)


@dataclasses.dataclass(eq=False)
class Value:
    """A value is an array on one device, or an operation whose results are other values."""

    kind: str  # the opcode, the target of a custom call, or one of ours
    array: Array | None
    inputs: list["Value"]
    instruction: Instruction = dataclasses.field(repr=False)
    users: list["Value"] = dataclasses.field(default_factory=list, repr=False)
    scopes: list["Scope"] = dataclasses.field(default_factory=list, repr=False)  # which it runs
    # Across the edge of a loop or a conditional, the values that this one takes its content from.
    origins: list["Value"] = dataclasses.field(default_factory=list, repr=False)
    turns: int = 1  # of a loop
    is_result: bool = False  # of its scope
    is_narrow: bool = False  # declared as float32, and stored as bfloat16
    on_host: bool = False

    @property
    def bytes(self) -> int:
        """Returns its size as the program declares it, without padding."""
        return self.array.bytes if self.array else sum(part.bytes for part in self.parts)

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.array.sizes if self.array else ()

    @property
    def parts(self) -> list["Value"]:
        return [user for user in self.users if user.kind == PART]

    @property
    def base(self) -> "Value":
        """Returns the value that it is a view of, or else itself."""
        value = self
        while value.kind == VIEW:
            value = value.inputs[0]
        return value

    def constant(self) -> list[int] | None:
        """Returns the integers of the constant that it is, or that it is a slice of."""
        value = self.base
        while value.kind != "constant":
            if value.kind == "parameter" and len(value.origins) == 1:
                value = value.origins[0].base
            elif value.kind in (CARRY, "dynamic-slice", "slice", "broadcast", "convert"):
                value = value.inputs[0].base
            else:
                return None
        text = re.sub(r"/\*.*?\*/", "", value.instruction.arguments)
        return list(map(int, re.findall(r"-?\d+", text))) or None


@dataclasses.dataclass
class Scope:
    """A scope is the whole program, a loop's body or a branch.

    Each value comes after its inputs.
    """

    values: list[Value] = dataclasses.field(default_factory=list)
    results: list[Value] = dataclasses.field(default_factory=list)

    def add(
        self, kind: str, array: Array | None, inputs: Iterable[Value], instruction: Instruction
    ) -> Value:
        self.values.append(value := Value(kind, array, list(inputs), instruction))
        for each in value.inputs:
            each.users.append(value)
        return value

    def everything(self) -> Iterator[Value]:
        for value in self.values:
            yield value
            for scope in value.scopes:
                yield from scope.everything()


_Tree = Value | list["_Tree"]


def _leaves(tree: _Tree) -> list[Value]:
    return [tree] if isinstance(tree, Value) else [leaf for t in tree for leaf in _leaves(t)]


def _filled(shape: Shape, make: Callable[[Array], Value]) -> _Tree:
    return make(shape) if isinstance(shape, Array) else [_filled(each, make) for each in shape]


def _arranged(shape: Shape, values: Iterable[Value]) -> _Tree:
    remaining = iter(values)
    return _filled(shape, lambda _: next(remaining))


class _Builder:
    def __init__(self, module: Module) -> None:
        self._module = module

    def scope(self, name: str) -> tuple[Scope, list[Value]]:
        """Builds the scope of one computation, and returns it with its parameters."""
        scope = Scope()
        scope.results = _leaves(self._inline(name, scope, None))
        for result in scope.results:
            result.is_result = True
        return scope, [value for value in scope.values if value.kind == "parameter"]

    def _inline(self, name: str, scope: Scope, arguments: list[_Tree] | None) -> _Tree:
        instructions, root = self._module.computation(name)
        known: dict[str, _Tree] = {}
        for each in instructions:
            if each.opcode == "parameter" and arguments is not None:
                known[each.name] = arguments[int(each.arguments)]
            else:
                known[each.name] = self._add(each, [known[name] for name in each.operands], scope)
        return known[root]

    def _add(self, each: Instruction, operands: list[_Tree], scope: Scope) -> _Tree:
        kind, shape = each.opcode, each.shape
        if kind == "tuple":
            return operands
        if kind == "get-tuple-element":
            assert isinstance(operands[0], list)
            return operands[0][each.numbers("index")[0]]
        if kind in ("call", "fusion"):
            return self._inline(each.callee("(?:to_apply|calls)"), scope, operands)
        if kind == "parameter":
            return _filled(shape, lambda array: scope.add(kind, array, (), each))
        inputs = _leaves(operands)
        if kind == "while":
            return _arranged(shape, self._loop(each, inputs, scope))
        if kind in _RENAMINGS and isinstance(shape, Array):
            return scope.add(VIEW, shape, inputs[:1], each)
        if kind == "custom-call":
            kind = each.find(r'custom_call_target="([^"]*)"')
        if kind in ("opt-barrier", "copy"):
            barrier = scope.add("opt-barrier", None, inputs, each)
            return _arranged(shape, [scope.add(VIEW, v.array, (v, barrier), each) for v in inputs])
        if isinstance(shape, Array) and kind != "conditional":
            return scope.add(kind, shape, inputs, each)
        whole = scope.add(kind, None, inputs, each)
        parts = _filled(shape, lambda array: scope.add(PART, array, [whole], each))
        if kind == "conditional":
            self._branches(whole, operands[1:], _leaves(parts))
        return parts

    def _branches(self, whole: Value, arguments: list[_Tree], parts: list[Value]) -> None:
        each = whole.instruction
        names = re.findall(r"%([^\s,]+)", each.find(r"branch_computations=\{(.*?)\}"))
        names = names or [each.callee(f"{case}_computation") for case in ("true", "false")]
        for name, argument in zip(names, arguments, strict=True):
            branch, parameters = self.scope(name)
            whole.scopes.append(branch)
            pairs = zip(parameters + parts, _leaves(argument) + branch.results, strict=True)
            for value, origin in pairs:
                value.origins.append(origin)

    def _loop(self, each: Instruction, inputs: list[Value], scope: Scope) -> list[Value]:
        body, parameters = self.scope(each.callee("body"))
        starts = []
        for given, parameter, result in zip(inputs, parameters, body.results, strict=True):
            is_changed = result.base is not parameter
            starts.append(scope.add(CARRY, given.array, [given], each) if is_changed else given)
            parameter.origins = [starts[-1], result] if is_changed else [given]
            starts[-1].origins += [result] * is_changed
        loop = scope.add("while", None, starts, each)
        loop.scopes, loop.turns = [body], self._turns(each.callee("condition"), starts)
        return [scope.add(VIEW, start.array, (start, loop), each) for start in starts]

    def _turns(self, name: str, starts: list[Value]) -> int:
        """A loop that the data decides counts as one turn, or as none if it counts down to 0."""
        condition, parameters = self.scope(name)
        for parameter, start in zip(parameters, starts, strict=True):
            parameter.origins = [start]
        test = condition.results[0].base
        if test.kind != "compare":
            return 1
        first, limit = (value.constant() for value in test.inputs)
        direction = test.instruction.find(r"direction=(\w+)")
        if not (first and limit) or len(first + limit) > 2:
            return int(not (direction == "GT" and limit == [0]))
        return abs(limit[0] - first[0]) + (direction in ("LE", "GE"))


def _path_to_slice(value: Value) -> list[Value]:
    """Returns the path from `value` to the one slice that is ever read of it, if there is one."""
    path = [value]
    while len(path[-1].users) == 1 and not path[-1].is_result:
        path.append(user := path[-1].users[0])
        if user.kind == "dynamic-slice":
            return path if user.inputs[0] is path[-2] and user.bytes < path[-2].bytes else []
        if user.kind not in (VIEW, PART, "pad", "convert", "transpose"):
            break
    return []


def _keep_only_the_slice(value: Value) -> bool:
    if not (path := _path_to_slice(value)):
        return False
    sizes = path[-1].sizes
    for each in path:
        each.array = each.array and each.array._replace(sizes=sizes)
    path[-1].kind, path[-1].inputs = VIEW, path[-1].inputs[:1]
    return True


def _sink_broadcasts(loop: Value) -> None:
    """Moves the broadcasts that JAX lifted out of a loop back into it, as the TPU does."""
    for parameter in loop.scopes[0].values:
        if parameter.kind == "parameter" and len(parameter.origins) == 1:
            given = parameter.origins[0]
            if given.base.kind in ("broadcast", "iota") and given in loop.inputs:
                parameter.kind, parameter.origins = given.base.kind, []
                loop.inputs.remove(given)
                given.users.remove(loop)
                loop.inputs += given.base.inputs
                for source in given.base.inputs:
                    source.users.append(loop)


def _spread(seeds: Iterable[Value], step: Callable[[Value], Iterable[Value]]) -> set[Value]:
    reached = set(seeds)
    pending = list(reached)
    while pending:
        new = set(step(pending.pop())) - reached
        reached |= new
        pending += new
    return reached


def _narrow(values: list[Value], results: list[Value]) -> None:
    """A TPU's products round their operands to bfloat16, unless they ask for more precision."""

    def is_exact(value: Value) -> bool:
        if value.kind in PRODUCTS:
            return "high" in value.instruction.find(r"operand_precision=(\S+)")
        if value.kind == "convert":
            return value.array is not None and value.array.dtype != "bf16"
        return value.kind not in _MOVEMENTS and not value.scopes and value.kind != "opt-barrier"

    def sources(value: Value) -> list[Value]:
        return [*(value.inputs if value.kind in _MOVEMENTS else ()), *value.origins]

    read = (each for value in values if is_exact(value) for each in value.inputs)
    exact = _spread(itertools.chain(read, results), sources)
    for value in values:
        is_fixed = value.kind in (KERNEL, PART) or (value.kind == "parameter" and not value.origins)
        is_wide = value.array is not None and value.array.dtype == "f32"
        value.is_narrow = is_wide and not is_fixed and value not in exact


def _cast_before_loops(scope: Scope) -> None:
    """A loop that needs an array only in bfloat16 gets a copy in that type, which is made once."""
    for loop in [value for value in scope.values if value.kind == "while"]:
        for parameter in loop.scopes[0].values:
            if parameter.kind != "parameter" or not parameter.is_narrow or parameter.on_host:
                continue
            given = parameter.origins[0]
            if given in loop.inputs and given.kind != CARRY and not given.base.is_narrow:
                cast = Value("convert", given.array, [given], given.instruction, [loop])
                cast.is_narrow, loop.inputs[loop.inputs.index(given)] = True, cast
                given.users[given.users.index(loop)] = cast
                scope.values.insert(scope.values.index(loop), cast)
        _cast_before_loops(loop.scopes[0])


def _mark_the_host(values: list[Value]) -> None:
    onward: dict[Value, list[Value]] = {}
    for value in values:
        moves = value.kind in _MOVEMENTS and value.kind != TO_DEVICE
        for source in (*value.inputs[: 2 * moves], *value.origins):
            onward.setdefault(source, []).append(value)
    seeds = (v for v in values if v.kind == TO_HOST or (v.array and v.array.on_host))
    for value in _spread(seeds, lambda value: onward.get(value, ())):
        value.on_host = True
    for value in values:  # JAX also notes the place of results that never left the device
        if value.kind == TO_DEVICE and not value.inputs[0].on_host:
            value.kind = VIEW


@dataclasses.dataclass(frozen=True)
class Graph:
    main: Scope
    donated: frozenset[int]  # the results that take the place of an argument

    @classmethod
    def of(cls, text: str, *, splits_random: bool = True) -> "Graph":
        """With `splits_random`, a device draws only its own part of a random array."""
        module = Module.parse(text)
        main, arguments = _Builder(module).scope(module.entry)
        values = list(main.everything())
        for value in values:
            if value.kind == "all-reduce" and _keep_only_the_slice(value):
                value.kind = "reduce-scatter"
            elif value.kind == "while":
                _sink_broadcasts(value)
            elif value.kind == "rng-bit-generator" and splits_random:
                _keep_only_the_slice(value.parts[-1] if value.parts else value)
        _narrow(values, main.results)
        _mark_the_host(values)
        _cast_before_loops(main)
        spare = [v.array for v in arguments if int(v.instruction.arguments) in module.donors]
        donated = set(module.donated)
        for number, result in enumerate(main.results):
            if number not in donated and result.array in spare:
                spare.remove(result.array)
                donated.add(number)
        return cls(main, frozenset(donated))
