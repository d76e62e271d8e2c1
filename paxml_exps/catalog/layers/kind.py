"""What a kind of layer declares. docs/development.md says how to add one."""

import dataclasses
import itertools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import ClassVar

from paxml_exps.catalog.layers.parts import Layer
from paxml_exps.catalog.layers.shared_rows import Sizes
from paxml_exps.catalog.layers.weights import Weight
from paxml_exps.catalog.terms.axes import Role
from paxml_exps.catalog.terms.finding import Finding
from paxml_exps.catalog.terms.rows import Attribute
from paxml_exps.catalog.terms.traits import Trait


@dataclasses.dataclass(frozen=True)
class Surroundings:
    """What a kind's checks may need to know of the rest of the experiment."""

    splits: Mapping[Role, int]  # into how many parts the mesh's axes of each role split
    is_pipelined: bool


@dataclasses.dataclass(frozen=True)
class Miniature:
    """The sizes of the miniature that a kind has to fit in."""

    width: int
    head_width: int
    seq_len: int
    is_pipelined: bool


def nearest_multiple(value: float, unit: int) -> int:
    return max(round(value / unit), 1) * unit


@dataclasses.dataclass(frozen=True)
class Rung:
    """A smaller model in a ladder, whose width and depth are `share` of the experiment's."""

    share: float
    head_width: int
    depth: int = 1

    def scaled(self, width: int) -> int:
        """A width that shrinks with the model's, and stays about as round as it was."""
        return nearest_multiple(width * self.share, math.gcd(width, 2 * self.head_width, 128))


class Kind(Sizes):
    """A subclass has rows for its own attributes. An instance reads all rows from an experiment.

    Attributes:
        FAMILY: The recipe that has this kind, and gets its attributes.
        MODULE: The module that builds it, with any of the functions that `modeling.kinds` lists.
            None means that the recipes and the fields of its rows do so.
        PER_LAYER: Its module edits each layer as the stack is set up, and not their template.
        VARIES_BY: The attribute that a finding names, if it is PER_LAYER or makes layers differ.
        RUNS_IN_PIPELINE: False keeps a search from trying stages.
        DEPENDS_ON: What an output of its layer is meant to depend on, which would otherwise count
            as a leak: later_tokens, other_documents or other_rows. That layer repeats it.
        NEEDS_BASE: The attribute by which it only adds to trained weights. A run then needs first
            weights, and its checkpoints leave out those of them that are frozen.
    """

    FAMILY: ClassVar[Trait] = Trait.TRANSFORMER
    MODULE: ClassVar[str | None] = None
    PER_LAYER: ClassVar[bool] = False
    VARIES_BY: ClassVar[str | None] = None
    RUNS_IN_PIPELINE: ClassVar[bool] = True
    DEPENDS_ON: ClassVar[tuple[str, ...]] = ()
    NEEDS_BASE: ClassVar[str | None] = None

    def __init__(self, experiment: object, measured: object = None) -> None:
        """`measured` is what the `measure` of its module found in the real model, if it has run."""
        super().__init__(experiment)
        self.measured = measured

    @classmethod
    def rows(cls) -> dict[str, Attribute]:
        return {name: row for name, row in vars(cls).items() if isinstance(row, Attribute)}

    def pattern(self) -> Sequence[Hashable]:
        """Which layers have this kind. It repeats over them, and is empty if it is not chosen.

        A layer whose entry is false does not have it. Every other entry is that layer's variant.
        """
        return [True]

    def variants(self) -> list[Hashable]:
        """The entry of the pattern for each layer."""
        return list(itertools.islice(itertools.cycle(self.pattern()), self.NUM_LAYERS))

    @property
    def needs_own_stack(self) -> bool:
        """Whether a subclass of Praxis's stack has to set up its layers."""
        return self.PER_LAYER

    def placed_in(self, layer: Layer, variant: Hashable) -> Layer:
        """The layer with this kind, given what the kinds before it in the table have made."""
        return layer

    def changed_ends(self, weights: list[Weight]) -> Iterable[Weight]:
        """The weights that belong to no layer, given those that the model has without this kind."""
        return weights

    def new_weights(self) -> Iterable[str]:
        """Patterns, as in NEW_WEIGHTS, of its weights that INITIAL_WEIGHTS may lack."""
        return ()

    def check(self, around: Surroundings) -> Iterable[Finding]:
        """It is asked even if it is not chosen. Types, heads and the batch are sound by then."""
        return ()

    def check_weights(self, weights: Sequence[Weight]) -> Iterable[Finding]:
        """It is asked if it is chosen and `check` has passed, with all the model's weights."""
        return ()

    def how_to_train(self, names: Sequence[str]) -> str | None:
        """If it is what freezes weights, a sentence on how to let those of these names train."""
        return None

    def miniature(self, small: Miniature) -> Mapping[str, object]:
        """The attributes that shrink it with its structure intact. They may include NUM_LAYERS."""
        return {}

    def scaled(self, rung: Rung) -> Mapping[str, object]:
        """The values of its attributes on a rung. Those that are off or None stay so."""
        return {}

    @property
    def depth_unit(self) -> int:
        """The depth of a rung is a multiple of this."""
        return 1
