"""An object, or all the objects under a prefix, in a Cloud Storage bucket."""

import contextlib
import dataclasses
import functools
import hashlib
import io
import posixpath
import re
import uuid
from collections.abc import Collection, Iterator, Sequence
from typing import IO, TYPE_CHECKING
from urllib.parse import quote

from paxml_exps.errors import InputError
from paxml_exps.storage import errors
from paxml_exps.storage.cloud import credentials, gzipped
from paxml_exps.storage.location import ABSENT, MOVING, Location, Reader, Stat, in_parallel

if TYPE_CHECKING:
    from paxml_exps.storage.cloud.client import Service, StoredObject

_NAME = re.compile(r"[a-z0-9][a-z0-9._-]*[a-z0-9]")
_known_buckets = set[str]()


def _service() -> "Service":
    from paxml_exps.storage.cloud import client  # which is slow to import

    return client.service()


@dataclasses.dataclass(frozen=True)
class InBucket(Location):
    bucket: str
    key: str  # without a slash at either end
    is_remote = True

    @classmethod
    def parse(cls, address: str) -> "InBucket":
        """Takes what follows gs://."""
        bucket, _, key = address.partition("/")
        if not _NAME.fullmatch(bucket):
            raise InputError(
                f"gs://{address} names no bucket. Use gs://BUCKET/PATH, with lower-case letters, "
                "digits, dots, dashes and underscores in BUCKET."
            )
        return cls(bucket, "") / key

    def __str__(self) -> str:
        return f"gs://{self.bucket}/{self.key}".rstrip("/")

    def __truediv__(self, name: str) -> "InBucket":
        return InBucket(self.bucket, posixpath.normpath(f"/{self.key}/{name}").strip("/"))

    @property
    def parent(self) -> "InBucket":
        return self / ".."

    @property
    def prefix(self) -> str:
        """Returns what the key of every object in this folder starts with."""
        return self.key and f"{self.key}/"

    @property
    def resource(self) -> str:
        """Returns this object's path in the JSON API."""
        return f"/b/{self.bucket}/o/{quote(self.key, safe='')}"

    def _no_bucket(self) -> errors.NoBucketError:
        return errors.NoBucketError(
            f"The bucket gs://{self.bucket} does not exist. Check its name, or make it: "
            f"gcloud storage buckets create gs://{self.bucket}"
        )

    def _missing(self) -> errors.MissingError:
        """A 404 does not say whether the object is missing, or its bucket."""
        if self.bucket not in _known_buckets:
            with contextlib.suppress(errors.ForbiddenError):  # one may read, yet not list
                self.is_folder()
            _known_buckets.add(self.bucket)
        return errors.MissingError(f"{self} does not exist.")

    def _pages(
        self, delimiter: str | None = None, size: int | None = None
    ) -> Iterator[tuple[list["StoredObject"], Sequence[str]]]:
        try:
            for page in _service().pages(self, delimiter, size):
                _known_buckets.add(self.bucket)
                yield page
        except errors.MissingError:
            raise self._no_bucket() from None

    def _items(self) -> list["StoredObject"]:
        """Lists all objects below, with the empty ones that some tools leave for folders."""
        return [item for items, _ in self._pages() for item in items]

    def _names(self) -> list[str]:
        return [item.key.removeprefix(self.prefix) for item in self._items()]

    def _object(self, name: str) -> "InBucket":
        return InBucket(self.bucket, self.prefix + name)

    def _item(self) -> "StoredObject | None":
        try:
            return _service().describe(self) if self.key else None
        except errors.MissingError:
            self._missing()
            return None

    def _source_of(self, item: "StoredObject") -> tuple[str, str, gzipped.Download]:
        place, version = InBucket(self.bucket, item.key), item.stat.version
        return (
            str(place),
            version,
            functools.partial(_service().download, place, if_version=version),
        )

    def _stats(self, items: Sequence["StoredObject"]) -> dict[str, Stat]:
        """Returns each object's stat by its key.

        A gzipped one gets its unpacked size and checksum.
        """

        def unpacked(item: "StoredObject") -> tuple[str, Stat]:
            size, crc32c = gzipped.size_and_crc32c(*self._source_of(item))
            return item.key, dataclasses.replace(item.stat, size=size, crc32c=crc32c)

        found = {item.key: item.stat for item in items}
        if packed := [item for item in items if item.is_gzipped]:
            gzipped.require_affordable(self, sum(item.stat.size for item in packed))
            found.update(in_parallel(unpacked, packed))
        return found

    def stat(self) -> Stat | None:
        return self._stats([item])[item.key] if (item := self._item()) else None

    def stats(self, names: Collection[str]) -> dict[str, Stat]:
        keys = {self.prefix + name for name in names}
        listed = (item for items, _ in self._pages(delimiter="/") for item in items)
        files = self._stats([item for item in listed if item.key in keys])
        return {key.removeprefix(self.prefix): stat for key, stat in files.items()}

    def is_folder(self) -> bool:
        return any(items for items, _ in self._pages(size=1)) or not self.key

    def children(self) -> dict[str, int | None]:
        found: dict[str, int | None] = {}
        for items, prefixes in self._pages(delimiter="/"):
            found.update({key: stat.size for key, stat in self._stats(items).items()})
            found.update({prefix[:-1]: None for prefix in prefixes})
        return {k.removeprefix(self.prefix): v for k, v in found.items() if k != self.prefix}

    def walk(self) -> dict[str, int]:
        files = self._stats([item for item in self._items() if not item.key.endswith("/")])
        return {key.removeprefix(self.prefix): stat.size for key, stat in files.items()}

    def _reader(self) -> Reader:
        """Holds on to the unpacked copy of a gzipped object."""
        copy: gzipped.Copy | None = None

        def read(start: int, length: int | None) -> bytes:
            nonlocal copy
            if length == 0:
                return b""
            if copy is None:
                try:
                    if (content := _service().read(self, start, length)) is not None:
                        return content
                    item = _service().describe(self)
                except errors.MissingError:
                    raise self._missing() from None
                gzipped.require_affordable(self, item.stat.size)
                copy = gzipped.copy_of(*self._source_of(item))
            return copy.read(start, length)

        return read

    def read(self, start: int = 0, length: int | None = None) -> bytes:
        return self._reader()(start, length)

    def _version_holding(self, file: IO[bytes]) -> str | None:
        """Returns the object's version, if it has that file's bytes."""
        if not (found := self.stat()) or found.size != file.seek(0, io.SEEK_END):
            return None
        file.seek(0)
        with contextlib.suppress(errors.MissingError):
            if all(block == file.read(len(block)) for block in self.blocks()) and not file.read(1):
                return found.version
        return None

    def write(self, content: bytes | IO[bytes], *, if_version: str | None = None) -> str:
        if not self.key:
            raise InputError(f"{self} is a bucket. Name a file in it.")
        file = io.BytesIO(content) if isinstance(content, bytes) else content
        try:
            return _service().upload(self, file, if_version)
        except errors.MissingError:
            raise self._no_bucket() from None
        except errors.ConflictError:  # perhaps with our own first try, whose answer was lost
            if version := self._version_holding(file):
                return version
            raise

    def append(self, content: bytes, at: int, spare: "InBucket") -> int:
        """Adds to an object of `at` bytes, by joining it with `spare`. Returns the bytes sent.

        It may be called again after a failure, with the same content or more.
        """
        item = self._item()
        found = self._stats([item])[self.key] if item else Stat(0, ABSENT)
        if at <= found.size <= at + len(content):
            content = content[found.size - at :]
        if item and content and found.size:
            if not item.is_gzipped and self._join(found, content, spare):
                return len(content)
            content = (self.read_if_present() or b"") + content
        if content or not item:
            self.write(content)
        return len(content)

    def _join(self, found: Stat, content: bytes, spare: "InBucket") -> bool:
        """Returns False if there was nothing to join."""
        spare.write(content)
        try:
            _service().join(self, found.version, spare)
        except errors.MissingError:
            return False
        except errors.ConflictError:  # perhaps with our own first try, whose answer was lost
            if not (now := self.stat()) or now.size != found.size + len(content):
                raise
        return True

    def spare_in(self, folder: "InBucket") -> "InBucket":
        """Returns a place for `append` whose name no reader of this object would take for it."""
        return folder / hashlib.sha256(self.key.encode()).hexdigest()[:16]

    def delete(self) -> None:
        with contextlib.suppress(errors.MissingError):
            _service().delete(self)

    def delete_tree(self) -> None:
        in_parallel(InBucket.delete, map(self._object, self._names()))

    def _copy_to(self, target: "InBucket") -> None:
        try:
            _service().copy(self, target)
        except errors.MissingError:
            raise self._missing() from None

    def replace(self, target: Location) -> None:
        assert isinstance(target, InBucket)
        self._copy_to(target)
        self.delete()

    def move_to(self, target: Location, *, leaving: Collection[str] = ()) -> None:
        # From here, so that it still holds in a copy of what lies around both.
        (self / MOVING).write(posixpath.relpath(f"/{target}", f"/{self}").encode())
        self.finish_move(leaving=leaving)

    def finish_move(self, *, leaving: Collection[str] = ()) -> "InBucket | None":
        """All is copied before anything is deleted, so one of the two folders is always whole."""
        if (way := (self / MOVING).read_if_present()) is None:
            return None
        target = self / way.decode()
        names = [name for name in self._names() if name not in (MOVING, *leaving)]
        in_parallel(lambda name: self._object(name)._copy_to(target._object(name)), names)
        in_parallel(InBucket.delete, map(self._object, names))
        (self / MOVING).delete()
        return target

    def require_usable(self, *, writes: bool = False) -> None:
        if writes:
            (probe := self / f".probe-{uuid.uuid4().hex}").write(b"")
            probe.delete()
        elif not self.exists():
            raise self._missing()

    def require_direct_access(self, *, reads: bool = False) -> None:
        credentials.require_known_to_every_client(self)
        if not reads:
            return
        for item in [file] if (file := self._item()) else self._items():
            if item.is_gzipped:
                raise errors.EncodingError(
                    f"{InBucket(self.bucket, item.key)} is stored with the Content-Encoding gzip, "
                    f"which TensorStore and TensorFlow misread. {gzipped.UPLOAD_AGAIN}"
                )

    def kvstore(self) -> dict[str, str]:
        self.require_direct_access()
        return {"driver": "gcs", "bucket": self.bucket, "path": self.prefix}
