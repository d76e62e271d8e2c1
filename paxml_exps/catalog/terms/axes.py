"""The axes that a mesh can have, and what each of them splits."""

import enum
from collections.abc import Mapping, Sequence

MeshShape = Sequence[int] | Mapping[str, int]


class Role(enum.Enum):
    """What an axis of the mesh splits."""

    STAGE = "the layers"
    BATCH = "the sequences of a batch"
    WEIGHTS = "weights along the model's width; a product gathers them"
    TENSOR = "heads, hidden units and the vocabulary; a product leaves them split"
    SEQUENCE = "the tokens of a sequence"
    EXPERTS = "the experts of a layer"


ROLES = {
    "stage": {Role.STAGE},
    "replica": {Role.BATCH},
    "data": {Role.BATCH, Role.WEIGHTS},
    "expert": {Role.BATCH, Role.WEIGHTS, Role.EXPERTS},
    "sequence": {Role.SEQUENCE, Role.WEIGHTS},
    "mdl": {Role.TENSOR},
}
