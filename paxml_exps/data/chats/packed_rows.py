"""The rows of whole examples that a store of chats gives, and the batch fields of such a row."""

import functools

import numpy as np

from paxml_exps.catalog.corpora import packing
from paxml_exps.data.store import order, read_ahead
from paxml_exps.data.store.reading import TokenStore
from paxml_exps.errors import InputError
from paxml_exps.formats.manifest import COPY_AGAIN
from paxml_exps.formats.stored_chats import ID_BITS, PAIR_SIDES, REJECTED, TRAINED


class PackedRows:
    """Every epoch has each example once, in rows of the same patterns of lengths.

    An epoch shuffles the rows anew, and deals out the examples of each length anew. Row N depends
    only on the store, the row's size, the seed and N. Without a seed, nothing is shuffled.
    """

    def __init__(self, store: TokenStore, split: str, size: int, seed: int | None) -> None:
        assert store.manifest.chats
        examples, self._seed = store.manifest.chats.split(split), seed
        if said := store.manifest.chats.too_long(size, [split], store.folder):
            raise InputError(said)
        self._tokens = store.split(split)
        self._lengths = np.concatenate([*self._tokens.document_lengths()]).astype(np.int32)
        self._starts = np.cumsum(self._lengths, dtype=np.int64) - self._lengths
        patterns = packing.patterns(examples.lengths, size)
        # A slot is the place of one example. The slots of each row follow those of the last.
        slots = np.concatenate([np.tile(each.lengths, each.rows) for each in patterns])
        if not np.array_equal(np.sort(slots), np.sort(self._lengths)):
            raise InputError(f"{store.folder} is damaged: its lengths differ. {COPY_AGAIN}")
        self._slots_by_length = np.argsort(slots, kind="stable")
        counts = np.repeat([len(p.lengths) for p in patterns], [p.rows for p in patterns])
        self._first_slots, self.rows = np.concatenate([[0], np.cumsum(counts)]), len(counts)
        self._epoch = functools.lru_cache(2)(self._deal)

    def _order(self, count: int, epoch: int) -> np.ndarray:
        places = np.arange(count)
        return places if self._seed is None else order.shuffled(places, count, self._seed, epoch)

    def _deal(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The order of the rows, and the example in each slot."""
        examples = self._order(len(self._lengths), epoch)
        dealt = np.empty_like(examples)
        dealt[self._slots_by_length] = examples[np.argsort(self._lengths[examples], kind="stable")]
        return self._order(self.rows, epoch), dealt

    def examples(self, number: int) -> np.ndarray:
        """Returns the examples of a row. Its number counts on from epoch to epoch."""
        epoch, place = divmod(number, self.rows)
        rows, dealt = self._epoch(epoch)
        return dealt[slice(*self._first_slots[rows[place] : rows[place] + 2])]

    def lengths(self, number: int) -> list[int]:
        return self._lengths[self.examples(number)].tolist()

    def reads(self, number: int, out: np.ndarray) -> list[read_ahead.Read]:
        """Returns the reads that put the examples of a row into `out`, as they are stored."""
        examples = self.examples(number)
        places = np.split(out, np.cumsum(self._lengths[examples]))[:-1]
        pairs = zip(places, self._starts[examples].tolist(), strict=True)
        return [functools.partial(self._tokens.copy_to, place, start) for place, start in pairs]


def fields_of(tokens: np.ndarray, lengths: list[int]) -> dict[str, np.ndarray]:
    """The batch fields of one row, which holds examples of these lengths as they are stored.

    Each conversation is a segment of its own. Only the space after the last one is padding, so
    the model attends to the tokens that are not trained, and experts take them like any others.
    """
    places = np.arange(len(tokens), dtype=np.int32)
    is_real, is_rejected = places < sum(lengths), (tokens & REJECTED) > 0
    begins_example = np.isin(places, np.cumsum([0, *lengths[:-1]]))
    is_first = begins_example | np.diff(is_rejected, prepend=False)
    pair_numbers = np.where(is_real, np.cumsum(begins_example, dtype=np.int32), 0)
    # No segment begins with a trained token, so none is asked to predict the next segment.
    following = np.append(tokens[1:], np.int32(0))
    return {
        "ids": tokens & ID_BITS,
        "labels": following & ID_BITS,
        "weights": ((following & TRAINED) > 0).astype(np.float32),
        "paddings": (~is_real).astype(np.float32),
        "segment_ids": is_real * np.cumsum(is_first, dtype=np.int32),
        "segment_pos": is_real * (places - np.maximum.accumulate(is_first * places)),
        PAIR_SIDES: np.where(is_rejected, -pair_numbers, pair_numbers),
    }
