"""Small models of each family, whose weights follow from a seed. It needs only NumPy.

Each module here has the cases of one file of `exchange/hf/families/`, and `references/` has what
transformers gave for them under the module's name. A module defines CASES, and may define the rest:

    CASES: A config for each name, with the keys of transformers 4. What it leaves out is left to
        each side's defaults. Each model_type needs a case of that name.
    RUNS: Whether the layers are scanned, and the ATTENTION, for each comparison of a case's
        logits. A case without an entry runs once, unrolled and plain.
    IN_BFLOAT16: The cases whose loss is compared in bfloat16, each with its `--set` values.
    GAINS: Factors by a pattern of tensors' names, before those in precision_cases.py.
    LIFTED: By case, how the names end of the tensors that an export lifts to a least value of 0.
    NOT_PARAMETERS: A pattern for the tensors that the count of parameters leaves out.
    REFUSED_BY_4_51: What transformers 4.51 says of a case's export, if it refuses that.
"""

import functools
import importlib
import json
import pkgutil
import zlib
from pathlib import Path

import numpy as np

REFERENCES = Path(__file__).with_name("references")
IDS = np.random.RandomState(1).randint(0, 256, (2, 24))  # longer than every window
KEPT = np.s_[..., ::16]  # the logits that are stored

MODULES = {
    each.name: importlib.import_module(f"{__name__}.{each.name}")
    for each in pkgutil.iter_modules(__path__)
    if not each.name.startswith("_")
}
_HOMES = {case: name for name, module in MODULES.items() for case in module.CASES}


def gathered(table):
    """Returns one of the tables by case, from all modules."""
    return {k: v for module in MODULES.values() for k, v in getattr(module, table, {}).items()}


def stated_for(case, name, default):
    return getattr(MODULES[_HOMES[case]], name, default)


CASES = gathered("CASES")


def tensors_of(shapes):
    """They are far from any default, also in norms and biases, and RandomState never changes.

    The biases of gpt-oss's experts are so large that some units are clipped at 7.
    """
    return {
        name: np.float32(
            np.random.RandomState(zlib.crc32(name.encode())).normal(0, 0.3, shape)
            * (16 if name.endswith("gate_up_proj_bias") else 1)
            + ("norm" in name or "ln_" in name) / 2
        )
        for name, shape in shapes.items()
    }


@functools.cache
def saved():
    """Returns transformers 5's `configs`, `shapes` and `losses` by case, and `defaults` by type."""
    files = [json.loads(file.read_text()) for file in sorted(REFERENCES.glob("*.json"))]
    return {part: {k: v for file in files for k, v in file[part].items()} for part in files[0]}


def saved_logits(case):
    with np.load(REFERENCES / f"{_HOMES[case]}.npz") as logits:
        return logits[case]


def store(module, parts, logits):
    def lines(rows):
        each = (f"{json.dumps(k)}:{json.dumps(v, separators=(',', ':'))}" for k, v in rows.items())
        return "{\n" + ",\n".join(each) + "\n}"

    text = ",\n".join(f'"{part}":{lines(rows)}' for part, rows in parts.items())
    (REFERENCES / f"{module}.json").write_text("{" + text + "}\n")
    np.savez(REFERENCES / f"{module}.npz", **logits)
