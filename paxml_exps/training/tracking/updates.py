"""What became of each update. Pax skips one whose gradients are not finite, and says nothing."""

import dataclasses
import logging
from collections.abc import Mapping

import jax

_log = logging.getLogger(__name__)

_STILL_STEPS = 10  # with no gradient at all, before a warning
LOSS_LIMIT = "learning/loss_limit_aggregate_scalar"  # the summary of a step that skips high losses


@dataclasses.dataclass(frozen=True)
class Gradients:
    """Holds one step's figures, still on the devices. Each optimizer of a learner has its own."""

    norms: list[jax.Array]
    are_valid: list[jax.Array]
    loss_limit: jax.Array | None = None

    @classmethod
    def among(cls, summaries: Mapping[str, jax.Array] | None) -> "Gradients":
        def named(part: str) -> list[jax.Array]:
            items = (summaries or {}).items()
            return [value for key, value in items if key.startswith("learning/") and part in key]

        limit = (summaries or {}).get(LOSS_LIMIT)
        return cls(named("raw_grad_norm"), named("is_valid_step"), limit)


class Updates:
    """`most_in_a_row` skipped ones end the run. Without `skips`, the learner applies them all."""

    def __init__(
        self,
        skipped: int = 0,
        in_a_row: int = 0,
        most_in_a_row: int | None = None,
        skips: bool = True,
    ) -> None:
        self.skipped, self.in_a_row = skipped, in_a_row
        self.most_in_a_row, self._skips = most_in_a_row, skips
        self._still = 0
        self.can_be_seen = True

    def add(
        self, step: int, norm: float | None, is_valid: bool | None, *, is_spike: bool | None = None
    ) -> None:
        """A caller that watches for spikes gives `is_spike`, and reports each skip itself."""
        if is_valid is None and self._skips and self.can_be_seen:
            self.can_be_seen = False
            _log.warning(
                "Skipped updates cannot be counted, since the train step does not report them. "
                "Set the task's summary_verbosity to 2 or more."
            )
        is_skipped = bool(is_spike) or (self._skips and is_valid is False)
        self.skipped, self.in_a_row = self.skipped + is_skipped, (self.in_a_row + 1) * is_skipped
        if is_skipped and is_spike is None and self.skipped.bit_count() == 1:  # 1st, 2nd, 4th...
            _log.warning(
                "Update %d was skipped, since its gradient norm is %s. That makes %d so far.",
                step,
                "not usable" if norm is None else f"{norm:.4g}",
                self.skipped,
            )
        self._still = self._still + 1 if norm == 0 else 0
        if self._still == _STILL_STEPS:
            _log.warning(
                "The gradient has been zero for the %d steps up to %d, so the model learns "
                "nothing. Look at its loss, and at the weights of its labels.",
                _STILL_STEPS,
                step,
            )

    @property
    def verdict(self) -> str | None:
        """Says why the run must end, or is None if it may go on."""
        if not self.most_in_a_row or self.in_a_row < self.most_in_a_row:
            return None
        return (
            f"{self.in_a_row} update(s) in a row were skipped, since their gradients are not "
            "finite or too large (MAX_SKIPPED_UPDATES)."
        )
