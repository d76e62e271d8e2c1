"""Texts whose endings are to be scored, packed into rows. No batch size or host count matters."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

UNSCORED = -1
_LANES = 128  # a TPU pads to this anyway

Text = tuple[list[int], int]  # its tokens, and the first of them that is scored


@dataclasses.dataclass(frozen=True)
class _Window:
    """Predicts each of its tokens but the first. The last `scored` of them count for `choice`."""

    tokens: list[int]
    scored: int
    choice: int  # the number of its text


@dataclasses.dataclass(frozen=True)
class ScoredRows:
    """The arrays are [rows, length]."""

    ids: np.ndarray
    labels: np.ndarray
    segment_ids: np.ndarray  # 0 in padding
    segment_pos: np.ndarray
    choices: np.ndarray  # whose loss the token adds to, or UNSCORED

    def __len__(self) -> int:
        return len(self.ids)

    def sums(self, values: np.ndarray, texts: int = 0) -> np.ndarray:
        """Adds up `values` over each text's scored tokens."""
        scored = self.choices != UNSCORED
        return np.bincount(self.choices[scored], values[scored].astype(np.float64), texts)


def _windows(tokens: list[int], first: int, choice: int, length: int) -> Iterator[_Window]:
    """Scores tokens[first:]. An ending that is itself too long goes half a window at a time."""
    stride = length if len(tokens) - first <= length else max(length // 2, 1)
    for end in range(len(tokens), first, -stride):
        yield _Window(tokens[max(end - length - 1, 0) : end], min(stride, end - first), choice)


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


def pack(texts: Sequence[Text], *, max_length: int, may_pack: bool) -> ScoredRows:
    """`may_pack` says that the model keeps the segments of a row apart."""
    windows = [
        window
        for choice, (tokens, first) in enumerate(texts)
        for window in _windows(tokens, first, choice, max_length)
    ]
    longest = max((len(window.tokens) - 1 for window in windows), default=1)
    length = min(longest + -longest % _LANES, max_length)
    rows = _packed(windows, length) if may_pack else [[window] for window in windows]
    return ScoredRows(*_filled(rows, length))
