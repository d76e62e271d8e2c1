"""The digest by which job folders know a raw validation set, from pieces spread over its files.

It stays as it is, so that a run of an earlier release still knows its set. `file_digests` covers
every byte.
"""

import hashlib
import os
from collections.abc import Sequence

from paxml_exps import storage
from paxml_exps.digests import digest_of

_MOST_BYTES = 64 << 20
_MOST_FILES = 32  # on a bucket, each takes requests
_PIECES_A_FILE = 4


def _spans(size: int, count: int, length: int) -> list[tuple[int, int]]:
    """Starts and stops of `count` even pieces, from the first byte to the last. Or one of all."""
    if size <= count * length:
        return [(0, size)]
    starts = ((size - length) * number // (count - 1) for number in range(count))
    return [(start, start + length) for start in starts]


def digest_of_files(paths: Sequence[str]) -> str:
    """Returns a digest of all their names, and of all their bytes if they are few and small.

    A packed file ends with a checksum of its text, so there the last piece speaks for the rest.
    """
    places = _spans(len(paths), _MOST_FILES, 1)
    chosen = [path for start, stop in places for path in paths[start:stop]]
    length = _MOST_BYTES // len(chosen) // _PIECES_A_FILE

    def of_file(path: str) -> str:
        file, found = storage.at(path), hashlib.sha256()
        size = stat.size if (stat := file.stat()) else 0  # if it is gone, the read says so
        for start, stop in _spans(size, _PIECES_A_FILE, length):
            found.update(file.read(start, stop - start))
        return f"{size} {found.hexdigest()}"

    told = [*map(os.path.basename, paths), *storage.in_parallel(of_file, chosen)]
    return digest_of(told)
