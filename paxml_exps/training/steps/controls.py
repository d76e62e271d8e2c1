"""The attributes that the executor reads, rather than Pax's task."""

import dataclasses

from paxml_exps.catalog.attributes import source_of_weights
from paxml_exps.catalog.checks.weights import needing_base
from paxml_exps.catalog.spec import Spec
from paxml_exps.catalog.starting import stated_step
from paxml_exps.provenance.new_weights import NewWeights


@dataclasses.dataclass(frozen=True)
class RunControls:
    initial: str | None
    initial_weights_only: bool
    initial_step: int | None  # None: the checkpoint's own, or 0 for weights alone
    milestone_steps: int | None
    target: float | None
    slow_host_action: str
    slow_host_window: int
    host_timeout_seconds: float | None
    use_ocdbt: bool = True
    seconds_between_saves: float | None = None
    most_skipped_updates: int | None = None
    spike_deviations: float | None = None  # None: the run does nothing about spikes
    most_rollbacks: int = 0
    is_branch: bool = False  # it also takes over the place in the data
    has_base: bool = False  # its checkpoints leave out the frozen ones of its first weights
    new_weights: NewWeights = dataclasses.field(default_factory=NewWeights)

    @classmethod
    def of(cls, spec: Spec, initial: str | None = None) -> "RunControls":
        """`initial` is the exact checkpoint, since the attribute may name a run that moves on."""
        a = spec.values
        return cls(
            initial=initial or source_of_weights(spec.attributes),
            initial_weights_only=not (a.INITIAL_CHECKPOINT or a.BRANCH_FROM),
            initial_step=stated_step(spec),
            milestone_steps=a.CHECKPOINT_MILESTONE_STEPS and int(a.CHECKPOINT_MILESTONE_STEPS),
            target=spec.attributes.get("TARGET_LOG_PPLX"),
            slow_host_action=a.SLOW_HOST_ACTION,
            slow_host_window=a.SLOW_HOST_WINDOW_STEPS,
            host_timeout_seconds=a.HOST_TIMEOUT_SECONDS,
            use_ocdbt=a.CHECKPOINT_OCDBT,
            seconds_between_saves=a.CHECKPOINT_EVERY_MINUTES and 60 * a.CHECKPOINT_EVERY_MINUTES,
            most_skipped_updates=a.MAX_SKIPPED_UPDATES,
            spike_deviations=a.SPIKE_DEVIATIONS if a.SPIKE_RECOVERY else None,
            most_rollbacks=a.MAX_ROLLBACKS,
            is_branch=bool(a.BRANCH_FROM),
            has_base=bool(needing_base(spec)),
            new_weights=NewWeights.of(spec),
        )
