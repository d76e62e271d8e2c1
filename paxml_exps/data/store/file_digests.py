"""The size and CRC32C of raw files, each of which is read again only once it may have changed.

A bucket lists both for every object, so nothing is read there, and a file has the same digest on a
disk and in a bucket. What was learnt by reading is kept as a memo. That is a text with one entry
for each file: a key that any write to the file changes, and the CRC32C.
"""

import collections
import contextlib
import dataclasses
import logging
import os
import re
import time
from collections.abc import Iterator, MutableMapping, Sequence

import google_crc32c

from paxml_exps import cache, storage
from paxml_exps.data.readers import documents
from paxml_exps.digests import digest_of

_log = logging.getLogger(__name__)

_SECONDS_A_TICK = 2  # of the coarsest clock that a file system has
_WORTH_A_LISTING = 4  # files of one folder, which may hold very many others
_BYTES_A_READ = 4 << 20
_WORTH_A_LINE = 1 << 28  # bytes to read
_ENTRY = re.compile(r"([0-9a-f]{16}):([0-9a-f]{8})")


@dataclasses.dataclass(frozen=True)
class _FileFacts:
    """This much is known of a file without reading it."""

    size: int
    key: str | None  # None for a file so new that another write could leave its times as they are
    crc32c: int | None = None


def _key(*facts: object) -> str:
    return digest_of(facts)[:16]


def _listed(paths: Sequence[str]) -> Iterator[tuple[str, storage.Stat]]:
    folders = collections.defaultdict(list)
    for path in paths:
        if (place := storage.at(path)).is_remote:
            folders[place.parent].append((path, place.name))
    for folder, files in folders.items():
        if len(files) >= _WORTH_A_LISTING:
            with contextlib.suppress(storage.ForbiddenError):  # one may read, yet not list
                stats = folder.stats([name for _, name in files])
                yield from ((path, stats[name]) for path, name in files if name in stats)


def _look(path: str, listed: storage.Stat | None) -> _FileFacts:
    if (place := storage.at(path)).is_remote:
        # A listing leaves out the checksums of objects that have a customer's encryption key.
        found = listed if listed and listed.crc32c is not None else place.stat()
        if found is None:
            raise storage.MissingError(f"Cannot read {path}: there is no such file.")
        return _FileFacts(found.size, _key(str(place), found.version), found.crc32c)
    with documents.naming(path), open(str(place), "rb", buffering=0) as file:
        local = os.fstat(file.fileno())  # NFS asks its server anew when a file is opened
    key = _key(str(place), local.st_ino, local.st_size, local.st_mtime_ns, local.st_ctime_ns)
    return _FileFacts(
        local.st_size, key if time.time() - local.st_ctime >= _SECONDS_A_TICK else None
    )


def _crc32c_of(path: str) -> int:
    crc = 0
    for block in storage.at(path).blocks(_BYTES_A_READ):
        crc = google_crc32c.extend(crc, block)
    return crc


def digests_of(
    paths: Sequence[str], known: MutableMapping[str, str] | None = None, name: str = ""
) -> list[str]:
    """Returns one digest for each file. The memo of these files is kept in the user's cache.

    It is also kept as `known[name]`, for a machine that lacks this cache. It replaces the one that
    was there, so `known` has no entry for a file that has since changed or gone.
    """
    known, entry, cached = {} if known is None else known, f"{_key(*paths)}.memo", ""
    with contextlib.suppress(OSError):
        cached = cache.read("digests", entry).decode(errors="replace")
    remembered = dict(_ENTRY.findall(" ".join([cached, *known.values()])))
    listed = dict(_listed(paths))
    looks = storage.in_parallel(lambda path: _look(path, listed.get(path)), paths)
    files = dict(zip(paths, looks, strict=True))
    crcs = {path: int(remembered[f.key], 16) for path, f in files.items() if f.key in remembered}
    crcs |= {path: file.crc32c for path, file in files.items() if file.crc32c is not None}
    unknown = [path for path in files if path not in crcs]
    if (size := sum(files[path].size for path in unknown)) >= _WORTH_A_LINE:
        _log.info("Reading %s GB of data once, for its checksums.", f"{size / 1e9:,.1f}")
    crcs.update(zip(unknown, storage.in_parallel(_crc32c_of, unknown), strict=True))
    kept = ((f.key, crcs[path]) for path, f in files.items() if f.key and f.crc32c is None)
    known[name] = memo = " ".join(f"{key}:{crc:08x}" for key, crc in kept)
    if memo != cached:
        with contextlib.suppress(OSError):  # it will only be slow again
            cache.write("digests", entry, memo.encode())
    return [f"{files[path].size} {crcs[path]:08x}" for path in paths]
