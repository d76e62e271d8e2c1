"""Utilisations that others have measured on TPUs, and the experiments that stand for them."""

import dataclasses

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


def _like_maxtext(target: str, mesh: list[int], batch: int, remat: str, **size: int) -> Case:
    layout = {"ICI_MESH_SHAPE": mesh, "PERCORE_BATCH_SIZE": batch, "CHECKPOINT_POLICY": remat}
    settings = {"MAX_SEQ_LEN": 2048, "ATTENTION": "flash", **layout, **size}
    return Case("LmCloudSpmd32B", target, overrides=settings)


_22B = {"NUM_LAYERS": 48, "MODEL_DIMS": 6144, "HIDDEN_DIMS": 4 * 6144}
# From MaxText's README. Pax's models of the same size stand in for its own.
MAXTEXT = (
    Published(
        "22B, FSDP, 13 a chip, full remat",
        0.567,
        _like_maxtext("v4-128", [1, 64, 1], 13, "SAVE_NOTHING", **_22B),
    ),
    Published(
        "32B, FSDP, 4 a chip, full remat",
        0.669,
        _like_maxtext("v5e-256", [1, 256, 1], 4, "SAVE_NOTHING"),
    ),
    Published(
        "32B, tensor 4, 6 a chip, minimal remat",
        0.715,
        _like_maxtext("v5p-128", [1, 16, 4], 6, "SAVE_DOT_WITH_NO_BATCH_DIM"),
    ),
)
