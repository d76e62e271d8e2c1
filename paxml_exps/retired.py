"""Released functions that nothing here calls any more, on top of what replaced them."""

import contextlib
import math
import types
from collections.abc import Iterable, Iterator
from typing import Any

from paxml_exps.catalog import optimizers
from paxml_exps.catalog.attributes import Attributes, data, model, optimizer, run
from paxml_exps.catalog.shape import Shape, Sides


def num_heads(experiment: Attributes) -> int:
    return Shape.of(experiment).heads


def key_width(experiment: Attributes) -> int:
    return (shape := Shape.of(experiment)).kv_heads * shape.head_width


def layer_matrices(a: Attributes) -> list[Sides]:
    return [matrix.sides for matrix in Shape.of(a).layer_matrices]


def matrices(a: Attributes) -> list[Sides]:
    return [matrix.sides for matrix in Shape.of(a).matrices for _ in range(matrix.copies)]


def weights_in(some: Iterable[Sides]) -> int:
    return sum(map(math.prod, some))


def training_flops_per_token(
    *,
    layers: int,
    width: int,
    hidden: int,
    gated: bool,
    vocab: int,
    seq_len: int,
    keys: int | None = None,
) -> int:
    sizes = layers, width, hidden, width, keys or width, vocab, seq_len  # with heads of width 1
    return Shape(*sizes, 0, "", True, False, gated=gated).flops_per_token(seq_len)


def optimizer_cost(a: Attributes) -> optimizers.OptimizerCost:
    return optimizers.cost_of(a, Shape.of(a)) if optimizers.optimizer_of(a) else optimizers.ADAM


def tokenizer_findings(entry: Any) -> Iterator[Any]:
    """A tokenizer.json with raw data was an error, and now makes a store."""
    return iter(())


@contextlib.contextmanager
def displayed(entry: Any, job_dir: str) -> Iterator[tuple[Any, Any]]:
    from paxml_exps.api.session import logged
    from paxml_exps.cli.progress import Display

    with Display() as display, logged(entry, job_dir) as capture:
        yield capture, display


def run_search(entry: Any, _: Any, target: Any, **options: Any) -> None:
    from paxml_exps.cli.plan import search_and_print

    search_and_print(entry, target.name, target.slices, **options)


def _groups(module: types.ModuleType) -> dict[str, dict[str, tuple[Any, str]]]:
    classes = (cls for cls in Attributes.__bases__ if cls.__module__ == module.__name__)
    return {
        cls.__doc__ or "": {
            n: (vars(cls)[n].type, vars(cls)[n].meaning) for n in cls.__annotations__
        }
        for cls in classes
    }


MODEL_GROUPS, DATA_GROUPS, OPTIMIZER_GROUPS, RUN_GROUPS = map(
    _groups, (model, data, optimizer, run)
)
