"""Ranking the layouts that train the same model on the same global batch."""

import bisect
import dataclasses
import itertools
import math
import types
from collections.abc import Iterator, Set
from typing import cast

from paxml_exps.catalog import checks
from paxml_exps.catalog.attributes import Attributes
from paxml_exps.catalog.attributes.budget import BATCH_TOKENS, tokens_in
from paxml_exps.catalog.budgets.batch import OF_THE_BATCH
from paxml_exps.catalog.figures import Pipeline
from paxml_exps.catalog.layers import repeats
from paxml_exps.catalog.layers.shared_rows import OFFLOADABLE
from paxml_exps.catalog.mesh import AXES, PIPELINE_AXES, Mesh, Role, declared_mesh
from paxml_exps.catalog.shape import Shape
from paxml_exps.catalog.spec import Spec, Trait
from paxml_exps.catalog.terms.finding import divisors
from paxml_exps.errors import InputError
from paxml_exps.planning import memory, timing
from paxml_exps.planning.estimate import HBM_TOLERANCE, Estimate
from paxml_exps.planning.hardware import Target
from paxml_exps.planning.placement import fed_rows, place
from paxml_exps.planning.shares import QKV
from paxml_exps.planning.workload import StepChoices, Workload

LOSS_CHUNK = 4096
_OFFLOAD = "OFFLOAD_ACTIVATIONS"
CHOICES = frozenset(
    {"CHECKPOINT_POLICY", "USE_REPEATED_LAYER", "ATTENTION", "LOSS_CHUNK_TOKENS", _OFFLOAD}
)
_INPUT = frozenset({"input"})
_AROUND, _ALL = _INPUT | {"context", "out"}, _INPUT | {"context", "out"} | QKV
# Each policy keeps more than the one before. Beside it is what may go to the host to make room.
_POLICIES = {
    "SAVE_NOTHING": (_INPUT,),
    "SAVE_CONTEXT": (_INPUT, _INPUT | {"context"}),
    "SAVE_CONTEXT_AND_OUT_PROJ": (_INPUT, _AROUND),
    "SAVE_DOT_FOR_MLPERF_200B": (_INPUT, _AROUND, _ALL),
    "SAVE_DOT_EXCEPT_LOGITS": (_AROUND, _ALL),
}
_MOST_PASSES = 64
_MOST_STAGES = 16
_SHORTEST_PART = 4096  # tokens of a sequence on one device. Below it, data serves as well
_HEADROOM = 1 / (1 + HBM_TOLERANCE)  # of the capacity. Above it, the case is a close one
SHORTLIST = 40
_HOPELESS = 1.05  # times the last step on the shortlist, for a layout that keeps the most


@dataclasses.dataclass(frozen=True)
class Candidate:
    estimate: Estimate
    changes: dict[str, object]  # to the experiment's attributes
    adds_pipeline: bool  # it also needs Pipelined among its bases

    def applied_to(self, spec: Spec) -> Spec:
        traits = spec.traits | {Trait.PIPELINE} if self.adds_pipeline else spec.traits
        return dataclasses.replace(spec, traits=traits).overridden(self.changes)


def in_order(offloaded: Set[str]) -> list[str]:
    return sorted(offloaded, key=OFFLOADABLE.index)


def _has_room(estimate: Estimate) -> bool:
    return max(estimate.hbm_share, estimate.host_share) <= _HEADROOM


def _divisors(number: int, limit: float = math.inf) -> list[int]:
    return [n for n in divisors(number) if n <= limit]


def _factorings(number: int, count: int) -> Iterator[tuple[int, ...]]:
    if count == 1:
        yield (number,)
        return
    for first in _divisors(number):
        yield from ((first, *rest) for rest in _factorings(number // first, count - 1))


def _meshes(model: Shape, target: Target, *, stages: bool) -> Iterator[Mesh]:
    """The meshes of four axes. Stages, replicas or shards of data cross the DCN, one at a time."""
    slices, most = target.slices, model.most_parts(Role.TENSOR)
    across = dict.fromkeys([(1, slices, 1, 1), (1, 1, slices, 1), (slices, 1, 1, 1)])
    for ici, dcn in itertools.product(_factorings(target.devices_per_slice, 4), across):
        mesh = Mesh(PIPELINE_AXES, ici, dcn)
        stage, _, data, mdl = mesh.sizes.values()
        is_even = not (most % mdl or model.width % data)
        if is_even and model.depth % stage == 0 and stage <= (_MOST_STAGES if stages else 1):
            yield mesh


def _named_meshes(model: Shape, seq_len: int, target: Target) -> Iterator[Mesh]:
    """The meshes with an expert or a sequence axis. Only replicas cross the DCN."""
    devices = target.devices_per_slice
    for groups, parts in itertools.product(
        _divisors(math.gcd(model.most_parts(Role.EXPERTS) or 1, devices)),
        _divisors(math.gcd(seq_len, devices), max(seq_len // _SHORTEST_PART, 1)),
    ):
        if groups * parts == 1 or devices % (groups * parts):
            continue
        for mdl in _divisors(math.gcd(devices // (groups * parts), model.most_parts(Role.TENSOR))):
            data = devices // (groups * parts * mdl)
            named = {"data": data, "expert": groups, "sequence": parts, "mdl": mdl}
            shapes = {"ICI_MESH_SHAPE": named, "DCN_MESH_SHAPE": {"replica": target.slices}}
            mesh = declared_mesh(cast(Attributes, types.SimpleNamespace(**shapes)))
            if mesh and model.width % (data * groups * parts) == 0:
                yield mesh


def _pipelines(mesh: Mesh, layers: int, batch: int) -> Iterator[Pipeline]:
    """Microbatches of a few sequences a device, with and without a circular schedule."""
    stages, replica, data, _ = mesh.sizes.values()
    rows = batch // (replica * data)
    if stages == 1:
        yield Pipeline(1, 1, 1)
        return
    sizes = [size for size in _divisors(rows) if rows // size >= stages][:3]
    for size, rounds in itertools.product(sizes, _divisors(layers // stages, 4)):
        yield Pipeline(stages, rounds, rows // size)


def _can_feed(batch: int, target: Target) -> bool:
    try:
        return fed_rows(batch, target) < batch + target.devices  # so that few hosts idle
    except InputError:
        return False


class _Space:
    """The layouts that an experiment's class can express."""

    def __init__(self, spec: Spec, work: Workload, target: Target, fixed: Set[str]) -> None:
        if not isinstance(work.model, Shape):
            raise InputError(f"--search lays out transformers, and {spec.name} is none.")
        if not spec.has(Trait.SPMD) or bool(work.layout.pipeline) != spec.has(Trait.PIPELINE):
            raise InputError(
                f"--search varies attributes, and the code of {spec.name} lays it out by itself. "
                "Build it on SpmdTransformer, or Pipelined."
            )
        self.spec, self.work, self.model, self.target = spec, work, work.model, target
        has = (vars(spec.values).keys() - fixed).__contains__
        self.policies = tuple(_POLICIES) if has("CHECKPOINT_POLICY") else (work.layout.remat,)
        self.steps: list[float] = []  # of the layouts with room that were found so far, in order
        self.may_offload = has(_OFFLOAD)
        # In Pax's own pipelines, a scan fails on its summaries.
        may_scan = has("USE_REPEATED_LAYER") and not spec.traits >= {Trait.UPSTREAM, Trait.PIPELINE}
        compiled = sum(size for size, _ in repeats.scans(self.model.kinds))
        may_scan &= compiled == 1 or compiled < self.model.depth
        self.scanned = may_scan or work.layout.scanned
        self.has_stages = spec.has(Trait.PIPELINE)
        self.may_add_axes = not spec.has(Trait.CUSTOM)  # whose code may expect three
        self.may_add_stages = self.may_add_axes and all(
            kind.RUNS_IN_PIPELINE for kind in self.model.kinds
        )
        flash = spec.overridden({"ATTENTION": "flash"})
        takes_flash = has("ATTENTION") and not checks.errors_in(checks.check_structure(flash))
        self.attentions = (False, True) if takes_flash else (work.layout.flash,)
        self.chunks = [work.layout.loss_chunk]
        if has("LOSS_CHUNK_TOKENS") and not work.layout.loss_chunk:
            self.chunks.append(LOSS_CHUNK)
        most = _MOST_PASSES if has("GRADIENT_ACCUMULATION_STEPS") else 1
        if spec.attributes.get(BATCH_TOKENS):  # which may ask for any batch on a small slice
            most = max(most, work.batch // target.devices)
        self.passes = [
            n
            for n in _divisors(work.batch, most)  # validation takes the batch of one pass
            if _can_feed(work.batch, target) and _can_feed(work.batch // n, target)
        ]

    def frames(self, mesh: Mesh, passes: int) -> Iterator[StepChoices]:
        """The layouts on this mesh, before the choices within a layer are made."""
        batch, stages = self.work.batch // passes, mesh.splits[Role.STAGE]
        if batch % (stages * mesh.splits[Role.BATCH]):
            return
        frame = dataclasses.replace(
            self.work.layout, mesh=mesh, scanned=self.scanned, passes=passes
        )
        if self.may_offload:
            frame = dataclasses.replace(frame, offloaded=frozenset())
        if stages == 1 and not self.has_stages:
            mesh = Mesh(AXES, mesh.ici[1:], mesh.dcn[1:]) if mesh.is_listed else mesh
            yield dataclasses.replace(frame, mesh=mesh, embedding_axes=mesh.axes_for(Role.WEIGHTS))
            return
        for pipeline in _pipelines(mesh, self.model.depth, batch):
            yield dataclasses.replace(
                frame,
                pipeline=pipeline,
                stream_io=pipeline.stages > 1 and pipeline.microbatches % pipeline.stages == 0,
                embedding_axes=("replica", "data"),
            )

    def _sized(self, layout: StepChoices) -> tuple[Workload, dict[str, int]]:
        """The loss is chunked where that saves memory that is short."""
        sized = []
        for chunk in self.chunks:
            work = dataclasses.replace(
                self.work, layout=dataclasses.replace(layout, loss_chunk=chunk)
            )
            sized.append((work, memory.hbm_parts(work, self.target)))
            if self._is_roomy(sized[-1][1]):
                break
        return min(sized, key=lambda option: sum(option[1].values()))

    def _is_roomy(self, parts: dict[str, int]) -> bool:
        return sum(parts.values()) <= _HEADROOM * self.target.chip.usable_bytes

    def _offloading(self, layout: StepChoices, parts: dict[str, int]) -> Iterator[StepChoices]:
        """More and more on the host, for a layout that is short of room for its activations."""
        rest = sum(parts.values()) - parts.get("activations", 0)
        can_help = rest < self.target.chip.usable_bytes and layout.flash == self.attentions[-1]
        if self.may_offload and can_help and not layout.pipeline:
            for names in _POLICIES.get(layout.remat, ()):
                yield dataclasses.replace(layout, offloaded=names)

    def _options(self, frame: StepChoices) -> Iterator[tuple[Workload, dict[str, int]]]:
        """Each attention and policy, and the least offloading that makes room for it."""
        for flash in self.attentions:
            for remat in self.policies:
                layout = dataclasses.replace(frame, flash=flash, remat=remat)
                yield (option := self._sized(layout))
                for lighter in self._offloading(layout, option[1]):
                    if self._is_roomy(option[1]):
                        break
                    option = self._sized(lighter)
                if option[0].layout.offloaded != layout.offloaded:
                    yield option
                if not self._is_roomy(option[1]):
                    break

    def _is_hopeless(self, frame: StepChoices) -> bool:
        """Whether it would miss the shortlist even with memory to spare."""
        if len(self.steps) < SHORTLIST:
            return False
        ideal = dataclasses.replace(frame, flash=self.attentions[-1], remat=self.policies[-1])
        parts = timing.step_parts(dataclasses.replace(self.work, layout=ideal), self.target)
        return sum(parts.values()) > _HOPELESS * self.steps[SHORTLIST - 1]

    def estimates(self, mesh: Mesh) -> Iterator[Estimate]:
        """Tries more and more accumulation, until that could not make room for anything faster."""
        for passes in self.passes:
            frames = list(self.frames(mesh, passes))
            found = [
                Estimate(work, self.target, parts, timing.step_parts(work, self.target))
                for frame in itertools.filterfalse(self._is_hopeless, frames)
                for work, parts in self._options(frame)
            ]
            if frames and not found:
                return
            yield from found
            roomy = [each.work.layout for each in found if _has_room(each)]
            for each in filter(_has_room, found):
                bisect.insort(self.steps, each.step_seconds)
            if any(each.remat == self.policies[-1] and not each.offloaded for each in roomy):
                return
            if found and memory.state_bytes(found[0].work) > self.target.chip.usable_bytes:
                return

    def candidate(self, estimate: Estimate) -> Candidate:
        layout, before = estimate.work.layout, self.spec.attributes
        asked = tokens_in(before.get(BATCH_TOKENS))
        if asked:  # these must be stated, since on another mesh the budget would choose them anew
            before |= dict.fromkeys(before.keys() & OF_THE_BATCH, ...)
        each = self.work.batch / layout.passes / self.target.devices
        values: dict[str, object] = {
            "ICI_MESH_SHAPE": layout.mesh.written(layout.mesh.ici),
            "DCN_MESH_SHAPE": layout.mesh.written(layout.mesh.dcn),
            "PERCORE_BATCH_SIZE": each if each % 1 else int(each),
            "PERCORE_EVAL_BATCH_SIZE": None,
            "GRADIENT_ACCUMULATION_STEPS": layout.passes,
            "USE_REPEATED_LAYER": layout.scanned,
            "CHECKPOINT_POLICY": layout.remat,
            "ATTENTION": "flash" if layout.flash else "plain",
            "LOSS_CHUNK_TOKENS": layout.loss_chunk,
        }
        if layout.offloaded != self.work.layout.offloaded:
            values[_OFFLOAD] = in_order(layout.offloaded) or None
        changes = {n: value for n, value in values.items() if before.get(n, value) != value}
        if asked not in (None, a_step := self.work.batch * self.work.seq_len):
            changes[BATCH_TOKENS] = a_step  # another mesh would round it in another way
        adds_pipeline = bool(layout.pipeline) and not self.has_stages
        if pipeline := layout.pipeline:
            values = {
                "NUM_STAGES": pipeline.stages,
                "CIRCULAR_REPEAT": pipeline.repeats,
                "MICROBATCH_SIZE": self.work.batch // layout.passes // pipeline.microbatches,
                "NUM_MICROBATCHES": None,
                "STREAM_IO": layout.stream_io,
                "EMB_W_DATA_DIMS": list(layout.embedding_axes),
                "USE_REPEATED_LAYER": layout.scanned,  # which Pipelined turns off
            }
            changes |= {n: v for n, v in values.items() if adds_pipeline or before[n] != v}
        return Candidate(estimate, changes, adds_pipeline)


def _rank(estimate: Estimate) -> tuple[float, ...]:
    """Those with room to spare by speed, then those that only just fit, then the rest by size."""
    if not estimate.fits:
        return (2, estimate.hbm_bytes, estimate.step_seconds)
    return (not _has_room(estimate), estimate.step_seconds, estimate.hbm_bytes)


def search(
    spec: Spec, work: Workload, target: Target, fixed: Set[str] = frozenset()
) -> list[Candidate]:
    """The best layouts in order, or the nearest if none fits. `fixed` are among CHOICES."""
    space = _Space(spec, work, target, fixed)
    meshes = list(_meshes(space.model, target, stages=space.has_stages or space.may_add_stages))
    if space.may_add_axes and not space.has_stages:
        meshes += _named_meshes(space.model, work.seq_len, target)
    found: list[Estimate] = []
    # A mesh that cuts an axis of the slice loses its rings, so it is a last resort.
    for splits in (False, True):
        if not any(estimate.fits for estimate in found):
            chosen = (m for m in meshes if place(m.ici, target).splits_axes == splits)
            found += (estimate for mesh in chosen for estimate in space.estimates(mesh))
    if any(estimate.fits for estimate in found):
        found = [estimate for estimate in found if estimate.fits]
    candidates = map(space.candidate, sorted(found, key=_rank))
    sound = (c for c in candidates if not checks.errors_in(checks.check(c.applied_to(spec))))
    if best := list(itertools.islice(sound, SHORTLIST)):
        return best
    raise InputError(
        f"No mesh of {target} divides both the global batch of {work.batch} and the model's "
        f"{space.model.layers[0].attention.heads} heads and width of {space.model.width}. Use "
        f"another size of slice, or a global batch that is a multiple of its {target.devices} "
        "devices."
    )
