"""The order in which a store is read.

Users' runs depend on it: one that resumes under a later release must get the same batches. So it
rests only on BLAKE2 and integer arithmetic, and on no library's random numbers. Never change it.
"""

import hashlib

import numpy as np

_ROUNDS = 8


def _keys(seed: int, epoch: int, purpose: str) -> np.ndarray:
    return np.frombuffer(hashlib.blake2b(f"{purpose} {seed} {epoch}".encode()).digest(), "<u8")


def _mixed(values: np.ndarray) -> np.ndarray:
    """Scrambles the bits with the finaliser of SplitMix64."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def shuffled(places: np.ndarray, size: int, seed: int, epoch: int) -> np.ndarray:
    """Returns what a permutation of range(`size`) holds at `places`, without making the rest.

    A Feistel network permutes the next power of four. Values past `size` go through it again.
    """
    half = np.uint64(max((size - 1).bit_length() + 1, 2) // 2)
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = _keys(seed, epoch, "order")[:_ROUNDS]
    values, pending = places.astype(np.uint64), np.arange(len(places))
    while len(pending):
        left, right = values[pending] >> half, values[pending] & mask
        for key in keys:
            left, right = right, left ^ (_mixed(right + key) & mask)
        values[pending] = left << half | right
        pending = pending[values[pending] >= np.uint64(size)]
    return values.astype(np.int64)


def windows_an_epoch(tokens: int, length: int) -> int:
    return -(-tokens // length)


def window_starts(rows: np.ndarray, *, tokens: int, length: int, seed: int) -> np.ndarray:
    """Returns where each of a run's `rows` begins, in a ring of `tokens`.

    Each epoch cuts the ring from another place, so that no token is always first in its window,
    where it is not scored.
    """
    windows = windows_an_epoch(tokens, length)
    epochs, places = np.divmod(rows, windows)
    starts = np.empty(len(rows), np.int64)
    for epoch in np.unique(epochs).tolist():
        now = epochs == epoch
        origin = int(_keys(seed, epoch, "origin")[0]) % tokens
        starts[now] = (origin + shuffled(places[now], windows, seed, epoch) * length) % tokens
    return starts
