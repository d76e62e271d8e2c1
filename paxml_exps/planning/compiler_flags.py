"""The options that the TPU's compiler gets, in a run and in `compile` alike.

Two kinds that other trainers set are left out on purpose. Continuation fusion
(`xla_tpu_enable_async_collective_fusion`) may give wrong results or hang, so libtpu 0.0.51 refuses
it off v5e. AXLearn turned off SparseCore's all-reduce and reduce-scatter after wrong losses.

Values are strings, which is how AXLearn and MaxText pass them to the compiler.
"""

import dataclasses
import enum
import os
import re
from collections.abc import Mapping

from paxml_exps.catalog.attributes.run import SPLIT_GENERATOR
from paxml_exps.catalog.shape import has_experts
from paxml_exps.catalog.spec import Spec
from paxml_exps.planning.hardware import Target

VARIABLE = "LIBTPU_INIT_ARGS"
GENERATOR_FLAG = f"--{SPLIT_GENERATOR}=true"
_FLAG = re.compile(r"(?<!\S)--?(no)?(xla_\w+)(?:(?:=|\s+(?=[^-\s]))(\S*))?")

_AXLEARN = "AXLearn's common/compiler_options.py"
_BOTH = f"{_AXLEARN}, and MaxText's benchmarks/xla_flags_library.py"
_RECIPES = f"{_AXLEARN}, and MaxText's recipes in AI-Hypercomputer/tpu-recipes"


class When(enum.Enum):
    """What must be true of a run for a rule to hold."""

    ALWAYS = enum.auto()
    SEVERAL_SLICES = enum.auto()
    EXPERTS = enum.auto()
    OFFLOAD = enum.auto()


@dataclasses.dataclass(frozen=True)
class Rule:
    """Options that serve one purpose. A rule without `generations` holds on every TPU."""

    options: Mapping[str, str]
    reason: str
    source: str
    generations: tuple[str, ...] = ()
    when: When = When.ALWAYS


# A later rule replaces the value that an earlier one gave.
RULES = (
    Rule(
        {SPLIT_GENERATOR: "true"},
        "Otherwise every device draws the whole of each random array, and keeps only its part.",
        _AXLEARN,
    ),
    Rule(
        {
            "xla_tpu_enable_data_parallel_all_reduce_opt": "true",
            "xla_tpu_data_parallel_opt_different_sized_ops": "true",
        },
        "One layer's gradients cross between the slices while the next layer's are computed.",
        _BOTH,
        when=When.SEVERAL_SLICES,
    ),
    Rule(
        {"xla_enable_async_all_gather": "true"},
        "Weights are gathered while the device computes.",
        _BOTH,
        ("v4", "v5p"),
    ),
    Rule(
        {"xla_enable_async_collective_permute": "true"},
        "Arrays pass to a neighbour while the device computes.",
        _BOTH,
        ("v5p",),
    ),
    Rule(
        {"xla_jf_spmd_threshold_for_windowed_einsum_mib": "1000000"},
        "Otherwise each weight's gather becomes a loop of thin products that reread their output.",
        _BOTH,
        ("v6e",),
    ),
    Rule(
        {"xla_tpu_scoped_vmem_limit_kib": "98304"},
        "An operation may use 96 MiB of the chip's fast memory, and so works on larger tiles.",
        _BOTH,
        ("v6e",),
    ),
    Rule(
        {"xla_tpu_scoped_vmem_limit_kib": "81920"},
        "With experts, more of the fast memory is left to fetch the next operation's inputs.",
        "MaxText's benchmarks/xla_flags_library.py",
        ("v6e",),
        When.EXPERTS,
    ),
    Rule(
        {
            "xla_tpu_enable_all_experimental_scheduler_features": "true",
            "xla_tpu_enable_scheduler_memory_pressure_tracking": "true",
            "xla_tpu_host_transfer_overlap_limit": "24",
            "xla_max_concurrent_host_send_recv": "100",
            "xla_latency_hiding_scheduler_rerun": "2",
        },
        "Many copies to and from the host run beside the computation. The scheduler watches the "
        "memory that they hold, and tries again if they do not fit.",
        f"{_BOTH}. Only MaxText's recipes set them on v5p and tpu7x",
        ("v5p", "v6e", "tpu7x"),
        When.OFFLOAD,
    ),
    Rule(
        {"xla_tpu_scoped_vmem_limit_kib": "65472"},
        "An operation may use nearly all 64 MiB of the fast memory.",
        f"{_RECIPES}, which mostly have 65536. TorchTitan's TPU recipes give 65472 as the most "
        "that is accepted",
        ("tpu7x",),
    ),
    Rule(
        {"xla_tpu_use_single_sparse_core_for_all_gather_offload": "true"},
        "A gather takes only one of a device's SparseCores, and leaves the other one free.",
        _RECIPES,
        ("tpu7x",),
    ),
)


def flags_in(environment: Mapping[str, str]) -> dict[str, str]:
    """The compiler's options among the flags that libtpu reads as it loads."""
    found = (flag.groups() for flag in _FLAG.finditer(environment.get(VARIABLE, "")))
    return {
        name: "false" if negated else "true" if value is None else value
        for negated, name, value in found
    }


def libtpu_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """What to add to an environment before libtpu loads. Its own flags stay, and win.

    The flag for random numbers goes here wherever it can, since a large model cannot start without
    it, and this way also reaches the programs that take no options.
    """
    ours = "" if SPLIT_GENERATOR in flags_in(environment) else GENERATOR_FLAG
    return {VARIABLE: f"{ours} {environment.get(VARIABLE, '')}".strip()}


def _spelled(name: str, value: object) -> str:
    """The TPU's own options are written true and false. XLA's general ones take True and False."""
    is_for_tpu = name.startswith("xla_tpu_") or any(name in rule.options for rule in RULES)
    return str(value).lower() if is_for_tpu and isinstance(value, bool) else str(value)


def options_on(generation: str | None, slices: int, spec: Spec) -> dict[str, str]:
    """As `options_for`. A `generation` of None stands for a TPU that we have no facts about."""
    attributes = spec.attributes
    holds = {
        When.ALWAYS: True,
        When.SEVERAL_SLICES: slices > 1,
        When.EXPERTS: has_experts(spec),
        When.OFFLOAD: bool(attributes.get("OFFLOAD_ACTIVATIONS")),
    }
    options = dict[str, object]()
    for rule in RULES:
        if holds[rule.when] and (not rule.generations or generation in rule.generations):
            options.update(rule.options)
    options.update(attributes.get("TPU_COMPILER_OPTIONS") or {})
    given = flags_in(os.environ)
    return {
        name: _spelled(name, value)
        for name, value in sorted(options.items())
        if value is not None and name not in given
    }


def options_for(target: Target, spec: Spec) -> dict[str, str]:
    """The `compiler_options` of an experiment's programs on that target.

    TPU_COMPILER_OPTIONS changes ours. An option that LIBTPU_INIT_ARGS names is left out, so that
    the value there counts.
    """
    return options_on(target.chip.name, target.slices, spec)
