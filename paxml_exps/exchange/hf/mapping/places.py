"""Where a weight of ours lies among transformers' tensors.

A family's table has a Place for each name that `Shape` gives a weight. The functions here make the
entries of one module. An entry for a weight that a model lacks, such as a bias, is never used.
"""

import dataclasses

EMBEDDING, SOFTMAX = "embedding_lookup.emb_var", "softmax.logits_ffn.linear.w"
EXPERT = "{expert}"


@dataclasses.dataclass(frozen=True)
class Place:
    """A matrix becomes outputs by inputs, each side merged into one axis. A vector is flattened.

    Attributes:
        tensor: Its name, which for a layer's weight starts below the layer. If it has EXPERT in
            it, the weight's first axis runs over experts, and each has a tensor of its own.
        inputs: The axes of our matrix that a product sums over, not counting the experts' axis.
            A vector has none.
        has_inputs_first: The tensor is inputs by outputs.
        stacks_experts: The first axis of both the weight and the tensor runs over experts.
        part: Weights that share a tensor are joined along their outputs, in this order.
        interleaves: Those weights take turns along their first axis of outputs. They then
            alternate column by column, or head by head if they have heads.
        order: For each index along our last axis of outputs, the index that it has in theirs.
        offset: It is added to our numbers, as where our norms multiply by 1 + scale.
        is_buffer: Transformers does not count it as a parameter, and keeps it in float32.
        is_lifted: Only the differences between its numbers count. If any of them is negative, an
            export adds as much to them all as makes the least one 0.
    """

    tensor: str
    inputs: tuple[int, ...] = ()
    has_inputs_first: bool = False
    stacks_experts: bool = False
    part: int = 0
    interleaves: bool = False
    order: tuple[int, ...] | None = None
    offset: int = 0
    is_buffer: bool = False
    is_lifted: bool = False


Places = dict[str, Place]


def linear(
    ours: str,
    theirs: str,
    *,
    inputs: tuple[int, ...] = (0,),
    has_inputs_first: bool = False,
    part: int = 0,
    interleaves: bool = False,
    order: tuple[int, ...] | None = None,
) -> Places:
    """The matrix and the bias of a module, as Praxis's projections and dense layers name them."""
    bias = Place(f"{theirs}.bias", part=part, interleaves=interleaves, order=order)
    matrix = dataclasses.replace(
        bias, tensor=f"{theirs}.weight", inputs=inputs, has_inputs_first=has_inputs_first
    )
    names = {"w": matrix, "linear.w": matrix, "b": bias, "bias.b": bias}
    return {f"{ours}.{name}": place for name, place in names.items()}


def fused(theirs: str, *ours: str, has_inputs_first: bool = False) -> Places:
    """Several of our modules, whose outputs follow each other in one of theirs."""
    places = Places()
    for part, module in enumerate(ours):
        places |= linear(module, theirs, has_inputs_first=has_inputs_first, part=part)
    return places


def norm(ours: str, theirs: str, offset: int = 1) -> Places:
    """Our norms multiply by 1 + scale. The offset is 0 for one of theirs that does so too."""
    return {
        f"{ours}.scale": Place(f"{theirs}.weight", offset=offset),
        f"{ours}.bias": Place(f"{theirs}.bias"),
    }


def ends(table: str) -> Places:
    """The embedding and the head. A tied model has only the head's weight, in the table's place."""
    return {EMBEDDING: Place(f"{table}.weight", (1,)), SOFTMAX: Place("lm_head.weight", (0,))}
