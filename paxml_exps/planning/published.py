"""Utilisations that others have measured on TPUs, and the experiments that stand for them."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class Published:
    label: str
    experiment: str
    target: str
    mfu: float
    overrides: dict[str, Any] = dataclasses.field(default_factory=dict)


# Read off the chart in Pax's README, to about half a point, and matched by size and chip count.
PAX = (
    Published("16B", "C4Spmd16BAdam32Replicas", "v4-64", 0.423),
    Published("128B", "LmCloudSpmd128B", "v4-512", 0.485),
    Published("1024B", "LmCloudSpmd1024B", "v4-4096", 0.535),
)

_LIKE_MAXTEXT = {"MAX_SEQ_LEN": 2048, "ATTENTION": "flash", "CHECKPOINT_POLICY": "SAVE_NOTHING"}
# From MaxText's README. Its models are stood in for by Pax's of the same size.
MAXTEXT = (
    Published(
        "22B, FSDP, 13 a chip, full remat",
        "LmCloudSpmd32B",
        "v4-128",
        0.567,
        _LIKE_MAXTEXT
        | {"NUM_LAYERS": 48, "MODEL_DIMS": 6144, "HIDDEN_DIMS": 24_576}
        | {"ICI_MESH_SHAPE": [1, 64, 1], "PERCORE_BATCH_SIZE": 13},
    ),
    Published(
        "32B, FSDP, 4 a chip, full remat",
        "LmCloudSpmd32B",
        "v5e-256",
        0.669,
        _LIKE_MAXTEXT | {"ICI_MESH_SHAPE": [1, 256, 1], "PERCORE_BATCH_SIZE": 4},
    ),
    Published(
        "32B, tensor 4, 6 a chip, minimal remat",
        "LmCloudSpmd32B",
        "v5p-128",
        0.715,
        _LIKE_MAXTEXT
        | {"ICI_MESH_SHAPE": [1, 16, 4], "PERCORE_BATCH_SIZE": 6}
        | {"CHECKPOINT_POLICY": "SAVE_DOT_WITH_NO_BATCH_DIM"},
    ),
)
