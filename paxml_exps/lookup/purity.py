"""Showing, from its syntax, that an imported module depends only on what can be listed.

Every name that it takes from elsewhere is followed to the object, so an alias hides nothing. What
is not on the allow-list counts as unknown, however harmless.
"""

import ast
import builtins
import dataclasses
import importlib.util
import os
import sys
import types
from collections.abc import Callable, Iterator, Set

from paxml_exps.catalog import source
from paxml_exps.lookup import allow_list

_MISSING = object()
_READING_MODES = ("r", "rb", "rt")
_PLAIN_HOMES = ("builtins", "types", "typing", "_functools")  # of constants and type aliases


@dataclasses.dataclass(frozen=True)
class Dependencies:
    variables: frozenset[str]  # of the environment
    unproven: str | None  # the first use of something that may read more, with its place


class _Scan:
    def __init__(
        self, module: types.ModuleType, tree: ast.Module, is_own: Callable[[types.ModuleType], bool]
    ) -> None:
        self._module, self._is_own = module, is_own
        self._nodes = list(ast.walk(tree))
        self._parents = {c: node for node in self._nodes for c in ast.iter_child_nodes(node)}
        self._imported: dict[str, list[list[str]]] = {}  # a name's paths, one for each import
        self._defined = {n.name for n in self._nodes if isinstance(n, ast.FunctionDef)}
        self._bound = self._defined | {n.arg for n in self._nodes if isinstance(n, ast.arg)}
        self._bound |= {
            n.id for n in self._nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)
        }
        self.variables: set[str] = set()

    def unproven(self) -> Iterator[ast.stmt | ast.expr]:
        for node in self._nodes:
            if isinstance(node, ast.Import | ast.ImportFrom) and not self._import_is_safe(node):
                yield node
        for node in self._nodes:
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                start: ast.expr = node
            elif isinstance(node, ast.Attribute) and not isinstance(
                node.value, ast.Name | ast.Attribute
            ):
                start = node.value
            else:
                continue
            chain = [start]
            while isinstance(parent := self._parents[chain[-1]], ast.Attribute):
                chain.append(parent)
            if not self._chain_is_safe(chain):
                yield chain[-1]

    def _import_is_safe(self, node: ast.Import | ast.ImportFrom) -> bool:
        source = []
        if isinstance(node, ast.ImportFrom):
            written = "." * node.level + (node.module or "")
            try:
                source = importlib.util.resolve_name(written, self._module.__package__).split(".")
            except ImportError:
                return False
        verdicts = []
        for alias in node.names:
            path = source + alias.name.split(".")
            bound = path if source or alias.asname else path[:1]
            self._imported.setdefault(alias.asname or bound[-1], []).append(bound)
            verdicts.append(self._may_import(path))
        return all(verdicts)

    def _may_import(self, path: list[str]) -> bool:
        if path[-1] == "*":  # which would bring in objects that nothing has judged
            module = sys.modules.get(".".join(path[:-1]))
            return module is not None and self._is_own(module)
        owner, name, found, _ = _follow(sys.modules.get(path[0], _MISSING), path[1:])
        if isinstance(found, types.ModuleType):
            return self._is_own(found) or allow_list.leads_to_any(found.__name__)
        is_judged_in_use = found is os.environ or found is os.getenv
        return is_judged_in_use or self._member_is_safe(owner, name, found)

    def _member_is_safe(self, owner: types.ModuleType | None, name: str, found: object) -> bool:
        if owner is None or found is _MISSING:
            return False
        if self._is_own(owner) or f"{owner.__name__}.{name}" in allow_list.MEMBERS:
            return True
        home = getattr(found, "__module__", None) or type(found).__module__
        is_from_there = allow_list.covers(home) or home in _PLAIN_HOMES
        return allow_list.covers(owner.__name__) and is_from_there

    def _chain_is_safe(self, chain: list[ast.expr]) -> bool:
        """`chain` is an expression and the attributes taken from it: a, a.b, a.b.c."""
        names = [node.attr for node in chain[1:] if isinstance(node, ast.Attribute)]
        if any(name.startswith("__") and name not in allow_list.SPECIAL_NAMES for name in names):
            return False
        if not isinstance(root := chain[0], ast.Name):
            return self._call_is_safe(chain[-1])
        if root.id in self._imported:
            return all(
                self._use_is_safe(sys.modules.get(path[0], _MISSING), path[1:] + names, chain[-1])
                for path in self._imported[root.id]
            )
        if root.id in vars(self._module):
            return self._use_is_safe(self._module, [root.id, *names], chain[-1])
        return self._builtin_is_safe(root) and self._call_is_safe(chain[-1])

    def _builtin_is_safe(self, node: ast.Name) -> bool:
        found, call = vars(builtins).get(node.id, _MISSING), self._call_of(node)
        if found is _MISSING or (node.id in self._bound and call is None):
            return True  # a local name
        if node.id == "open" and call:
            modes = [*call.args[1:2], *(k.value for k in call.keywords if k.arg in ("mode", None))]
            return all(getattr(mode, "value", None) in _READING_MODES for mode in modes)
        is_exception = isinstance(found, type) and issubclass(found, BaseException)
        return is_exception or node.id in allow_list.BUILTINS

    def _use_is_safe(self, start: object, path: list[str], use: ast.expr) -> bool:
        owner, name, found, rest = _follow(start, path)
        if found is os.environ or found is os.getenv:
            return self._names_a_variable(use, rest, is_function=found is os.getenv)
        if isinstance(found, types.ModuleType):  # as a value, so any member may be taken from it
            return allow_list.covers(found.__name__)
        if not self._member_is_safe(owner, name, found):
            return False
        if rest and owner and not (self._is_own(owner) or allow_list.covers(owner.__name__)):
            return rest[-1] in allow_list.METHODS  # even uncalled, as in map(Path.exists, ...)
        is_nested_class = len(rest) == 1 and rest[0][0].isupper()  # or like WeightInit.Gaussian
        home = getattr(found, "__module__", "") if isinstance(found, type) else ""
        if is_nested_class and home.startswith("praxis."):
            return True
        return not rest or self._call_is_safe(use)

    def _names_a_variable(self, use: ast.expr, rest: list[str], *, is_function: bool) -> bool:
        parent, call = self._parents[use], self._call_of(use)
        key = None
        if call and call.args and rest in ([[]] if is_function else [["get"], ["setdefault"]]):
            key = call.args[0]
        elif isinstance(parent, ast.Subscript) and not rest:
            key = parent.slice
        elif isinstance(parent, ast.Compare) and not rest:
            key = parent.left if isinstance(parent.ops[0], ast.In | ast.NotIn) else None
        if not isinstance(key, ast.Constant):
            return False
        self.variables.add(str(key.value))
        return True

    def _call_of(self, node: ast.expr) -> ast.Call | None:
        parent = self._parents[node]
        return parent if isinstance(parent, ast.Call) and parent.func is node else None

    def _call_is_safe(self, node: ast.expr) -> bool:
        if not isinstance(node, ast.Attribute) or self._call_of(node) is None:
            return True
        known = (allow_list.METHODS, allow_list.SPECIAL_NAMES)
        return any(node.attr in names for names in known) or self._is_users_method(node)

    def _is_users_method(self, node: ast.Attribute) -> bool:
        """Tells whether it calls a user's method on an object of one of this module's classes."""
        classes = (member for member in vars(self._module).values() if isinstance(member, type))
        is_inherited = any(
            node.attr in vars(base) and self._is_own(sys.modules.get(base.__module__, builtins))
            for cls in classes
            for base in cls.__mro__
        )
        is_on_self = ast.unparse(node.value) in ("self", "cls", "super()")
        return is_on_self and (is_inherited or node.attr in self._defined)


def _follow(
    start: object, path: list[str]
) -> tuple[types.ModuleType | None, str, object, list[str]]:
    """Goes through modules: the last one, the name taken from it, that object, and what is left."""
    owner, name, found, rest = None, "", start, list(path)
    while rest and isinstance(found, types.ModuleType):
        owner, name = found, rest.pop(0)
        found = vars(owner).get(name, sys.modules.get(f"{owner.__name__}.{name}", _MISSING))
    return owner, name, found, rest


def dependencies(module: types.ModuleType, packages: Set[str] = frozenset()) -> Dependencies:
    """The user's modules are each judged by themselves. `packages` are theirs, though installed."""
    if not str(module.__file__).endswith(".py"):
        return Dependencies(frozenset(), f"{module.__file__}, which has no source")
    scan = _Scan(module, source.syntax_tree(module), lambda other: source.is_own(other, packages))
    place = None
    if first := min(scan.unproven(), key=lambda node: node.lineno, default=None):
        place = f"`{ast.unparse(first)[:80]}` ({module.__file__}, line {first.lineno})"
    return Dependencies(frozenset(scan.variables), place)
