"""The mesh that a layer is being traced for."""

from jax.interpreters import pxla
from jax.sharding import Mesh
from praxis import base_layer

from paxml_exps.modeling import target_chip
from paxml_exps.modeling.flash import Axes


def current_mesh(layer: base_layer.BaseLayer) -> Mesh | None:
    """None under pmap, and while Pax only works out shapes."""
    mesh = pxla.thread_resources.env.physical_mesh
    return None if mesh.empty or layer.mesh_axis_names is None else mesh


def is_for_cpu() -> bool:
    return target_chip.current().platform == "cpu"


def named_axes(
    layer: base_layer.BaseLayer, mapping: base_layer.SplitDimsMapping, rank: int
) -> tuple[Axes, ...]:
    """The mesh axes of each dimension, from one of Praxis's split mappings."""
    if mapping is None or layer.mesh_axis_names is None:
        return (None,) * rank
    return tuple(base_layer.to_partition_spec(mapping, layer.mesh_axis_names))
