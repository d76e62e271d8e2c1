"""HellaSwag's items as rows of tokens. The rows depend on no batch size and no number of hosts."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from paxml_exps.data.hellaswag_file import ENDINGS, Item
from paxml_exps.errors import InputError

UNSCORED = -1
_LANES = 128  # a TPU pads to this anyway


@dataclasses.dataclass(frozen=True)
class _Window:
    """Predicts each of its tokens but the first. The last `scored` of them count for `choice`."""

    tokens: list[int]
    scored: int
    choice: int  # ENDINGS x the item's number + the ending's


@dataclasses.dataclass(frozen=True)
class Rows:
    """The arrays are [rows, length]."""

    ids: np.ndarray
    labels: np.ndarray
    segment_ids: np.ndarray  # 0 in padding
    segment_pos: np.ndarray
    choices: np.ndarray  # whose loss the token adds to, or UNSCORED
    answers: np.ndarray  # [items]
    shortened: int  # items that lost context, since they are longer than a window

    def __len__(self) -> int:
        return len(self.ids)

    def losses(self, token_losses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The sum and the mean over each ending's tokens, as [items, ENDINGS]."""
        scored = self.choices != UNSCORED
        sums = np.bincount(self.choices[scored], token_losses[scored].astype(np.float64))
        means = sums / np.bincount(self.choices[scored])
        return sums.reshape(-1, ENDINGS), means.reshape(-1, ENDINGS)


def _windows(tokens: list[int], first: int, choice: int, length: int) -> Iterator[_Window]:
    """Scores tokens[first:]. An ending that is itself too long goes half a window at a time."""
    stride = length if len(tokens) - first <= length else max(length // 2, 1)
    for end in range(len(tokens), first, -stride):
        yield _Window(tokens[max(end - length - 1, 0) : end], min(stride, end - first), choice)


def _first_scored(context: list[int], wholes: list[list[int]], item: Item) -> int:
    """Where the tokens leave the context's own. A tokenizer may join text across that border."""
    columns = zip(context, *wholes, strict=False)
    shared = len(list(itertools.takewhile(lambda tokens: len(set(tokens)) == 1, columns)))
    first = min(max(shared, 1), min(map(len, wholes)) - 1)
    if first < 1:
        raise InputError(
            f"The tokenizer makes fewer than two tokens of the item {item.context[:40]!r} with an "
            "ending, so it cannot be scored. Remove it from the file."
        )
    return first


def _packed(windows: list[_Window], length: int) -> list[list[_Window]]:
    """Fills each row with the longest windows that still fit."""
    by_size = collections.defaultdict(list)
    for window in windows:
        by_size[len(window.tokens) - 1].append(window)
    rows = []
    while by_size:
        row, room = [], length
        while size := max((size for size in by_size if size <= room), default=0):
            row.append(by_size[size].pop())
            room -= size
            if not by_size[size]:
                del by_size[size]
        rows.append(row)
    return rows


def _filled(rows: list[list[_Window]], length: int) -> np.ndarray:
    ids, labels, segment_ids, segment_pos, choices = arrays = np.zeros(
        (5, len(rows), length), np.int32
    )
    choices[:] = UNSCORED
    for number, row in enumerate(rows):
        end = 0
        for segment, window in enumerate(row, 1):
            start, end = end, end + len(window.tokens) - 1
            place = number, slice(start, end)
            ids[place], labels[place] = window.tokens[:-1], window.tokens[1:]
            segment_ids[place], segment_pos[place] = segment, np.arange(end - start)
            choices[number, end - window.scored : end] = window.choice
    return arrays


def lay_out(
    items: Sequence[Item],
    encode: Callable[[list[str]], Sequence[Any]],
    *,
    max_length: int,
    may_pack: bool,
) -> Rows:
    """`may_pack` says that the model keeps the segments of a row apart."""
    texts = [(item.context, *(f"{item.context} {end}" for end in item.endings)) for item in items]
    encoded = (np.asarray(ids).tolist() for ids in encode([t for group in texts for t in group]))
    windows, shortened = list[_Window](), 0
    for number, item in enumerate(items):
        context, *wholes = (next(encoded) for _ in range(1 + ENDINGS))
        first = _first_scored(context, wholes, item)
        shortened += max(map(len, wholes)) - 1 > max_length
        for choice, tokens in enumerate(wholes, ENDINGS * number):
            windows += _windows(tokens, first, choice, max_length)
    longest = max(len(window.tokens) - 1 for window in windows)
    length = min(longest + -longest % _LANES, max_length)
    rows = _packed(windows, length) if may_pack else [[window] for window in windows]
    ids, labels, segment_ids, segment_pos, choices = _filled(rows, length)
    answers = np.array([item.label for item in items])
    return Rows(ids, labels, segment_ids, segment_pos, choices, answers, shortened)
