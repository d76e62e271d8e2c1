"""The windows that a run trains on, from one store or from a mixture of them."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from paxml_exps.catalog.corpora.drawing import Drawing
from paxml_exps.data.store import order


@dataclasses.dataclass
class TrainingRows:
    """Each corpus gives its windows in the order that it has when it is read alone.

    So a run can take over from one with other corpora or weights: a corpus that both have goes on
    from the rows that it has given.
    """

    corpora: Sequence[tuple[str, int]]  # each one's digest, and its ids
    drawing: Drawing
    length: int
    seed: int
    ahead: Sequence[int] = ()  # how many more rows each has given than the drawing says
    packed: Collection[int] = ()  # the corpora of chats, whose rows go by their number

    def _given(self, rows: int) -> list[int]:
        counts = self.drawing.counts(rows)
        return [a + b for a, b in zip(counts, self.ahead or [0] * len(counts), strict=True)]

    def _keys(self) -> list[str]:
        """Returns a distinct key for each corpus, since a mixture may hold the same store twice."""
        digests = [digest for digest, _ in self.corpora]
        return [digest + "+" * digests[:at].count(digest) for at, digest in enumerate(digests)]

    def given(self, rows: int) -> dict[str, int]:
        """Returns how many of the run's first `rows` each corpus has given, by its digest."""
        return dict(zip(self._keys(), self._given(rows), strict=True))

    def take_over(self, rows: int, given: Mapping[str, int]) -> None:
        counts = self.drawing.counts(rows)
        self.ahead = [given.get(key, 0) - n for key, n in zip(self._keys(), counts, strict=True)]

    def windows(self, firsts: Sequence[int], count: int) -> np.ndarray:
        """Returns the corpus and the start of the `count` rows that follow each of `firsts`.

        For a corpus of chats, the number of its row stands in place of the start.
        """
        if len(self.corpora) == 1:
            places = np.add.outer(firsts, np.arange(count))
            drawn = np.stack([np.zeros_like(places), places], axis=-1)
        else:
            drawn = np.array([self.drawing.draw(first, count) for first in firsts])
        for corpus in np.unique(drawn[..., 0]).tolist():
            own, ahead = drawn[..., 0] == corpus, self.ahead[corpus] if self.ahead else 0
            drawn[own, 1] += ahead
            if corpus not in self.packed:
                tokens = self.corpora[corpus][1]
                drawn[own, 1] = order.window_starts(
                    drawn[own, 1], tokens=tokens, length=self.length, seed=self.seed
                )
        return drawn
