"""HellaSwag's items as rows of tokens."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from paxml_exps.data import scored_rows
from paxml_exps.data.hellaswag_file import ENDINGS, Item
from paxml_exps.errors import InputError


@dataclasses.dataclass(frozen=True)
class Rows(scored_rows.ScoredRows):
    """Holds HellaSwag's rows. A choice's number is ENDINGS x its item's, plus its ending's."""

    answers: np.ndarray  # [items]
    shortened: int  # items that lost context, since they are longer than a window

    def losses(self, token_losses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the sum and the mean over each ending's tokens, as [items, ENDINGS]."""
        sums = self.sums(token_losses)
        means = sums / self.sums(np.ones_like(token_losses))
        return sums.reshape(-1, ENDINGS), means.reshape(-1, ENDINGS)


def _first_scored(context: list[int], wholes: list[list[int]], item: Item) -> int:
    """Returns where the tokens first differ from those of the context alone.

    A tokenizer may join text across that border.
    """
    for ending, whole in zip(item.endings, wholes, strict=True):
        if whole == context[: len(whole)]:
            raise InputError(
                f"The tokenizer makes no token of the ending {ending[:40]!r} of the item "
                f"{item.context[:40]!r}, so it cannot be scored. Remove the item from the file."
            )
    columns = zip(context, *wholes, strict=False)
    shared = len(list(itertools.takewhile(lambda tokens: len(set(tokens)) == 1, columns)))
    first = min(max(shared, 1), min(map(len, wholes)) - 1)
    if first < 1:
        raise InputError(
            f"The tokenizer makes fewer than two tokens of the item {item.context[:40]!r} with an "
            "ending, so it cannot be scored. Remove it from the file."
        )
    return first


def lay_out(
    items: Sequence[Item],
    encode: Callable[[list[str]], Sequence[np.ndarray | list[int]]],
    *,
    max_length: int,
    may_pack: bool,
) -> Rows:
    texts = [(item.context, *(f"{item.context} {end}" for end in item.endings)) for item in items]
    encoded = (np.asarray(ids).tolist() for ids in encode([t for group in texts for t in group]))
    scored, shortened = list[scored_rows.Text](), 0
    for item in items:
        context, *wholes = (next(encoded) for _ in range(1 + ENDINGS))
        first = _first_scored(context, wholes, item)
        shortened += max(map(len, wholes)) - 1 > max_length
        scored += [(tokens, first) for tokens in wholes]
    rows = scored_rows.pack(scored, max_length=max_length, may_pack=may_pack)
    answers = np.array([item.label for item in items])
    return Rows(**vars(rows), answers=answers, shortened=shortened)
