"""A parametrized run's weights as those of a standard model with the same logits."""

from collections.abc import Iterator, Mapping

import numpy as np

from paxml_exps.catalog.attributes import Attributes
from paxml_exps.catalog.parametrization import Multipliers
from paxml_exps.errors import InputError
from paxml_exps.exchange.hf.mapping.places import Place

# By NORM_POLICY, the parts whose outputs a layer adds to the residual stream.
_ENDS_OF_BRANCHES = {
    "pre": ("self_attention.post", "ff_layer.ffn_layer2"),
    "post": ("layer_norm", "ff_layer.layer_norm"),
    "primer_hybrid": ("post_layer_norm", "ff_layer.post_layer_norm"),
}


class Folded(Mapping[str, np.ndarray]):
    """Multiplies the weights of the last linear part before each multiplier, as they are read.

    The logits' multiplier goes into the last norm, since their matrix may be the embedding too.
    """

    def __init__(
        self, weights: Mapping[str, np.ndarray], multipliers: Multipliers, a: Attributes
    ) -> None:
        queries = "self_attention.query" + ".query_norm" * bool(a.QK_NORM)
        ends = _ENDS_OF_BRANCHES[a.NORM_POLICY or "pre"] if multipliers.branches != 1 else ()
        factors = dict.fromkeys(ends, multipliers.branches)
        factors |= {queries: multipliers.queries, "final_ln": multipliers.logits}
        self._weights = weights
        self._factors = {f"{part}.": factor for part, factor in factors.items() if factor != 1}
        if missing := sorted(self._factors.keys() - set(map(self._part_of, weights))):
            raise InputError(
                f"The model has no {missing[0]}* to fold PARAMETRIZATION's multiplier into, so an "
                "export would compute something else. Export a model with the recipe's own layers."
            )

    def _part_of(self, name: str) -> str:
        return next(filter(name.lstrip("0123456789.").startswith, self._factors), "")

    def _factor(self, name: str) -> float:
        return self._factors.get(self._part_of(name), 1)

    def require_room_in(self, dtype: str, places: Mapping[str, Place]) -> None:
        """Refuses to round a folded norm that the family stores less 1, which hides its factor."""
        for name, place in places.items():
            is_less_one = name.endswith(".scale") and not place.offset
            if dtype != "float32" and is_less_one and self._factor(name) != 1:
                raise InputError(
                    f"In {dtype}, this family's norms would lose much of the factors that "
                    "PARAMETRIZATION folds into them. Export it with --dtype float32."
                )

    def __getitem__(self, name: str) -> np.ndarray:
        if (factor := self._factor(name)) == 1:
            return self._weights[name]
        offset = np.float32(name.endswith(".scale"))  # a norm stores its scale less 1
        return (self._weights[name].astype(np.float32) + offset) * np.float32(factor) - offset

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)
