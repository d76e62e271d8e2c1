"""The train steps that others have timed on TPUs, each as the nearest experiment of ours.

They are all the runs in bfloat16 of the sources below whose model `plan` can describe, which leaves
out DeepSeek-V3 and Gemma 4. A group is one model on one generation of chips. The groups of quality
A are sorted by generation and model, and take turns: the first sets constants, the second tests
them, and so on. All runs of quality B and C set constants.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from paxml_exps.planning import timing
from paxml_exps.planning.hardware import Target, parse_target
from paxml_exps.planning.program import Blocks, Program
from paxml_exps.planning.rates import FITTED, Fit
from paxml_exps.planning.shares import QKV
from paxml_exps.planning.workload import Workload, workload_of

from .evidence import Case


@dataclasses.dataclass(frozen=True)
class Run:
    """One published measurement, and the program that it was made with.

    Attributes:
        quality: A has a step time and the whole configuration. B has a utilisation, and settings
            that are partly reconstructed. C has settings that are guessed, or is read off a chart.
        measured: The seconds of a step for quality A, and otherwise the MFU as PaLM counts it.
        layout: Fields of its StepChoices that differ from those of `case`.
    """

    model: str
    quality: str
    measured: float
    case: Case
    program: Program | None = None  # None: ours
    layout: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def where(self) -> Target:
        return self.case.where

    @property
    def group(self) -> tuple[str, str]:
        return self.where.chip.name, self.model

    @functools.cached_property
    def work(self) -> Workload:
        work = workload_of(self.case.spec)
        layout = dataclasses.replace(work.layout, **self.layout)
        return dataclasses.replace(work, layout=layout, keeps_precision=False)

    @functools.cached_property
    def seconds(self) -> float:
        if self.quality == "A":
            return self.measured
        flops = self.work.batch * self.work.seq_len * self.work.flops_per_token
        return flops / (self.measured * self.where.chips * self.where.chip.flops)

    def estimate(self, fit: Fit = FITTED) -> float:
        return sum(timing.step_parts(self.work, self.where, fit, self.program).values())

    def error(self, fit: Fit = FITTED) -> float:
        return self.estimate(fit) / self.seconds - 1


def _sized(layers: int, width: int, hidden: int, heads: int, **more: Any) -> dict[str, Any]:
    sizes = {"NUM_LAYERS": layers, "MODEL_DIMS": width, "HIDDEN_DIMS": hidden, "NUM_HEADS": heads}
    return sizes | more


def _plain(layers: int, width: int, hidden: int, heads: int) -> tuple[str, dict[str, Any]]:
    """MaxText's own models, which are tied, have no gate, and have heads of 256."""
    shared = {"USE_GATED_ACTIVATION": False, "SEPARATE_EMBEDDING": False, "VOCAB_SIZE": 32_768}
    return "Llama31_8B", _sized(
        layers, width, hidden, heads, NUM_KV_HEADS=heads, DIMS_PER_HEAD=256, **shared
    )


_MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "Gemma 3 12B": ("Gemma3_1B", _sized(48, 3840, 15_360, 16, NUM_KV_HEADS=8, SLIDING_WINDOW=1024)),
    "GPT-3 175B": ("C4SpmdGpt3V5p1024", {"VOCAB_SIZE": 50_304}),
    "Llama 3.1 405B": ("Llama31_405B", {}),
    "Llama 3.1 70B": ("Llama31_70B", {}),
    "Llama 3.1 8B": ("Llama31_8B", {}),
    "Mistral 7B": ("Llama31_8B", {"VOCAB_SIZE": 32_000}),
    "Mixtral 8x7B": ("Mixtral8x7B", {}),
    "Qwen3 235B-A22B": ("Qwen3Moe30B", _sized(94, 4096, 1536, 64)),
    "MaxText 16B": _plain(32, 5120, 32_768, 32),
    "MaxText 22B": _plain(48, 6144, 24_576, 24),
    "MaxText 32B": _plain(32, 10_240, 32_768, 32),
    "MaxText 52B": _plain(32, 12_288, 49_152, 32),
    "MaxText 64B": _plain(64, 10_240, 32_768, 32),
    "MaxText 128B": _plain(64, 10_240, 65_536, 64),
    "MaxText 256B": _plain(64, 20_480, 65_536, 64),
    "MaxText 512B": _plain(128, 20_480, 65_536, 64),
    "MaxText 1024B": _plain(128, 20_480, 131_072, 128),
}


@dataclasses.dataclass(frozen=True)
class _Recipe:
    """MaxText's settings for a model. The data axis takes the devices that the others leave."""

    model: str
    quality: str
    length: int
    program: Program
    offloaded: frozenset[str] = frozenset()
    kept: frozenset[str] = frozenset()
    attention: str = "flash"
    mdl: int = 1
    sequence: int = 1
    across_slices: str = "replica"
    loss_chunk: int | None = None
    one_hot_lookup: bool = True  # its `use_iota_embed`

    def on(self, target: str, batch: float, measured: float, slices: int = 1) -> Run:
        experiment, shape = _MODELS[self.model]
        data = parse_target(target).devices // (self.mdl * self.sequence)
        overrides = shape | {
            "ICI_MESH_SHAPE": {"data": data, "sequence": self.sequence, "mdl": self.mdl},
            "DCN_MESH_SHAPE": {self.across_slices: slices},
            "PERCORE_BATCH_SIZE": batch,
            "GRADIENT_ACCUMULATION_STEPS": 1,
            "MAX_SEQ_LEN": self.length,
            "ATTENTION": self.attention,
            "CHECKPOINT_POLICY": "SAVE_NOTHING",
            "OFFLOAD_ACTIVATIONS": None,
            "LOSS_CHUNK_TOKENS": self.loss_chunk,
        }
        case = Case(experiment, target, slices, overrides)
        layout = {"offloaded": self.offloaded, "also_kept": self.kept, "scanned": True}
        layout["one_hot_lookup"] = self.one_hot_lookup
        return Run(self.model, self.quality, measured, case, self.program, layout)


_INPUT, _CONTEXT, _OUT, _DOWN = (frozenset({name}) for name in ("input", "context", "out", "down"))
_OF_2023 = Program(blocks=Blocks(512, is_fused=False))


def _recipes() -> Iterator[Run]:
    """From AI-Hypercomputer/tpu-recipes at c8cfe2f, and the MaxText configs that it names.

    Continuation fusion or a SparseCore hides their gathers, and a SparseCore their gradients' sums.
    On v6e, only those with the flags of LAYOUT_FOR_ALL_REDUCE_SCATTER scatter their gradients.
    """
    two_kernels = Blocks(2048, is_fused=False)
    early = Program(scatters_gradients=False, blocks=Blocks(1024, is_fused=False))
    tuned = Program(blocks=Blocks(2048, is_fused=True))
    sparse_core = dataclasses.replace(tuned, hides_gradients=True)

    yield _Recipe("GPT-3 175B", "A", 2048, early, one_hot_lookup=False).on("v6e-256", 3, 17.182)
    no_flags = dataclasses.replace(early, hides_gathers=False)
    recipe = _Recipe("Gemma 3 12B", "A", 32_768, no_flags, loss_chunk=2048)
    for slices, seconds in {1: 7.318, 2: 7.793, 4: 8.39}.items():
        yield recipe.on("v6e-256", 1, seconds, slices)
    recipe = _Recipe("Llama 3.1 405B", "A", 8192, early, _INPUT, across_slices="data")
    yield recipe.on("v6e-256", 1, 54.803, slices=2)
    recipe = _Recipe("Llama 3.1 70B", "A", 8192, tuned, _INPUT | QKV)
    for chips, batch, seconds in ((32, 2, 17.79), (64, 2, 18.688), (256, 5, 42.656)):
        yield recipe.on(f"v6e-{chips}", batch, seconds)
    recipe = _Recipe("Llama 3.1 8B", "A", 8192, sparse_core, _INPUT | QKV | _OUT)
    for chips, batch, seconds in ((16, 3, 3.393), (32, 3, 3.495), (128, 4, 4.602), (256, 4, 4.546)):
        yield recipe.on(f"v6e-{chips}", batch, seconds)
    yield dataclasses.replace(recipe, model="Mistral 7B").on("v6e-8", 6, 6.32)
    # It pads each expert to 1.25 times the mean load and drops the rest, which we never do.
    recipe = _Recipe("Mixtral 8x7B", "A", 4096, dataclasses.replace(early, blocks=two_kernels))
    yield dataclasses.replace(recipe, offloaded=_INPUT | QKV | _OUT).on("v6e-256", 12, 13.484)

    recipe = _Recipe("Llama 3.1 405B", "A", 8192, Program(blocks=two_kernels), _CONTEXT | _DOWN)
    yield dataclasses.replace(recipe, loss_chunk=4096).on("v5p-1024", 2, 131.474)

    kept = frozenset({"key", "value"})
    recipe = _Recipe("Llama 3.1 405B", "A", 8192, sparse_core, _INPUT | _DOWN, kept)
    yield dataclasses.replace(recipe, loss_chunk=6144).on("tpu7x-512", 3, 98.34)
    recipe = _Recipe("Llama 3.1 70B", "A", 8192, sparse_core, kept=QKV | _CONTEXT)
    yield recipe.on("tpu7x-128", 2, 12.2)
    recipe = dataclasses.replace(recipe, length=131_072, sequence=8, loss_chunk=4096)
    yield recipe.on("tpu7x-512", 0.125, 34.02)
    program = dataclasses.replace(sparse_core, blocks=Blocks(1024, is_fused=True))
    yield _Recipe("Qwen3 235B-A22B", "A", 4096, program, _INPUT).on("tpu7x-512", 16, 30.87)


def _tables() -> Iterator[Run]:
    """From the READMEs in MaxText/configs at 76bd53b0f, with its settings of December 2023."""
    for size, mdl, batch, by_slices in (
        (16, 1, 6, {1: 0.611, 2: 0.5937, 8: 0.5827}),
        (32, 1, 4, {1: 0.6686, 2: 0.6481, 8: 0.6367}),
        (64, 1, 2, {1: 0.599, 2: 0.5666, 8: 0.5496}),
        (128, 16, 1, {1: 0.5606, 2: 0.5582, 8: 0.5293}),
    ):
        recipe = _Recipe(f"MaxText {size}B", "B", 2048, _OF_2023, attention="plain", mdl=mdl)
        yield from (recipe.on("v5e-256", batch, mfu, n) for n, mfu in by_slices.items())
    minimal = QKV | {"out", "up"}
    for size, cores, mdl, batch, kept, by_slices in (
        (32, 128, 4, 8, minimal, {1: 0.7147, 2: 0.6943}),
        (64, 128, 4, 4, minimal, {1: 0.7031, 2: 0.6726}),
        (128, 256, 8, 2, minimal, {1: 0.6868, 2: 0.6634}),
        (128, 512, 8, 2, minimal, {1: 0.6883, 2: 0.5966}),
        (256, 1024, 8, 2, minimal, {1: 0.6709, 2: 0.6299}),
        (512, 1024, 16, 2, frozenset[str](), {1: 0.6399, 2: 0.6145}),
        (1024, 2048, 16, 2, frozenset[str](), {1: 0.5535, 2: 0.5155}),
        (1024, 4096, 16, 2, frozenset[str](), {1: 0.648, 2: 0.6083}),
    ):
        recipe = _Recipe(f"MaxText {size}B", "B", 2048, _OF_2023, kept=kept, mdl=mdl)
        yield from (recipe.on(f"v5p-{cores}", batch, mfu, n) for n, mfu in by_slices.items())
    for size, cores, batch, by_slices in (
        (22, 128, 16, {1: 0.567, 2: 0.552, 4: 0.543, 8: 0.532}),
        (52, 384, 10, {1: 0.56, 2: 0.589}),
    ):
        recipe = _Recipe(f"MaxText {size}B", "C", 1024, _OF_2023, attention="plain")
        yield from (recipe.on(f"v4-{cores}", batch, mfu, n) for n, mfu in by_slices.items())


# Read off the chart in Pax's README, to about half a point, and matched by size and chip count.
PAX = (
    Run("Pax 16B", "C", 0.423, Case("C4Spmd16BAdam32Replicas", "v4-64")),
    Run("Pax 128B", "C", 0.485, Case("LmCloudSpmd128B", "v4-512")),
    Run("Pax 1024B", "C", 0.535, Case("LmCloudSpmd1024B", "v4-4096")),
)


@dataclasses.dataclass(frozen=True)
class Schedule(Run):
    """`measured` is the sum of the TPU compiler's own cycles, which kernels and transfers lack.

    These say how a step divides between its products and the rest, which its total cannot.
    """

    def estimate(self, fit: Fit = FITTED) -> float:
        no_kernels = dataclasses.replace(fit, attention=math.inf)
        parts = timing.step_parts(self.work, self.where, no_kernels, self.program)
        return sum(parts[name] for name in ("compute", "attention", "recompute", "update"))


_TIMED = sorted(_recipes(), key=lambda run: run.group)
_TESTING = sorted({run.group for run in _TIMED})[1::2]
HELD_OUT = tuple(run for run in _TIMED if run.group in _TESTING)
_LLAMA = next(run for run in _TIMED if run.case.target == "v6e-16")
# With libtpu 0.0.42.1, but 0.0.51 for MaxText's program, and on v6e without windowed products.
SCHEDULES = (
    Schedule(PAX[0].model, "A", 12.7, PAX[0].case),
    Schedule(_LLAMA.model, "A", 2.59, _LLAMA.case, _LLAMA.program, _LLAMA.layout),
    Schedule(_LLAMA.model, "A", 2.27, _LLAMA.case, _OF_2023, {"loss_chunk": 2048}),
)
CALIBRATION = (*(run for run in _TIMED if run.group not in _TESTING), *_tables(), *PAX)
