"""The Specs of the built-in experiments, generated from the classes by `make generated`."""

import functools
import json
from collections.abc import Iterable
from pathlib import Path

from paxml_exps.catalog.spec import Spec

INDEX_FILE = Path(__file__).with_name("index.json")


def render(specs: Iterable[Spec]) -> str:
    rows = (json.dumps(spec.to_json(), separators=(",", ":")) for spec in specs)
    return "[\n" + ",\n".join(rows) + "\n]\n"


@functools.cache
def built_in() -> tuple[Spec, ...]:
    return tuple(map(Spec.from_json, json.loads(INDEX_FILE.read_text(encoding="utf-8"))))
