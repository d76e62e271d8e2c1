"""The attributes of the mesh and the pipeline."""

from paxml_exps.catalog.terms.axes import MeshShape
from paxml_exps.catalog.terms.rows import Fact, row
from paxml_exps.catalog.terms.value_types import (
    AXES,
    BOOL,
    DEPTH,
    MESH,
    NAMED_MESH,
    NON_NEGATIVE,
    SIZE,
    SPLIT,
)


class Mesh:
    """Mesh"""

    ICI_MESH_SHAPE: MeshShape | None = row(
        NAMED_MESH.or_none(),
        "Devices in a slice, by the names of axes or as [(stage,) replica, data, mdl].",
    )
    DCN_MESH_SHAPE: MeshShape | None = row(
        NAMED_MESH.or_none(), "Slices along the same axes.", needs="ICI_MESH_SHAPE"
    )
    TRAINING_OPTIMIZED_SHARDING: bool = row(
        BOOL, "Shard activations over mdl between layers.", Fact.ARRANGEMENT, needs="ICI_MESH_SHAPE"
    )
    MIN_SHARDED_MB: float = row(
        NON_NEGATIVE,
        "A layer's weight below this size is not sharded.",
        Fact.ARRANGEMENT,
        needs="ICI_MESH_SHAPE",
    )
    MESH_SHAPE: list[int] = row(MESH, "The mesh of an MLP: [replica, data, mdl].")
    MLP_WEIGHT_SHARDING: list[int | str] | None = row(
        SPLIT.or_none(), "Mesh axes of an MLP's weights."
    )
    SOFTMAX_WEIGHT_SHARDING: list[int | str] | None = row(
        SPLIT.or_none(), "Mesh axes of an MLP's softmax."
    )


class Pipeline:
    """Pipeline"""

    NUM_STAGES: int = row(
        DEPTH,
        "Pipeline stages; the size of the mesh's stage axis.",
        field="pipeline.num_pipeline_stages",
    )
    CIRCULAR_REPEAT: int = row(
        DEPTH, "Times that a microbatch goes round the stages.", field="pipeline.circular_repeat"
    )
    MICROBATCH_SIZE: int | None = row(
        SIZE.or_none(),
        "Sequences a microbatch. Set this or the next.",
        field="pipeline.pipeline_microbatch_size",
    )
    NUM_MICROBATCHES: int | None = row(
        SIZE.or_none(), "Microbatches a step.", field="pipeline.num_pipeline_microbatches"
    )
    STREAM_IO: bool = row(
        BOOL,
        "Stream inputs and outputs through the stages; suits DCN.",
        Fact.ARRANGEMENT,
        field="pipeline.stream_io",
    )
    PIPELINE_BROADCAST_INPUTS: bool = row(
        BOOL, "Pass masks from stage to stage with activations.", Fact.ARRANGEMENT
    )
    EMB_W_DATA_DIMS: str | list[str] | None = row(
        AXES.or_none(), "Mesh axes of the embedding's width.", Fact.ARRANGEMENT
    )
