"""Utilisations and step times that others have measured on TPUs, as our experiments."""

import dataclasses

from paxml_exps.planning.hardware import parse_target

from .evidence import Case


@dataclasses.dataclass(frozen=True)
class Published:
    label: str
    mfu: float  # by PaLM's convention, so it is held against `Estimate.mfu_palm`
    case: Case


# Read off the chart in Pax's README, to about half a point, and matched by size and chip count.
PAX = (
    Published("C4Spmd16BAdam32Replicas", 0.423, Case("C4Spmd16BAdam32Replicas", "v4-64")),
    Published("LmCloudSpmd128B", 0.485, Case("LmCloudSpmd128B", "v4-512")),
    Published("LmCloudSpmd1024B", 0.535, Case("LmCloudSpmd1024B", "v4-4096")),
)


def _like_maxtext(target: str, mesh: list[int], batch: int, remat: str, **size: object) -> Case:
    layout = {"ICI_MESH_SHAPE": mesh, "PERCORE_BATCH_SIZE": batch, "CHECKPOINT_POLICY": remat}
    settings = {"MAX_SEQ_LEN": 2048, "ATTENTION": "flash", **layout, **size}
    return Case("LmCloudSpmd32B", target, overrides=settings)


_22B = {"NUM_LAYERS": 48, "MODEL_DIMS": 6144, "HIDDEN_DIMS": 4 * 6144}
_BEFORE_FLASH = {"MAX_SEQ_LEN": 1024, "ATTENTION": "plain"}
# From MaxText's READMEs, with the settings of its configs at the time. Pax's models of the same
# size stand in for its own.
MAXTEXT = (
    Published(
        "22B, FSDP, 16 x 1,024 tokens a chip, plain attention, full remat",
        0.567,
        _like_maxtext("v4-128", [1, 64, 1], 16, "SAVE_NOTHING", **_22B, **_BEFORE_FLASH),
    ),
    Published(
        "32B, FSDP, 4 x 2,048 tokens a chip, full remat",
        0.669,
        _like_maxtext("v5e-256", [1, 256, 1], 4, "SAVE_NOTHING"),
    ),
    Published(
        "32B, tensor 4, 8 x 2,048 tokens a chip, minimal remat",
        0.715,
        _like_maxtext("v5p-128", [1, 16, 4], 8, "SAVE_DOT_WITH_NO_BATCH_DIM"),
    ),
)


@dataclasses.dataclass(frozen=True)
class Timed:
    """One logged step of MaxText, with its weights sharded over each slice."""

    experiment: str
    target: str
    batch: float  # for each device
    length: int
    policy: str  # ours that is nearest to its own
    seconds: float
    slices: int = 1
    sequence: int = 1

    @property
    def case(self) -> Case:
        data = parse_target(self.target).devices // self.sequence
        overrides = {
            "ICI_MESH_SHAPE": {"data": data, "sequence": self.sequence},
            "DCN_MESH_SHAPE": {"replica": self.slices},
            "PERCORE_BATCH_SIZE": self.batch,
            "GRADIENT_ACCUMULATION_STEPS": 1,
            "MAX_SEQ_LEN": self.length,
            "ATTENTION": "flash",
            "CHECKPOINT_POLICY": self.policy,
        }
        return Case(self.experiment, self.target, self.slices, overrides)

    def error(self) -> float:
        return self.case.estimate().step_seconds / self.seconds - 1


# Every run in bfloat16, of a model that is registered here, for which the repository
# AI-Hypercomputer/tpu-recipes (commit c8cfe2f) gives a step time and the whole configuration.
TIMED = (
    Timed("C4SpmdGpt3V5p1024", "v6e-256", 3, 2048, "SAVE_NOTHING", 17.182),
    Timed("Llama31_8B", "v6e-16", 3, 8192, "SAVE_OUT_PROJ", 3.393),
    Timed("Llama31_8B", "v6e-32", 3, 8192, "SAVE_OUT_PROJ", 3.495),
    Timed("Llama31_8B", "v6e-128", 4, 8192, "SAVE_OUT_PROJ", 4.602),
    Timed("Llama31_8B", "v6e-256", 4, 8192, "SAVE_OUT_PROJ", 4.546),
    Timed("Llama31_70B", "v6e-32", 2, 8192, "SAVE_NOTHING", 17.79),
    Timed("Llama31_70B", "v6e-64", 2, 8192, "SAVE_NOTHING", 18.688),
    Timed("Llama31_70B", "v6e-256", 5, 8192, "SAVE_NOTHING", 42.656),
    Timed("Llama31_70B", "tpu7x-128", 2, 8192, "SAVE_CONTEXT", 12.2),
    Timed("Llama31_70B", "tpu7x-512", 0.125, 131_072, "SAVE_CONTEXT", 34.02, sequence=8),
    Timed("Llama31_405B", "v6e-256", 1, 8192, "SAVE_NOTHING", 54.803, slices=2),
    Timed("Llama31_405B", "v5p-1024", 2, 8192, "SAVE_CONTEXT", 131.474),
    Timed("Llama31_405B", "tpu7x-512", 3, 8192, "SAVE_NOTHING", 98.34),
    Timed("Mixtral8x7B", "v6e-256", 12, 4096, "SAVE_OUT_PROJ", 13.484),
)
