"""The figures that follow from an experiment's attributes."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from paxml_exps.catalog import shape
from paxml_exps.catalog.mesh import Mesh, accumulation_steps, declared_mesh, global_batch
from paxml_exps.catalog.schedule import Schedule, chosen_schedule, default_schedule
from paxml_exps.catalog.spec import Spec, Trait


@dataclasses.dataclass(frozen=True)
class Pipeline:
    stages: int
    repeats: int
    microbatches: int  # of one pass, under gradient accumulation

    @property
    def bubble(self) -> float:
        """The share of its iterations in which a stage idles."""
        return (self.stages - 1) / (self.microbatches * self.repeats + self.stages - 1)


class FlatFigures:
    """The keys of `Figures.flat()`, with their types."""

    params: int
    active_params: int
    trainable_params: int
    flops_per_token: int | None
    devices: int | None
    mesh_axes: dict[str, int] | None
    ici_mesh: list[int] | None
    dcn_mesh: list[int] | None
    global_batch: int | None
    seq_len: int | None
    steps: int
    tokens: int | None
    microbatches: int | None
    pipeline_bubble: float | None
    schedule: str | None
    learning_rate: float | None
    warmup_steps: int | None
    decay_end: int | None


@dataclasses.dataclass(frozen=True)
class Figures:
    """None stands for what does not apply, or depends on the attached devices (pmap)."""

    params: int
    flops_per_token: int | None
    mesh: Mesh | None
    global_batch: int | None
    seq_len: int | None
    steps: int
    schedule: Schedule | None
    pipeline: Pipeline | None
    active_params: int | None = None  # those that a token meets, where it has experts
    trainable_params: int | None = None  # where some are frozen

    @property
    def tokens(self) -> int | None:
        if self.global_batch is None or self.seq_len is None:
            return None
        return self.global_batch * self.seq_len * self.steps

    def flat(self) -> dict[str, Any]:
        """The figures under their keys in `--json` output."""
        mesh, schedule, pipeline = self.mesh, self.schedule, self.pipeline
        return {
            "params": self.params,
            **({"active_params": self.active_params} if self.active_params else {}),
            **({"trainable_params": self.trainable_params} if self.trainable_params else {}),
            "flops_per_token": self.flops_per_token,
            "devices": mesh and mesh.devices,
            "mesh_axes": mesh and mesh.sizes,
            "ici_mesh": mesh and list(mesh.ici),
            "dcn_mesh": mesh and list(mesh.dcn),
            "global_batch": self.global_batch,
            "seq_len": self.seq_len,
            "steps": self.steps,
            "tokens": self.tokens,
            "microbatches": pipeline and pipeline.microbatches,
            "pipeline_bubble": pipeline and pipeline.bubble,
            "schedule": schedule and schedule.kind,
            "learning_rate": schedule and schedule.peak,
            "warmup_steps": schedule and schedule.warmup_steps,
            "decay_end": schedule and schedule.decay_end,
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Figures":
        """The inverse of `dataclasses.asdict`."""
        mesh, schedule, pipeline = data["mesh"], data["schedule"], data["pipeline"]
        parts = {
            "mesh": mesh and Mesh(**{key: tuple(value) for key, value in mesh.items()}),
            "schedule": schedule and Schedule(**schedule),
            "pipeline": pipeline and Pipeline(**pipeline),
        }
        return cls(**{**data, **parts})


def schedule_of(spec: Spec) -> Schedule:
    if spec.has(Trait.CHOSEN_SCHEDULE):
        has_batch = "PERCORE_BATCH_SIZE" in spec.settings
        return chosen_schedule(spec.values, global_batch(spec.values) if has_batch else None)
    return default_schedule(spec.values)


def derive(spec: Spec) -> Figures:
    """The figures by formula. Right for a Spec that is not CUSTOM and has no errors."""
    a = spec.values
    batch = global_batch(a)
    pipeline = None
    if batch and spec.has(Trait.PIPELINE):
        at_once = batch // accumulation_steps(a)
        microbatches = a.NUM_MICROBATCHES or at_once // (a.MICROBATCH_SIZE or 1)
        pipeline = Pipeline(a.NUM_STAGES, a.CIRCULAR_REPEAT, microbatches)
    params = shape.count_params(spec)
    trained = params if spec.has(Trait.MLP) else shape.shape_of(spec).trained_params
    return Figures(
        params=params,
        flops_per_token=shape.flops_per_token(spec),
        mesh=declared_mesh(a),
        global_batch=batch,
        seq_len=a.MAX_SEQ_LEN,
        steps=int(a.NUM_TRAIN_STEPS),
        schedule=schedule_of(spec),
        pipeline=pipeline,
        active_params=shape.shape_of(spec).active_params if shape.has_experts(spec) else None,
        trainable_params=trained if trained < params else None,
    )


def training_changes(before: Figures, after: Figures) -> list[str]:
    """A sentence for each figure that moved and that makes the result another experiment's."""
    old, new = before.flat(), after.flat()
    labels = {
        "global_batch": "The global batch",
        "learning_rate": "The peak learning rate",
        "warmup_steps": "The warm-up",
        "decay_end": "The end of the decay",
    }
    return [
        f"{label} changes from {old[key]} to {new[key]}."
        for key, label in labels.items()
        if old[key] != new[key]
    ]
