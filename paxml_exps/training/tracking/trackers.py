"""What a run reports, and the interface of whatever listens."""

import dataclasses

from paxml_exps.formats.record import RunState as RunState
from paxml_exps.formats.spikes import Spike


@dataclasses.dataclass(frozen=True)
class Summary:
    """Reports update number `step`, counted from 1: its batch's loss, and the rate it applied."""

    step: int
    loss: float
    learning_rate: float
    tokens_per_second: float
    grad_norm: float | None = None  # before clipping
    skipped_updates: int | None = None  # in the whole run so far
    # Only with experts: the mean over the layers, and each layer's shares of the tokens.
    balance_loss: float | None = None
    expert_load: list[list[float]] | None = None
    # Only on pairs: means over the batch's pairs, as PairValidation describes them.
    dpo_loss: float | None = None
    dpo_margin: float | None = None
    dpo_accuracy: float | None = None

    def row(self) -> dict[str, object]:
        absent = [] if self.expert_load else ["balance_loss", "expert_load"]
        absent += ["dpo_loss", "dpo_margin", "dpo_accuracy"] if self.dpo_loss is None else []
        return {key: value for key, value in vars(self).items() if key not in absent}


@dataclasses.dataclass(frozen=True)
class Validation:
    """Reports a pass over a validation set, after `step` updates."""

    step: int
    eval_log_pplx: float
    eval_tokens: int
    dataset: str
    complete: bool = True  # False if EVAL_STEPS or EVAL_TIMEOUT_SECONDS cut it short
    # These are None where the ids have no tokenizer that tells their bytes.
    eval_bits_per_byte: float | None = None
    eval_bytes: int | None = None  # of UTF-8, that the scored tokens spell
    eval_text: str | None = None  # a checksum of the text, which is the same for any tokenizer

    def describe(self) -> str:
        bits = self.eval_bits_per_byte
        return (
            f"validation loss {self.eval_log_pplx:.4f} (log-perplexity over "
            f"{'' if self.complete else 'only the first '}{self.eval_tokens:,} tokens of "
            f"{self.dataset}){'' if bits is None else f', {bits:.4f} bits per byte'}"
        )


@dataclasses.dataclass(frozen=True)
class Scores:
    """Holds an evaluation's result after `step` updates.

    A subclass adds a field for each figure.
    """

    step: int

    def _figures(self) -> dict[str, float]:
        return {key: value for key, value in vars(self).items() if key != "step"}

    def row(self) -> dict[str, object]:
        """Returns a row for metrics.jsonl, with the class's name before that of each figure."""
        prefix = type(self).__name__.lower()
        return {"step": self.step, **{f"{prefix}_{k}": v for k, v in self._figures().items()}}

    def curves(self) -> dict[str, float]:
        """Returns the figures that TensorBoard draws, which are those that are no counts."""
        name, figures = type(self).__name__, self._figures().items()
        return {f"{name}/{key}": value for key, value in figures if isinstance(value, float)}

    def describe(self) -> str:
        figures = ", ".join(f"{key} {value:.4g}" for key, value in self._figures().items())
        return f"{type(self).__name__} {figures}"


@dataclasses.dataclass(frozen=True)
class HellaSwag(Scores):
    """Holds the shares of the items whose right ending has the lowest summed and mean loss."""

    items: int
    acc: float
    acc_norm: float
    shortened: int = 0  # items longer than the model's window, scored with less of their context

    def describe(self) -> str:
        return (
            f"HellaSwag acc {self.acc:.4f}, acc_norm {self.acc_norm:.4f} "
            f"({round(self.acc * self.items):,} and {round(self.acc_norm * self.items):,} "
            f"of {self.items:,} items)"
        )


@dataclasses.dataclass(frozen=True)
class PairValidation(Scores):
    """Reports a pass over a validation set of pairs, which has no language-model loss.

    A pair's margin is DPO_BETA times how much more than the reference the model prefers its chosen
    answer, in log-probability. The accuracy is the share of the pairs whose margin is above 0.
    """

    eval_dpo_loss: float
    eval_dpo_margin: float
    eval_dpo_accuracy: float
    eval_pairs: int
    dataset: str
    complete: bool = True

    def row(self) -> dict[str, object]:
        return dataclasses.asdict(self)

    def describe(self) -> str:
        return (
            f"validation DPO loss {self.eval_dpo_loss:.4f}, margin {self.eval_dpo_margin:.4f}, "
            f"accuracy {self.eval_dpo_accuracy:.3f} ({'' if self.complete else 'only the first '}"
            f"{self.eval_pairs:,} pairs of {self.dataset})"
        )


def loss_of(validation: Validation | PairValidation) -> float:
    if isinstance(validation, PairValidation):
        return validation.eval_dpo_loss
    return validation.eval_log_pplx


def figures_of(validation: Validation | PairValidation) -> dict[str, float]:
    """Returns the numbers that a validation measured, by their keys in metrics.jsonl."""
    fields = ((key, value) for key, value in vars(validation).items() if key.startswith("eval_"))
    return {key: value for key, value in fields if isinstance(value, int | float)}


class Tracker:
    """Override what you need. Calls come in order, though not all from one thread."""

    def start(self, step: int, total: int) -> None:
        """Training begins from `step`, which is above 0 after a resume."""

    def step(self, step: int, loss: float, tokens_per_second: float) -> None:
        """This is called for every step, as the devices finish it."""

    def summary(self, summary: Summary) -> None:
        """This is called every SUMMARY_INTERVAL_STEPS, and after the last step."""

    def validation(self, validation: Validation) -> None:
        pass

    def evaluated(self, scores: Scores) -> None:
        """This is called with each result of `evaluations`, and with each PairValidation."""
        if isinstance(scores, HellaSwag):
            self.hellaswag(scores)

    def hellaswag(self, score: HellaSwag) -> None:
        """Override this in place of `evaluated` to get only HellaSwag's scores."""

    def spike(self, spike: Spike) -> None:
        """This is called with each skipped update, each rollback and the like."""

    def went_back(self, step: int) -> None:
        """A rollback has abandoned all that was reported after `step`. Those steps come again."""

    def notice(self, step: int, text: str) -> None:
        """This is called with each warning for the run's record, such as one of a slow host."""

    def finish(self, state: RunState, step: int) -> None:
        pass
