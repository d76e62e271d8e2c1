"""Writes the golden figures of a few layers of each family, optimizer and mesh axis.

python -m tools.program_figures [FILE [CASE...]]

They come from the partitioned train step on a v6e-8, at the models' real widths.
"""

import dataclasses
import json
import sys
from pathlib import Path

import jax

from paxml_exps.compiler import findings, lowering
from paxml_exps.compiler.reports import CompileRequest, Program
from paxml_exps.lookup.entries import Catalog
from paxml_exps.planning.compiler_flags import options_for
from paxml_exps.planning.hardware import parse_target
from paxml_exps.training.tracking.log_capture import capture_log

GOLDEN = Path(__file__).parents[1] / "tests/planning/program_figures.json"
_TARGET = "v6e-8"
_FEW = {
    "NUM_LAYERS": 2,
    "PERCORE_BATCH_SIZE": 1,
    "ICI_MESH_SHAPE": {"data": 8},
    "CHECKPOINT_POLICY": "SAVE_NOTHING",
}
# An optimizer deals the matrices of a stack out to the devices.
_STACKS: dict[str, object] = {"NUM_LAYERS": 8}
CASES: dict[str, tuple[str, dict[str, object]]] = {
    "gpt3": ("C4SpmdGpt3L16AdamOrgHP", {"ICI_MESH_SHAPE": [1, 8, 1]}),
    "llama": ("Llama32_1B", _STACKS),
    "qwen": ("Qwen3_600M", {}),
    "gemma": ("Gemma3_1B", {"WINDOW_PATTERN": "LG"}),
    "mixtral": ("Mixtral8x7B", {}),
    "muon": ("Llama32_1B", _STACKS | {"OPTIMIZER": "muon"}),
    "kron": ("Llama32_1B", _STACKS | {"OPTIMIZER": "kron"}),
    "shampoo": ("Llama32_1B", _STACKS | {"OPTIMIZER": "shampoo"}),
    "caspr": ("Llama32_1B", _STACKS | {"OPTIMIZER": "caspr"}),
    "replica and mdl": ("Llama32_1B", {"ICI_MESH_SHAPE": {"replica": 2, "data": 2, "mdl": 2}}),
    "sequence": ("Llama32_1B", {"ICI_MESH_SHAPE": {"data": 2, "sequence": 4}}),
    "expert": ("Qwen3Moe30B", {"ICI_MESH_SHAPE": {"data": 2, "expert": 4}}),
    "stage": (
        "C4SpmdPipelineGpt3SmallAdam8Replicas",
        {"NUM_STAGES": 2, "ICI_MESH_SHAPE": [2, 1, 4, 1], "MICROBATCH_SIZE": 4},
    ),
    "offload": ("Llama32_1B", _STACKS | {"OFFLOAD_ACTIVATIONS": ["input", "query"]}),
}


def _figures(name: str, overrides: dict[str, object]) -> dict[str, int]:
    entry = dataclasses.replace(Catalog().find(name), overrides=_FEW | overrides)
    checked, target = entry.examine(), parse_target(_TARGET)
    batch, options = checked.require_figures().global_batch, options_for(target, checked.spec)
    steps = lowering.steps_of(entry.load(), target, batch, jax.devices())
    job = CompileRequest(target, batch, options)
    found = findings.partitioned(steps, job, Program.TRAIN, lambda _: None)
    return {
        "HBM bytes": found.hbm_bytes,
        **{f"FLOPs in {part}": count for part, count in found.flop_parts.items()},
        **dict(sorted((f"{each.kind} bytes", each.bytes) for each in found.collectives)),
        "host bytes": sum(each.bytes for each in found.operations if each.part == "host"),
        "rematerializations": len(found.rematerializations),
        "refused kernels": len(found.kernel_refusals),
    }


def main(file: str | Path = GOLDEN, *names: str) -> None:
    with capture_log():
        findings.prepare(parse_target(_TARGET).devices)
        cases = {name: _figures(*CASES[name]) for name in names or CASES}
    text = json.dumps(cases, indent=2)
    Path(file).write_text(f"{text}\n", encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
