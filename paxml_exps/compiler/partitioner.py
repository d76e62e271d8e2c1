"""Splitting a TPU's program over its mesh with XLA's CPU back end, which has the same partitioner.

The back end partitions and simplifies, and is stopped before it meets what only a TPU can do.
"""

import dataclasses
import re
from pathlib import Path

import jax
from jaxlib import xla_client
from jaxlib.mlir import ir

from paxml_exps.compiler.dataflow import Graph
from paxml_exps.compiler.instructions import NO_LAYER, layer_of, phase_of
from paxml_exps.compiler.reports import Rematerialization
from paxml_exps.errors import ExpsError
from paxml_exps.training.tracking.log_capture import capture_log

_HOOK = "paxml_exps"
_PASSES = (
    *("spmd-partitioner", "sharding-removal"),  # a program for one device takes the second
    *("call-inliner", "flatten-call-graph", "tuple-simplifier", "cse", "dce"),
    # These call our hook. JAX 0.12 numbers the first anew each time, so it gets to the second.
    *("apply-xla-transforms", "HLO passes after scheduling"),
)
_WARNING = "Involuntary full rematerialization"


@dataclasses.dataclass(frozen=True)
class Partitioned:
    text: str  # of one device's program, in HLO
    log: str  # what the partitioner said meanwhile


def _name_the_moves(module: ir.Module) -> None:
    """Turns JAX's notes on where an array lives into moves, as the TPU compiler does first."""

    def rename(operation: ir.Operation) -> ir.WalkResult:
        attributes = operation.attributes
        is_call = operation.name == "stablehlo.custom_call"
        if is_call and "annotate_device_placement" in str(attributes["call_target_name"]):
            to_host = "_host" in str(attributes["mhlo.frontend_attributes"])
            name = "MoveToHost" if to_host else "MoveToDevice"
            attributes["call_target_name"] = ir.StringAttr.get(name)
            attributes["has_side_effect"] = ir.BoolAttr.get(False)
        return ir.WalkResult.ADVANCE

    with module.context:
        module.operation.walk(rename)


def _let_xla_warn() -> None:
    """Turns on XLA's warnings, which is how it reports rematerializations.

    XLA keeps the level when JAX's goes back.
    """
    before = jax.config.jax_logging_level
    jax.config.update("jax_logging_level", "WARNING")
    if before not in ("ERROR", "CRITICAL"):
        jax.config.update("jax_logging_level", before)


def _as_text(proto: bytes) -> str:
    options = xla_client.hlo.HloPrintOptions()
    options.print_large_constants = True  # which say what an attention kernel skips
    options.print_operand_shape = False
    return xla_client.hlo.HloModule.from_serialized_hlo_module_proto(proto).to_string(options)


def partition(lowered: jax.stages.Lowered, *, simplifies: bool = True) -> Partitioned:
    """`lowered` is for the TPU, on a mesh of CPU devices. Simplifying takes most of the time."""
    from jax.extend import xla  # which the JAX of Python 3.10 lacks

    passes = (*_PASSES, "simplification") if simplifies else _PASSES
    caught = list[bytes]()

    def catch(proto: bytes) -> None:
        caught.append(proto)
        raise InterruptedError

    _let_xla_warn()
    _name_the_moves(lowered.compiler_ir())
    for stage in xla.PipelineStage:
        xla.register_hlo_module_transformation(catch, name=_HOOK, stage=stage, platforms="cpu")
    try:
        with capture_log() as capture:
            try:
                lowered.compile({"xla_enable_hlo_passes_only": ",".join(passes)})
            except jax.errors.JaxRuntimeError as problem:
                if not caught:
                    said = str(problem).partition("\n")[0][:500]
                    raise ExpsError(f"The partitioner failed. {said}") from problem
            log = Path(capture.path).read_text(encoding="utf-8", errors="replace")
    finally:
        for stage in xla.PipelineStage:
            xla.clear_hlo_module_transformation(_HOOK, stage, platforms="cpu")
    return Partitioned(_as_text(caught[0]), log)


def _first_reader(name: str, graph: Graph) -> str:
    """An argument belongs to no layer, so this gives JAX's name for an operation that reads it."""
    pending = [
        v for v in graph.main.values if v.kind == "parameter" and v.instruction.op_name == name
    ]
    seen = set(pending)
    for value in pending:
        if layer_of(value.instruction.op_name) not in NO_LAYER:
            return value.instruction.op_name
        pending += (user for user in value.users if user not in seen)
        seen.update(value.users)
    return name


def rematerializations(log: str, graph: Graph) -> list[Rematerialization]:
    """Returns the arrays that the partitioner could reshard only by gathering all of them
    everywhere.
    """
    found = []
    for line in log.splitlines():
        if _WARNING in line:
            shape = re.search(r"%\S+ = \(?(\w+\[[\d,]*\])", line)
            name = named[1] if (named := re.search(r'op_name="([^"]*)"', line)) else ""
            name = _first_reader(name, graph) if " parameter(" in line else name
            found.append(
                Rematerialization(layer_of(name), phase_of(name), shape[1] if shape else "")
            )
    return found
