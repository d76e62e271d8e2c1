"""The optimizer that an experiment's attributes choose."""

from collections.abc import Mapping
from typing import Any

_SHAMPOO_STATE = ("SHAMPOO_BLOCK_SIZE", "SHAMPOO_MAX_SIZE")
_STATE_FOLLOWS = {
    "kron": ("KRON_MAX_TRIANGULAR_SIZE", "KRON_MEMORY_SAVE", "KRON_DTYPE"),
    "shampoo": _SHAMPOO_STATE,
    "caspr": _SHAMPOO_STATE,
}


def _has_a_choice(experiment: Any) -> bool:
    """Only our transformers do. Another class may mean something else by these names."""
    return hasattr(experiment, "SCHEDULE_FREE_BETA")


def is_schedule_free(experiment: Any) -> bool:
    return _has_a_choice(experiment) and bool(experiment.SCHEDULE_FREE)


def optimizer_of(experiment: Any) -> str | None:
    """None is Pax's own Adam, which has no schedule-free form."""
    if not _has_a_choice(experiment):
        return None
    return experiment.OPTIMIZER or ("adamw" if experiment.SCHEDULE_FREE else None)


def kron_sides(experiment: Any, sides: tuple[int, int]) -> list[int]:
    """The sides of a matrix that KRON_MEMORY_SAVE leaves a triangular factor, if short enough."""
    return sorted(sides)[: {None: 2, "one_diag": 1, "all_diag": 0}[experiment.KRON_MEMORY_SAVE]]


def state_changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Both values of each attribute that keeps one run from taking the other's optimizer state."""
    names = ("OPTIMIZER", "SCHEDULE_FREE", *_STATE_FOLLOWS.get(now.get("OPTIMIZER") or "", ()))
    values = {name: [before.get(name), now.get(name)] for name in names}
    return {name: [a, b] for name, (a, b) in values.items() if (a or None) != (b or None)}
