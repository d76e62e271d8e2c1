"""Checksums of arrays, which the hosts add up from their own pieces.

An array's checksum is the sum of its bit patterns, which is the same on any mesh.
"""

import dataclasses
import hashlib
from collections.abc import Iterable, Sequence

import numpy as np

from paxml_exps.training import hosts
from paxml_exps.training.checkpoints.snapshot import HostArray


@dataclasses.dataclass(frozen=True)
class Checksum:
    digest: str
    is_finite: bool


@dataclasses.dataclass(frozen=True)
class Sums:
    """Holds a sum for each of some arrays, modulo 2^32 and without the padding of a mesh."""

    bits: list[int]
    is_finite: list[bool]

    @classmethod
    def of(cls, arrays: Iterable[HostArray]) -> "Sums":
        sums = cls([], [])
        for array in arrays:
            pieces = list(array.own_values())
            words = (piece.view(f"uint{8 * piece.itemsize}") for piece in pieces)
            sums.bits.append(sum(int(each.sum(dtype=np.uint32)) for each in words) % 2**32)
            sums.is_finite.append(all(np.isfinite(piece).all() for piece in pieces))
        return sums

    @classmethod
    def total(cls, parts: Sequence["Sums"]) -> "Sums":
        return cls(
            [sum(column) % 2**32 for column in zip(*(part.bits for part in parts), strict=True)],
            [all(column) for column in zip(*(part.is_finite for part in parts), strict=True)],
        )

    def over_hosts(self) -> "Sums":
        """Adds up the sums of all hosts. Every host must call this."""
        rows = hosts.gather([self.bits, self.is_finite], np.uint32).tolist()
        return Sums.total([Sums(*row) for row in rows])

    def checksum(self, chosen: Sequence[bool]) -> Checksum:
        """Returns one checksum for all the chosen arrays."""
        bits = np.array([0, *(b for b, yes in zip(self.bits, chosen, strict=True) if yes)], "u4")
        is_finite = all(ok for ok, yes in zip(self.is_finite, chosen, strict=True) if yes)
        return Checksum(hashlib.sha256(np.sort(bits).tobytes()).hexdigest()[:16], is_finite)
