"""The small models that a coordinate check trains, and what it finds in them."""

import dataclasses

from paxml_exps.catalog import miniature
from paxml_exps.catalog.parametrization import COMPLETEP, Parametrization
from paxml_exps.catalog.spec import Spec, Trait
from paxml_exps.errors import InputError

STEPS, RATE = 3, 1e-3
MORE_HEADS, WIDER_HEADS, DEEPER = 2, 8, 8
WIDER = MORE_HEADS * WIDER_HEADS
# An output that follows only the root of the width grows 4 times, and of the depth 2.8 times.
MOST_GROWTH = 2.0

# These change no value. They let every layer's output be read, and in full precision.
_IN_THE_OPEN = {
    "USE_REPEATED_LAYER": False,
    "CHECKPOINT_POLICY": "SAVE_EVERYTHING",
    "OFFLOAD_ACTIVATIONS": None,
    "ATTENTION": "plain",
    "LOSS_CHUNK_TOKENS": None,
    "FPROP_DTYPE": "float32",
    "PARAM_DTYPE": "float32",
}


@dataclasses.dataclass(frozen=True)
class Growth:
    """One layer's output. Each pair has its RMS in the base model, and then in the larger one."""

    layer: str
    cls: str
    along: str  # width or depth
    size: tuple[float, float]
    change: tuple[float, float]
    growth: float  # the larger of the two ratios


def _on_one_device(spec: Spec) -> dict[str, object]:
    meshes = {name: spec.attributes.get(name) for name in ("ICI_MESH_SHAPE", "DCN_MESH_SHAPE")}
    ones = {
        name: dict.fromkeys(shape, 1) if isinstance(shape, dict) else [1] * len(shape)
        for name, shape in meshes.items()
        if shape
    }
    return {**ones, "NUM_STAGES": 1, "CIRCULAR_REPEAT": 1}


def models_of(spec: Spec) -> dict[str, dict[str, object]]:
    """The overrides of the `base`, of a model with more `width`, and of any with more `depth`."""
    if not spec.has(Trait.SPMD) or spec.has(Trait.UPSTREAM):
        raise InputError(
            f"A coordinate check needs a transformer with a mesh from paxml_exps.params, which "
            f"{spec.name} is not. Build on one, such as SmolTiny or C4SpmdGpt3Tiny."
        )

    def with_(before: dict[str, object], changes: dict[str, object]) -> dict[str, object]:
        return before | {name: value for name, value in changes.items() if name in spec.settings}

    base = with_({}, _on_one_device(spec))
    base |= miniature.shrink(spec.overridden(base), with_data=False)
    base = with_(base, {**_IN_THE_OPEN, "NUM_LAYERS": 2, "VOCAB_SIZE": 128})
    a = Parametrization(spec.overridden(base).values)
    base |= a.based_here(a.PARAMETRIZATION) if a.PARAMETRIZATION else {}
    models = {"base": base, "width": base | a.enlarged(heads=MORE_HEADS, head_width=WIDER_HEADS)}
    if a.PARAMETRIZATION == COMPLETEP:  # scanned, so that it compiles as fast as the others
        models["depth"] = base | a.enlarged(depth=DEEPER) | {"USE_REPEATED_LAYER": True}
    return models
