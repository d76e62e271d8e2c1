"""What a step's summaries say of a model's experts."""

from collections.abc import Mapping
from typing import TypedDict

import jax
import numpy as np

from paxml_exps.modeling.balancing import BALANCE, LOAD
from paxml_exps.modeling.stacking.numbering import in_order


class Figures(TypedDict, total=False):
    balance_loss: float
    expert_load: list[list[float]]


def among(summaries: Mapping[str, jax.Array] | None) -> dict[str, list[jax.Array]]:
    """Picks the experts' summaries, by name and in the order of the layers.

    They stay on the devices.
    """

    def layer(key: str) -> list[list[int]]:
        """A scan's repeat stands last in the key, but counts before the place in its block."""
        stack, _, rest = key.partition("x_layers")
        return [in_order(stack), in_order(rest)[::-1]]

    found = {
        name: [summaries[key] for key in sorted(summaries, key=layer) if f"/{name}_" in key]
        for name in (LOAD, BALANCE)
        if summaries
    }
    return found if found.get(LOAD) else {}


def figures(found: Mapping[str, list[jax.Array]]) -> Figures:
    """Returns the figures for metrics.jsonl."""
    if not found:
        return {}
    local = jax.tree.map(lambda array: np.asarray(array.addressable_data(0)), dict(found))
    loads = np.array([load.ravel() for load in local[LOAD]], np.float64)
    return {
        "balance_loss": float(np.mean(local[BALANCE])),
        "expert_load": loads.round(5).tolist(),
    }
