"""Files on a disk or in a bucket, behind one interface that keeps to a bucket's rules.

A bucket has no rename and no lock, takes one write a second to an object, and fails now and then.
"""

import os
from pathlib import Path

from paxml_exps.errors import InputError
from paxml_exps.storage.disk import OnDisk
from paxml_exps.storage.errors import (
    ConflictError,
    ForbiddenError,
    FullError,
    MissingError,
    NoBucketError,
    StorageError,
    UnavailableError,
)
from paxml_exps.storage.location import Location, Stat, in_parallel
from paxml_exps.storage.retrying import briefly, patience

__all__ = [
    "Address",
    "ConflictError",
    "ForbiddenError",
    "FullError",
    "Location",
    "MissingError",
    "NoBucketError",
    "OnDisk",
    "Stat",
    "StorageError",
    "UnavailableError",
    "absolute",
    "at",
    "briefly",
    "in_parallel",
    "patience",
]

Address = str | os.PathLike[str] | Location


def at(address: Address) -> Location:
    """Returns the location of a path on a disk, or of gs://BUCKET/PATH, without accessing it."""
    if isinstance(address, Location):
        return address
    text = os.fspath(address)
    scheme, separator, rest = text.partition("://")
    if separator and scheme == "gs":
        from paxml_exps.storage.cloud.bucket import InBucket  # a disk needs none of it

        return InBucket.parse(rest)
    if separator or text.lower().startswith("gs:"):
        raise InputError(f"{text} is neither a path on a disk nor gs://BUCKET/PATH. Use either.")
    return OnDisk(Path(os.path.abspath(os.path.expanduser(text))))


def absolute(location: str) -> str:
    """Returns a path that holds from any folder. A URL stays as it is."""
    return location if "://" in location else str(at(location))
