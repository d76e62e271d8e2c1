"""An experiment reduced to what its memory and speed depend on."""

import dataclasses
import functools
import math
import types
from typing import cast

from paxml_exps.catalog import figures as formulas
from paxml_exps.catalog import shape
from paxml_exps.catalog.attributes import Attributes, lenient
from paxml_exps.catalog.corpora import chats
from paxml_exps.catalog.figures import Figures, Pipeline
from paxml_exps.catalog.mesh import Mesh, Role, accumulation_steps
from paxml_exps.catalog.optimizers import ADAM, OptimizerCost, Work, cost_of
from paxml_exps.catalog.shape import Shape
from paxml_exps.catalog.spec import Spec, Trait
from paxml_exps.errors import InputError

_NONE = Work()


@dataclasses.dataclass(frozen=True)
class Mlp:
    layers: int
    hidden: int
    vocab: int
    weight_axes: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class StepChoices:
    """The choices that change what a step costs, and not what it computes."""

    mesh: Mesh
    remat: str = "SAVE_EVERYTHING"
    scanned: bool = False
    flash: bool = False
    loss_chunk: int | None = None
    passes: int = 1  # of gradient accumulation
    pipeline: Pipeline | None = None  # with the microbatches of one pass
    stream_io: bool = False
    embedding_axes: tuple[str, ...] = ("data",)  # of its width
    shards_activations: bool = True  # over mdl, between layers
    one_hot_lookup: bool = True
    names_qkv: bool = True  # a policy can keep them. Praxis names only a combined projection
    offloaded: frozenset[str] = frozenset()  # as OFFLOAD_ACTIVATIONS names them
    also_kept: frozenset[str] = frozenset()  # in HBM, where a published run has no policy of ours


@dataclasses.dataclass(frozen=True)
class Workload:
    model: Shape | Mlp
    layout: StepChoices
    params: int
    flops_per_token: int
    batch: int  # sequences of one update
    seq_len: int
    steps: int
    item_bytes: int  # of an activation
    weight_bytes: int = 4
    optimizer: OptimizerCost = ADAM
    has_dropout: bool = False
    keeps_precision: bool = False
    has_pairs: bool = False

    @functools.cached_property
    def axes(self) -> dict[str, int]:
        return {"stage": 1, **self.layout.mesh.sizes}

    @property
    def causal_flops_per_token(self) -> int:
        """The FLOPs without the half of attention that the mask hides."""
        if isinstance(model := self.model, Mlp):
            return self.flops_per_token
        return self.flops_per_token - model.attention_flops(self.seq_len) // 2

    @property
    def logit_bytes(self) -> int:
        """The size of one logit, in plain attention or in the loss."""
        return 4 if self.keeps_precision else self.item_bytes

    @functools.cached_property
    def surveys_batch(self) -> bool:
        """Whether a forward pass over the whole batch comes before the passes of a step."""
        if self.layout.passes == 1 or isinstance(self.model, Mlp):
            return False
        return any(part.surveys_batch for layer in self.model.counts for part in layer.parts)

    @property
    def optimizer_work(self) -> Work:
        """What one device does beyond AdamW's update, in the mean over a long run."""
        return self.optimizer.mean_work(self.layout.mesh.splits) if self.optimizer.tasks else _NONE

    @property
    def shards(self) -> int:
        """The devices that share one matrix of a layer."""
        splits = self.layout.mesh.splits
        return splits[Role.WEIGHTS] * splits[Role.TENSOR]

    @property
    def own_length(self) -> int:
        """The tokens of a sequence that one device has."""
        return self.seq_len // self.layout.mesh.splits[Role.SEQUENCE]

    def rows(self, *, microbatches: int = 1, stages: int = 1) -> int:
        """The sequences of one pass that a device sees. Uneven shares are padded."""
        shards = self.layout.mesh.splits[Role.BATCH] * stages * microbatches
        return math.ceil(self.batch / self.layout.passes / shards)


def _named(axes: object, mesh: Mesh) -> tuple[str, ...]:
    """The mesh axes in a split mapping, which gives them by name or by number."""
    if isinstance(axes, list | tuple):
        return tuple(name for axis in axes for name in _named(axis, mesh))
    if axes in (None, -1):
        return ()
    return (mesh.axes[axes] if isinstance(axes, int) else str(axes),)


def _layout(a: Attributes, mesh: Mesh, pipeline: Pipeline | None, is_llama: bool) -> StepChoices:
    return StepChoices(
        mesh,
        remat=a.CHECKPOINT_POLICY,
        scanned=a.USE_REPEATED_LAYER,
        flash=getattr(a, "ATTENTION", None) == "flash",
        loss_chunk=getattr(a, "LOSS_CHUNK_TOKENS", None),
        passes=accumulation_steps(a),
        pipeline=pipeline,
        stream_io=bool(pipeline and a.STREAM_IO),
        embedding_axes=_named(getattr(a, "EMB_W_DATA_DIMS", "data"), mesh)
        if pipeline
        else mesh.axes_for(Role.WEIGHTS),
        shards_activations=getattr(a, "TRAINING_OPTIMIZED_SHARDING", True),
        one_hot_lookup=getattr(a, "EMBEDDING_LOOKUP_STYLE", "matmul") == "matmul",
        names_qkv=a.COMBINE_QKV or is_llama,
        offloaded=frozenset(lenient(a).OFFLOAD_ACTIVATIONS or ()),
    )


def mesh_and_batch(spec: Spec, figures: Figures) -> tuple[Mesh, int]:
    if figures.mesh is None:
        raise InputError(
            f"{spec.name} declares no mesh: it uses pmap on whatever is attached. Use an SPMD "
            "experiment with an ICI_MESH_SHAPE, such as LmCloudSpmd2B."
        )
    if figures.global_batch is None:
        raise InputError(
            f"The global batch of {spec.name} is unknown, since its own input decides it on each "
            "host. Give it a PERCORE_BATCH_SIZE, and make its input follow that."
        )
    return figures.mesh, figures.global_batch


def _unmodelled(spec: Spec, figures: Figures) -> str | None:
    if not figures.seq_len:
        return "an input that does not state the length of its sequences"
    if not spec.has(Trait.MLP):
        return spec.built.unmodelled if spec.built else None
    is_same = math.isclose(shape.count_params(spec), figures.params, rel_tol=shape.SAME_MODEL)
    return None if is_same else "a model that its attributes do not describe"


def workload_of(spec: Spec, figures: Figures | None = None) -> Workload:
    """For a class that has code of its own, the Spec and the figures are its real config's."""
    figures = figures or formulas.derive(spec)
    mesh, batch = mesh_and_batch(spec, figures)
    if reason := _unmodelled(spec, figures):
        raise InputError(
            f"{spec.name} has {reason}, which the formulas of `plan` do not cover. "
            "`paxml-exps compile` takes any model."
        )
    assert figures.seq_len
    built = spec.built
    values = {**vars(spec.values), **(built.attributes if built else {})}
    a = cast(Attributes, types.SimpleNamespace(**values))
    state, is_mlp = built.optimizer_bytes if built else None, spec.has(Trait.MLP)
    model: Shape | Mlp
    if is_mlp:
        model = Mlp(a.NUM_LAYER, a.HIDDEN_DIM, a.INPUT_DIM, _named(a.MLP_WEIGHT_SHARDING, mesh))
        layout, cost = StepChoices(mesh, passes=accumulation_steps(a)), ADAM
    else:
        model = Shape.of(a, spec.traits, built.measured if built else None)
        layout, cost = _layout(a, mesh, figures.pipeline, spec.has(Trait.LLAMA)), cost_of(a, model)
    return Workload(
        model=model,
        layout=layout,
        params=figures.params,
        flops_per_token=figures.flops_per_token or shape.flops_per_token(spec),
        batch=batch,
        seq_len=figures.seq_len,
        steps=figures.steps,
        item_bytes=4 if is_mlp or a.FPROP_DTYPE == "float32" else 2,
        weight_bytes=4 if getattr(a, "PARAM_DTYPE", "float32") == "float32" else 2,
        optimizer=cost if state is None else OptimizerCost(state),
        has_dropout=bool(lenient(a).DROPOUT_PROB),
        keeps_precision=spec.has(Trait.LLAMA) or bool(lenient(a).KEEP_PRECISION),
        has_pairs=chats.has_pairs(spec),
    )
