"""A weight of the model, with all that the formulas need to know of it."""

import dataclasses
import math
from collections.abc import Iterator, Mapping

from paxml_exps.catalog.terms.axes import Role

Sides = tuple[int, int]  # the rows and columns of a matrix
Dimension = tuple[int, Role | None]  # a size, and the role of the mesh axes that split it


@dataclasses.dataclass(frozen=True)
class Weight:
    """It is named as in Pax, but with queries, keys and values apart even if one array holds them.

    Attributes:
        layers: The numbers of the layers that have one. `Shape` fills them in, and leaves them
            empty for the embeddings and the last norm.
        result: The name of the activation that a product with this matrix makes. Checkpoint
            policies know query, key, value, out, up, gate and down, and recompute any other.
            None stands for a product that is too small to be timed, such as a router's.
        chosen: How many of its experts one token meets, if its first dimension runs over experts.
        trains: False means that it has no gradient and no optimizer state.
        is_parameter: False is for state that the count of parameters leaves out.
    """

    name: str
    dimensions: tuple[Dimension, ...]
    layers: tuple[int, ...] = ()
    is_matrix: bool = False
    result: str | None = None
    chosen: int = 1
    trains: bool = True
    is_parameter: bool = True

    @property
    def is_of_experts(self) -> bool:
        """Whether its first dimension runs over experts, each of which has its own part."""
        return bool(self.dimensions) and self.dimensions[0][1] is Role.EXPERTS

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(size for size, _ in self.dimensions)

    @property
    def copies(self) -> int:
        """How many such matrices or vectors the whole model has."""
        return (len(self.layers) or 1) * (self.sizes[0] if self.is_of_experts else 1)

    @property
    def count(self) -> int:
        """How many numbers it has in the whole model."""
        return math.prod(self.sizes) * (len(self.layers) or 1)

    @property
    def active(self) -> int:
        """How many of those numbers one token meets."""
        return self.count // self.sizes[0] * self.chosen if self.is_of_experts else self.count

    @property
    def sides(self) -> Sides:
        rows, *columns = self.sizes[self.is_of_experts :]
        return rows, math.prod(columns)

    def sizes_on(self, splits: Mapping[Role, int]) -> list[int]:
        """The sizes of one device's part. An uneven part is padded."""
        parts = ((size, splits.get(role, 1) if role else 1) for size, role in self.dimensions)
        return [math.ceil(size / count) for size, count in parts]

    def share(self, splits: Mapping[Role, int]) -> int:
        """How many numbers of it a device holds for one layer."""
        return math.prod(self.sizes_on(splits))


def matrix(name: str, *dimensions: Dimension, result: str | None = None, chosen: int = 1) -> Weight:
    return Weight(name, dimensions, is_matrix=True, result=result, chosen=chosen)


def dense(
    name: str, rows: Dimension, columns: Dimension, *, bias: bool, result: str | None = None
) -> Iterator[Weight]:
    """The weights of one of Praxis's FeedForward layers."""
    yield matrix(f"{name}.linear.w", rows, columns, result=result)
    if bias:
        yield Weight(f"{name}.bias.b", (columns,))
