"""muP for width and CompleteP for depth, which let a rate hold at other sizes.

Everything is relative to a base size, at which the model is exactly the standard one.
"""

from typing import NamedTuple

from paxml_exps.catalog.layers import table
from paxml_exps.catalog.layers.kind import Rung
from paxml_exps.catalog.layers.shared_rows import Sizes

MUP, COMPLETEP = "mup", "completep"
STANDARD = dict.fromkeys(
    ("PARAMETRIZATION", "BASE_MODEL_DIMS", "BASE_DIMS_PER_HEAD", "BASE_NUM_LAYERS")
)


class Multipliers(NamedTuple):
    """The constants by which the forward pass differs from the standard model's."""

    queries: float = 1.0
    branches: float = 1.0  # what attention and the feed-forward block add to the residual stream
    logits: float = 1.0  # applied to the output of the last norm


class Parametrization(Sizes):
    """An experiment's size over its base size, and what follows from that."""

    @property
    def width_ratio(self) -> float:
        base = self.PARAMETRIZATION and self.BASE_MODEL_DIMS
        return self.MODEL_DIMS / base if base else 1.0

    @property
    def head_ratio(self) -> float:
        base = self.PARAMETRIZATION and self.BASE_DIMS_PER_HEAD
        return self.head_width / base if base else 1.0

    @property
    def depth_ratio(self) -> float:
        base = self.PARAMETRIZATION == COMPLETEP and self.BASE_NUM_LAYERS
        return self.NUM_LAYERS / base if base else 1.0

    @property
    def embedding_factor(self) -> float:
        """Scales the input embedding's first weights and rate, to offset SCALE_EMBEDDING."""
        return self.width_ratio**-0.5 if self.SCALE_EMBEDDING else 1.0

    @property
    def epsilon_factor(self) -> float:
        """The entries of a gradient shrink by this much, and Adam's epsilon has to follow."""
        return 1 / (self.width_ratio * self.depth_ratio)

    @property
    def multipliers(self) -> Multipliers:
        in_the_table = 1.0 if self.SEPARATE_EMBEDDING else self.embedding_factor
        logits = 1 / self.width_ratio / in_the_table
        return Multipliers(self.head_ratio**-0.5, 1 / self.depth_ratio, logits)

    def based_here(self, kind: str) -> dict[str, object]:
        """The attributes that choose this kind, with the experiment's own size as the base."""
        depth = self.NUM_LAYERS if kind == COMPLETEP else None
        return dict(zip(STANDARD, (kind, self.MODEL_DIMS, self.head_width, depth), strict=True))

    def enlarged(self, *, heads: int = 1, head_width: int = 1, depth: int = 1) -> dict[str, object]:
        """The sizes of a model with so many times the heads, their width and the layers."""
        width = heads * head_width
        rung = Rung(width, self.head_width * head_width, self.NUM_LAYERS * depth)
        kinds = table.chosen_by(self.experiment)
        sizes = {
            "NUM_LAYERS": rung.depth,
            "MODEL_DIMS": self.MODEL_DIMS * width,
            "HIDDEN_DIMS": self.HIDDEN_DIMS * width,
            "NUM_HEADS": self.heads * heads,
            "NUM_KV_HEADS": self.kv_heads * heads,
            "DIMS_PER_HEAD": rung.head_width,
            **{name: value for kind in kinds for name, value in kind.scaled(rung).items()},
        }
        return {name: size for name, size in sizes.items() if getattr(self.experiment, name, None)}
