"""`python -m tools.generate` rewrites the index and the generated docs."""

import itertools
from pathlib import Path

from paxml import experiment_registry

from paxml_exps import params
from paxml_exps.catalog import index
from paxml_exps.catalog.attributes import ATTRIBUTES
from paxml_exps.catalog.describe import describe
from paxml_exps.catalog.terms.value_types import COUNT, MOST_DEVICES, MOST_SEQUENCES, Type

from .planning_page import planning_results

_INTRODUCTION = f"""\
# Attributes

Every attribute that the recipes read. `paxml-exps show NAME` gives those of one experiment, with
their values. `make generated` writes this page from the rows in `paxml_exps/catalog/`.

Where a row states no limit, a whole number must fit in 64 bits and any other is at most 1e38. A
mesh has at most {MOST_DEVICES:,} devices, and a global batch at most {MOST_SEQUENCES:,} sequences.
"""


def current_index() -> str:
    params.register_all()
    classes = experiment_registry.get_all().values()
    return index.render(
        describe(cls()) for module in params.MODULES for cls in classes if cls.__module__ == module
    )


def _values(type_: Type) -> str:
    return type_.description + f"; {type_.bound}" * (type_.limit < COUNT.limit)


def attribute_reference() -> str:
    lines = [_INTRODUCTION.rstrip()]
    for group, members in itertools.groupby(ATTRIBUTES.items(), lambda item: item[1].group):
        lines += ["", f"## {group}", "", "| Attribute | Meaning | Values |", "|---|---|---|"]
        lines += [f"| `{name}` | {a.meaning} | {_values(a.type)} |" for name, a in members]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    index.INDEX_FILE.write_text(current_index(), encoding="utf-8")
    Path("docs/attributes.md").write_text(attribute_reference(), encoding="utf-8")
    results = planning_results(Path("benchmarks/planning"))
    Path("docs/planning-results.md").write_text(results, encoding="utf-8")
