"""Digests of the user's own classes and functions, which a comment or a move leaves as they are."""

import ast
import contextlib
import hashlib
import inspect
import sys
import types
from collections.abc import Callable, Iterator, Set

from paxml_exps.catalog import source
from paxml_exps.catalog.describe import plain

_DIGITS = 12
_SILENT_FIELDS = ("returns", "type_comment", "kind", "ctx")


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _meaning(node: object) -> object:
    """Reduces a syntax tree to what can act, and drops the fields that only some Pythons have."""
    if isinstance(node, list):
        return [_meaning(each) for each in node if not _is_docstring(each)]
    if isinstance(node, ast.arg):
        return node.arg
    if not isinstance(node, ast.AST):
        return node
    fields = ((name, _meaning(value)) for name, value in ast.iter_fields(node))
    kept = [(n, v) for n, v in fields if n not in _SILENT_FIELDS and v is not None and v != []]
    return type(node).__name__, kept


def _nodes_of(thing: Callable[..., object], tree: ast.Module) -> list[ast.AST]:
    """Returns the nodes that define it, or none if it has no source, as at Python's prompt."""
    if thing.__name__ == "<lambda>":
        line = thing.__code__.co_firstlineno
        return [n for n in ast.walk(tree) if isinstance(n, ast.Lambda) and n.lineno == line]
    with contextlib.suppress(OSError, TypeError, SyntaxError, IndexError):
        text = inspect.getsource(thing)
        if text[0].isspace():  # dedenting would fail at a string of several lines
            return [ast.parse("if 1:\n" + text).body[0].body[0]]  # type: ignore[attr-defined]
        return [ast.parse(text).body[0]]
    return []


def _assignments(name: str, tree: ast.Module) -> list[ast.AST]:
    return [
        line
        for line in tree.body
        if isinstance(line, ast.Assign | ast.AnnAssign | ast.AugAssign)
        for target in (line.targets if isinstance(line, ast.Assign) else [line.target])
        if any(isinstance(each, ast.Name) and each.id == name for each in ast.walk(target))
    ]


def _is_constant(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_constant, value))
    return isinstance(value, int | float | str | None)


class Definitions:
    """A definition counts with all of the user's own that it names, but for experiments.

    A variable of a module counts by the line that sets it, and not by its value, which may be
    another at each start.
    """

    def __init__(self, packages: Set[str], is_experiment: Callable[[object], bool]) -> None:
        self._packages, self._is_experiment = packages, is_experiment
        self._digests: dict[object, str] = {}

    def _is_own_module(self, module: object) -> bool:
        return isinstance(module, types.ModuleType) and (
            module.__name__ == "__main__" or source.is_own(module, self._packages)
        )

    def is_own(self, thing: object) -> bool:
        is_defined = isinstance(thing, type | types.FunctionType)
        return is_defined and self._is_own_module(sys.modules.get(thing.__module__))

    def _named(self, name: str, holder: object, seen: set[object]) -> Iterator[object]:
        if (id(holder), name) in seen or not hasattr(holder, name):
            return
        seen.add((id(holder), name))
        value = getattr(holder, name)
        value = inspect.unwrap(value) if callable(value) and not isinstance(value, type) else value
        if self.is_own(value):
            yield from self._of(value, seen) if not self._is_experiment(value) else ()
        elif isinstance(holder, types.ModuleType) and (
            lines := _assignments(name, source.syntax_tree(holder))
        ):
            yield from self._with_what_they_name(lines, holder, seen)
        elif _is_constant(value) and not name.startswith("__"):
            yield name, plain(value)

    def _with_what_they_name(
        self, nodes: list[ast.AST], module: types.ModuleType | None, seen: set[object]
    ) -> Iterator[object]:
        yield _meaning(nodes)
        for node in (each for top in nodes for each in ast.walk(top)):
            if isinstance(node, ast.Name):
                yield from self._named(node.id, module, seen)
            elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
                holder = getattr(module, node.value.id, None)
                if self._is_own_module(holder) or self._is_experiment(holder):
                    yield from self._named(node.attr, holder, seen)

    def _of(self, thing: Callable[..., object], seen: set[object]) -> Iterator[object]:
        if thing not in seen:
            seen.add(thing)
            module = sys.modules.get(thing.__module__)
            nodes = _nodes_of(thing, source.syntax_tree(module))
            yield from self._with_what_they_name(nodes, module, seen)
            for base in filter(self.is_own, getattr(thing, "__bases__", ())):
                yield from self._of(base, seen)

    def name_of(self, thing: Callable[..., object]) -> str:
        """Returns the name of a class or a function, with a digest if it is the user's own."""
        if not self.is_own(thing):
            return thing.__name__
        if thing not in self._digests:
            told = repr([*self._of(thing, set())]).encode()
            self._digests[thing] = hashlib.sha256(told).hexdigest()[:_DIGITS]
        return f"{thing.__name__} ({self._digests[thing]})"
