"""Parsing the text of a partitioned program, which is in XLA's language HLO."""

import dataclasses
import functools
import math
import re
from typing import NamedTuple

from paxml_exps.compiler.hlo import COMPUTATION, item_bits

_START = re.compile(r"^  (?:ROOT )?%(\S+) = (.*?) ([a-z][a-z0-9-]*)\(", re.M)
_SHAPE_PART = re.compile(r"(\w+)\[([\d,<=]*)\](\{[^}]*\})?|[()]")
_HOST_SPACE = "S(5)"
# Parts of an operation's name that come from JAX, Flax or Praxis, and say nothing of the layer.
_SCAFFOLDING = re.compile(
    r"while|body|cond|closed_call|checkpoint|remat\w*|shard_map|branch_\w+|custom_\w+|einsum"
    r"|repeat|sub|linear|xformer_lm|lm|transformer|splash_\w+|.*[^\w].*|"
)
_LAYER_DEPTH = 3
NO_LAYER = _OPTIMIZER, _EDGES, _MODEL = "optimizer", "inputs and outputs", "model"


class Array(NamedTuple):
    dtype: str
    sizes: tuple[int, ...]
    on_host: bool = False

    @property
    def elements(self) -> int:
        return math.prod(self.sizes)

    @property
    def bytes(self) -> int:
        return self.elements * item_bits(self.dtype) // 8

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.sizes))}]"


Shape = Array | list["Shape"]


def _shape(text: str) -> Shape:
    open_tuples: list[list[Shape]] = [[]]
    for part in _SHAPE_PART.finditer(text):
        if part[0] == "(":
            open_tuples.append([])
        elif part[0] == ")":
            whole = open_tuples.pop()
            open_tuples[-1].append(whole)
        else:
            sizes = tuple(map(int, re.findall(r"\d+", part[2])))
            open_tuples[-1].append(Array(part[1], sizes, _HOST_SPACE in (part[3] or "")))
    return open_tuples[0][0]


def layer_of(op_name: str) -> str:
    """Returns the last few of the modules in the name that JAX gave an operation, without their
    numbers.
    """
    *scopes, _primitive = op_name.split("/")
    modules = (re.sub(r"_\d+$", "", scope) for scope in scopes if not _SCAFFOLDING.fullmatch(scope))
    path = list(dict.fromkeys(name for name in modules if name != "x_layers"))
    if not path and "jvp(" not in op_name:
        return _OPTIMIZER if scopes else _EDGES
    return "/".join(path[-_LAYER_DEPTH:]) or _MODEL


def phase_of(op_name: str) -> str:
    marks = {"rematted_computation": "recomputation", "transpose(": "backward", "jvp(": "forward"}
    return next((phase for mark, phase in marks.items() if mark in op_name), "update")


@dataclasses.dataclass(frozen=True)
class Instruction:
    name: str
    shape: Shape
    opcode: str
    arguments: str  # the names of its operands, a parameter's number or a constant's value
    attributes: str

    @property
    def operands(self) -> list[str]:
        return re.findall(r"%([^\s,]+)", self.arguments)

    def find(self, pattern: str) -> str:
        """Returns the first group of the pattern's first match in the attributes, if any."""
        found = re.search(pattern, self.attributes)
        return found[1] if found else ""

    def numbers(self, attribute: str) -> list[int]:
        return list(map(int, re.findall(r"\d+", self.find(rf"\b{attribute}=(\{{.*?\}}|\d+)"))))

    def callee(self, attribute: str) -> str:
        return self.find(rf"\b{attribute}=%([^\s,]+)")

    @functools.cached_property
    def op_name(self) -> str:
        return self.find(r'op_name="([^"]*)"')


@dataclasses.dataclass(frozen=True)
class Module:
    entry: str
    bodies: dict[str, str]
    donated: frozenset[int]  # the results that take the place of an argument
    donors: frozenset[int]  # the arguments whose place any other result may take

    @classmethod
    def parse(cls, text: str) -> "Module":
        found = COMPUTATION.findall(text)
        header = text.partition("\n")[0]
        donated = re.findall(r"\{(\d*)\}: \(\d+, \{", header)
        return cls(
            next(name for is_entry, name, _ in found if is_entry),
            {name: body for _, name, body in found},
            frozenset(int(number or 0) for number in donated),
            frozenset(map(int, re.findall(r"\((\d+), \{\}\)", header))),
        )

    def computation(self, name: str) -> tuple[list[Instruction], str]:
        """Returns its instructions, each after its operands, and the name of its result."""
        body, instructions, root = self.bodies[name], [], ""
        starts = list(_START.finditer(body))
        for start, end in zip(starts, [*(s.start() for s in starts[1:]), None], strict=True):
            arguments, _, attributes = body[start.end() : end].partition(")")
            instructions.append(
                Instruction(start[1], _shape(start[2]), start[3], arguments, attributes)
            )
            root = start[1] if start[0].startswith("  ROOT") else root
        return instructions, root
