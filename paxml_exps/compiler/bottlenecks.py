"""What to change in an experiment, by where its step's time goes."""

from collections.abc import Callable, Iterator

from paxml_exps.catalog.mesh import ROLES, Role
from paxml_exps.compiler.reports import Compiled, Operation, Part

_WORTH_SAYING = 0.05  # of the step
_FULL = 0.8  # of the memory: above it, there is no room to keep more
_Rule = tuple[Callable[[Operation], bool], str, str]


def _is_over(role: Role) -> Callable[[Operation], bool]:
    def test(each: Operation) -> bool:
        has_role = any(role in ROLES.get(axis, ()) for axis in each.axes)
        return has_role and each.part == Part.ICI and each.phase != "update"

    return test


def _rules(found: Compiled) -> Iterator[_Rule]:
    has_room = found.hbm_bytes < _FULL * found.capacity_bytes
    yield (
        lambda each: each.phase == "recomputation",
        "Recomputation",
        "There is memory to spare, so choose a CHECKPOINT_POLICY that keeps more."
        if has_room
        else "Keep more with OFFLOAD_ACTIVATIONS, or with a smaller batch and a CHECKPOINT_POLICY "
        "that keeps more.",
    )
    if not found.flop_parts.get(Part.KERNELS):
        yield (
            lambda each: each.layer.endswith("self_attention") and not each.axes,
            "Attention's logits",
            "Set ATTENTION=flash, which never stores them.",
        )
    yield (
        _is_over(Role.TENSOR),
        "Exchanging activations over mdl",
        "Move devices from the mdl axis to data, as far as the memory allows.",
    )
    yield (
        lambda each: _is_over(Role.BATCH)(each) and not _is_over(Role.TENSOR)(each),
        "Moving weights, gradients and tokens between the batch's shards",
        "Give each device more tokens in a pass: raise PERCORE_BATCH_SIZE, or lower "
        "GRADIENT_ACCUMULATION_STEPS.",
    )
    yield (
        lambda each: _is_over(Role.SEQUENCE)(each) and not _is_over(Role.BATCH)(each),
        "Traffic over the sequence axis",
        "Make that axis only as large as the memory requires.",
    )
    yield (
        lambda each: each.part == Part.DCN,
        "Traffic between the slices",
        "Give DCN_MESH_SHAPE only replica or stage, and raise the batch, or use fewer slices.",
    )
    yield (
        lambda each: each.part == Part.HOST,
        "Copying to and from the host",
        "Name fewer arrays in OFFLOAD_ACTIVATIONS.",
    )
    yield (
        lambda each: each.phase == "update",
        "The optimizer's update",
        "Raise the batch or GRADIENT_ACCUMULATION_STEPS, or choose a cheaper OPTIMIZER.",
    )


def advice(found: Compiled, bubble: float) -> list[str]:
    """Gives advice, the largest share of the step first.

    `bubble` is the share in which a pipeline is idle.
    """
    step = sum(each.seconds for each in found.operations)
    shares = [
        (sum(each.seconds for each in found.operations if test(each)) / step, what, remedy)
        for test, what, remedy in _rules(found)
    ]
    shares.append((bubble, "The pipeline's bubble", "Use more microbatches or repeats."))
    return [
        f"{what}: {share:.0%} of the step. {remedy}"
        for share, what, remedy in sorted(shares, reverse=True)
        if share >= _WORTH_SAYING
    ]
