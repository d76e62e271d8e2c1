"""What a step's summaries say of a model's experts."""

import re
from collections.abc import Mapping
from typing import TypedDict

import jax
import numpy as np

from paxml_exps.modeling.balancing import BALANCE, LOAD


class Figures(TypedDict, total=False):
    balance_loss: float
    expert_load: list[list[float]]


def among(summaries: Mapping[str, jax.Array] | None) -> dict[str, list[jax.Array]]:
    """Picks the experts' summaries, by name and in the order of a block's layers.

    They stay on the devices.
    """

    def layer(key: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", key)]

    found = {
        name: [summaries[key] for key in sorted(summaries, key=layer) if f"/{name}_" in key]
        for name in (LOAD, BALANCE)
        if summaries
    }
    return found if found.get(LOAD) else {}


def figures(found: Mapping[str, list[jax.Array]]) -> Figures:
    """Returns the figures for metrics.jsonl. A scan gives each layer of its block once a repeat."""
    if not found:
        return {}
    local = jax.tree.map(lambda array: np.asarray(array.addressable_data(0)), dict(found))
    loads = np.array(local[LOAD], np.float64)
    by_layer = loads.reshape(len(loads), -1, loads.shape[-1]).swapaxes(0, 1)
    return {
        "balance_loss": float(np.mean(local[BALANCE])),
        "expert_load": by_layer.reshape(-1, loads.shape[-1]).round(5).tolist(),
    }
