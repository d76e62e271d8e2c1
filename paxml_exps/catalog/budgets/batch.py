"""The batch, the passes and the microbatches that BATCH_TOKENS stands for on a mesh."""

import dataclasses
import math
from collections.abc import Iterator

from paxml_exps.catalog.attributes import Attributes
from paxml_exps.catalog.mesh import Mesh, Role, batch_on, microbatch_problem
from paxml_exps.catalog.terms.finding import divisors, either, multiples_near
from paxml_exps.catalog.terms.value_types import MOST_SEQUENCES
from paxml_exps.errors import InputError

EACH, PASSES = "PERCORE_BATCH_SIZE", "GRADIENT_ACCUMULATION_STEPS"
OF_THE_BATCH = (EACH, PASSES, "MICROBATCH_SIZE", "NUM_MICROBATCHES")

_LEEWAY = 0.05  # how far a batch may move to suit the mesh
_DEVICES_A_HOST = 8  # at most. Any hosts can feed a multiple of it


@dataclasses.dataclass(frozen=True, order=True)
class _Pass:
    """One way to divide a step. Of two, the greater is the better one."""

    is_the_stated_one: bool
    suits_validation: bool
    is_shared_evenly: bool
    is_easy_to_feed: bool
    sequences: int
    fills_the_stages: bool
    microbatch: int  # without a pipeline, the whole pass


class _Division:
    """Divides a step into passes and microbatches that are no larger than the stated ones."""

    def __init__(self, experiment: Attributes, mesh: Mesh) -> None:
        self.a, self.mesh = experiment, mesh
        self.largest = batch_on(mesh.devices, experiment.PERCORE_BATCH_SIZE)
        self.microbatch, self.stages = self.largest, mesh.splits[Role.STAGE]
        size, count = (getattr(experiment, name, None) for name in OF_THE_BATCH[2:])
        self.is_pipeline = "stage" in mesh.axes and bool(size) != bool(count)
        if self.is_pipeline:
            self.microbatch = max(self.largest // count, 1) if count else size or 1

    def setting(self, sequences: int, microbatch: int) -> tuple[str, int]:
        """Returns the attribute by which the experiment states its microbatches, and its value."""
        if self.a.NUM_MICROBATCHES:
            return "NUM_MICROBATCHES", sequences // microbatch
        return "MICROBATCH_SIZE", microbatch

    def _suits(self, batch: int, sequences: int, microbatch: int) -> bool:
        return not (
            self.is_pipeline
            and microbatch_problem(self.a, batch, self.setting(sequences, microbatch)[1])
        )

    def passes(self, batch: int) -> Iterator[_Pass]:
        devices, shards = self.mesh.devices, self.mesh.splits[Role.BATCH]
        validated = batch_on(devices, getattr(self.a, "PERCORE_EVAL_BATCH_SIZE", None) or 0)
        for sequences in (n for n in divisors(batch) if n <= self.largest):
            for size in divisors(sequences) if self.is_pipeline else (sequences,):
                if size <= self.microbatch and self._suits(sequences, sequences, size):
                    yield _Pass(
                        is_the_stated_one=(sequences, size) == (self.largest, self.microbatch),
                        suits_validation=self._suits(validated or sequences, sequences, size),
                        is_shared_evenly=size % shards == 0,
                        is_easy_to_feed=sequences % math.gcd(devices, _DEVICES_A_HOST) == 0,
                        sequences=sequences,
                        fills_the_stages=sequences // size >= self.stages,
                        microbatch=size,
                    )

    def best(self, wanted: float) -> tuple[int, _Pass] | None:
        """Returns the batch and its pass. The batch moves only to keep devices from idling."""
        round_of_stages = self.microbatch * self.stages if self.is_pipeline else 1
        near = [*batches_near(wanted, math.lcm(self.mesh.devices, round_of_stages)), round(wanted)]
        batches = dict.fromkeys([int(wanted), *near] if wanted.is_integer() else near)
        found = [(n, way) for n in batches if (way := max(self.passes(n), default=None))]
        busy = (each for each in found if each[1].is_shared_evenly or each[1].is_the_stated_one)
        return next(busy, next(iter(found), None))


def batches_near(wanted: float, devices: int) -> Iterator[int]:
    """Yields the batches that are close enough, first those that the most devices can share."""
    for unit in reversed(divisors(devices)):
        if abs((batch := round(wanted / unit) * unit) - wanted) <= _LEEWAY * wanted:
            yield batch


def batch_for(tokens: int, experiment: Attributes, mesh: Mesh) -> dict[str, object]:
    """Returns the attributes that make a step of about so many tokens, in the fewest passes."""
    length, division = experiment.MAX_SEQ_LEN, _Division(experiment, mesh)
    if not length <= tokens <= MOST_SEQUENCES * length:
        size = "less than one sequence" if tokens < length else f"over {MOST_SEQUENCES:,} sequences"
        raise InputError(
            f"BATCH_TOKENS ({tokens:,}) is {size} of MAX_SEQ_LEN ({length:,}). It counts the "
            f"tokens of one step, such as BATCH_TOKENS={division.largest * length}."
        )
    if (found := division.best(tokens / length)) is None:
        raise InputError(
            f"BATCH_TOKENS ({tokens:,}) makes {round(tokens / length):,} sequence(s), which no "
            f"microbatches spread over the {division.stages} stages. Use BATCH_TOKENS="
            f"{either(multiples_near(tokens, division.largest * length))}."
        )
    batch, way = found
    each = way.sequences / mesh.devices
    values: dict[str, object] = {EACH: each if each % 1 else int(each)}
    values[PASSES] = batch // way.sequences
    if division.is_pipeline:
        values.update([division.setting(way.sequences, way.microbatch)])
    return values
