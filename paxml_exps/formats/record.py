"""The types of run.json: what a run is made of, what it was made of before, and how it stands.

None stands for what is not known, since an earlier release did not record it, or since it cannot be
told without the run's own machines.
"""

import enum
from collections.abc import Mapping
from typing import Any

import msgspec

from paxml_exps.formats.spikes import Spike, SpikeKind


class RunState(str, enum.Enum):
    RUNNING = "running"
    FINISHED = "finished"
    TARGET_REACHED = "target_reached"
    PREEMPTED = "preempted"
    DIVERGED = "diverged"
    FAILED = "failed"


class Input(msgspec.Struct, frozen=True):
    """The training batches. The texts are digests."""

    global_batch: int | None = None
    seq_len: int | None = None
    data: str | None = None
    tokenizer: str | None = None
    contents: str | None = None  # of raw files, whose `data` does not cover every byte
    vocabulary: str | None = None  # of a SeqIO task of the user's own
    hosts: int | None = None  # only for an input whose order depends on their number
    is_stored: bool = False


class FirstWeights(msgspec.Struct, frozen=True):
    """The checkpoint that a run started from."""

    given: str  # as the user named it
    step: int
    checksum: str | None = None
    run_id: str | None = None

    def __str__(self) -> str:
        return f"{self.given} at step {self.step}"


class Makeup(msgspec.Struct, frozen=True, kw_only=True):
    """What a run is made of, by content."""

    experiment: str
    attributes: dict[str, Any]
    stated: dict[str, str] | None = None  # the attributes that the user set, each with where
    release: str | None = None  # whose defaults the other attributes have
    recipes: list[str] | None = None
    code: dict[str, dict[str, str]] = {}  # by part, the fields that the user's own code decides
    input: Input = Input()
    validation: dict[str, str] = {}  # a digest of each set
    validation_contents: dict[str, str] = {}
    first_weights: FirstWeights | None = None
    working_directory: str = ""

    @property
    def tokens_of_a_step(self) -> int:
        """Returns 0 if the record does not tell."""
        return (self.input.global_batch or 0) * (self.input.seq_len or 0)

    def replaced(self, **fields: object) -> "Makeup":
        own = {name: getattr(self, name) for name in Makeup.__struct_fields__}
        return msgspec.structs.replace(Makeup(**own), **fields)

    def to_json(self) -> dict[str, object]:
        return msgspec.to_builtins(self.replaced())


class Period(msgspec.Struct, frozen=True):
    """The steps up to `until`, after those of the period before."""

    until: int
    made_of: Makeup


class Ending(msgspec.Struct, frozen=True):
    state: RunState
    step: int


class Seconds(msgspec.Struct, frozen=True):
    total: float
    start: float
    saves: float


class Start(msgspec.Struct, frozen=True):
    time: str
    step: int
    after: Ending | None = None
    changed: dict[str, tuple[object, object]] = {}
    host: str | None = None
    steps: int | None = None  # the step at which it was to end
    reached: int = 0
    abandoned: int = 0  # the steps that its rollbacks gave up
    loss: float | None = None
    seconds: Seconds | msgspec.UnsetType = (
        msgspec.UNSET
    )  # earlier releases did not time their starts


class Notice(msgspec.Struct, frozen=True):
    step: int
    text: str


class Hardware(msgspec.Struct, frozen=True):
    kind: str
    devices: int
    target: str | None = None
    slices: int | None = None


class PlannedSpeed(msgspec.Struct, frozen=True):
    mfu: float
    tokens_per_second: float


class Import(msgspec.Struct, frozen=True, kw_only=True):
    """The model that `hf import` made a job folder from."""

    model: str | None = None  # as the user named it
    revision: str | None = None
    model_type: str
    params: int | None = None
    dtype: str | None = None  # of its tensors
    positions: int | None = None  # the longest sequence that its config allows
    tokenizer: str  # the name of that file in the job folder
    part_of: str | None = None  # the model_type of the model, if only its text part was imported
    adapter: str | None = None  # as the user named it
    replaced: tuple[str, ...] = ()  # the model's weights that the adapter has changed


class Average(msgspec.Struct, frozen=True):
    """What `average` made a job folder from."""

    checkpoints: list[FirstWeights]
    params: int
    tokenizer: str | None  # the path of that file within the job folder


class RunRecord(Makeup, frozen=True, kw_only=True):
    """The keys of run.json that we read. Its own makeup is that of the latest start that trained.

    It leaves out the keys that it does not know, so the file is never rewritten from it.
    """

    format_version: int
    state: RunState
    step: int
    run_id: str | None = None
    saved_step: int | None = None
    history: list[Period] | None = None  # a branch's begins with its parent's
    starts: list[Start] = []
    notices: list[Notice] = []
    spikes: list[Spike] = []
    hardware: Hardware | None = None
    compiler_options: dict[str, str] | None = None  # only on a TPU
    plan: PlannedSpeed | None = None
    versions: dict[str, str | None] = {}
    imported: Import | None = None
    averaged: Average | None = None  # an average of imports has both
    initial_positions: int | None = None  # the longest sequence that its first weights took
    # These are the ids before and after each document. Earlier releases did not record them.
    bos_id: int | msgspec.UnsetType | None = msgspec.UNSET
    eos_id: int | msgspec.UnsetType | None = msgspec.UNSET

    @classmethod
    def of(cls, record: Mapping[str, object]) -> "RunRecord":
        return msgspec.convert(record, cls)

    @property
    def has_only_weights(self) -> bool:
        """Tells whether the folder is an import or an average, and so holds no run."""
        return bool(self.imported or self.averaged)

    def with_makeup(self, made_of: Makeup) -> "RunRecord":
        fields = {name: getattr(made_of, name) for name in Makeup.__struct_fields__}
        return msgspec.structs.replace(self, **fields)

    @property
    def rollbacks(self) -> int:
        return sum(each.kind is SpikeKind.ROLLBACK for each in self.spikes)

    @property
    def periods(self) -> list[Period]:
        """Returns the periods before the present one. Formats 1 and 2 record only the changes."""
        if self.history is not None:
            return self.history
        found, attributes = list[Period](), self.attributes
        for start in reversed(self.starts):
            if start.changed:
                attributes = attributes | {name: was for name, (was, _) in start.changed.items()}
                until = min([start.step, *(later.until for later in found)])
                found.insert(0, Period(until, self.replaced(attributes=attributes)))
        return found

    def at(self, step: int) -> Makeup:
        """Returns what the run was made of as it took that step."""
        return next((each.made_of for each in self.periods if step <= each.until), self.replaced())

    def up_to(self, step: int) -> list[Period]:
        """Returns the periods of the run's first steps. The last of them ends at `step`."""
        earlier = {each.until: each for each in reversed(self.periods) if 0 < each.until < step}
        return [*reversed(earlier.values()), *[Period(step, self.at(step))] * (step > 0)]

    def tokens_at(self, step: int) -> int | None:
        """Counts the tokens that the run and any parent have trained on by that step."""
        tokens = begins = 0
        for period in self.up_to(step):
            if not (a_step := period.made_of.tokens_of_a_step):
                return None
            tokens += (period.until - begins) * a_step
            begins = period.until
        return tokens
