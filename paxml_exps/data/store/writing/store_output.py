"""The files of a split while they grow, on a disk or in a bucket."""

import abc
import os
import re
import tempfile
from collections.abc import Iterable, Mapping
from typing import IO

from paxml_exps import storage
from paxml_exps.formats.manifest import SHARD_ENDINGS

PARTS = ".parts"


def of_split(names: Iterable[str], split: str) -> list[str]:
    """Returns the names that belong to the split's shards."""
    endings = "|".join(map(re.escape, SHARD_ENDINGS))
    return [name for name in names if re.fullmatch(rf"{split}-\d{{5}}({endings})", name)]


class Output(abc.ABC):
    def __init__(self, folder: storage.Location) -> None:
        self._folder = folder
        self._open: dict[str, IO[bytes]] = {}

    def sizes(self) -> dict[str, int]:
        """Returns how many bytes of each file have outlasted a kill."""
        return {name: size for name, size in self._folder.children().items() if size is not None}

    @abc.abstractmethod
    def go_back(self, split: str, sizes: Mapping[str, int], growing: Iterable[str]) -> None:
        """Leaves of the split only these files, at these sizes. Some of them will grow again."""

    def file(self, name: str) -> IO[bytes]:
        """Returns the open file, positioned at its end. It can be read too."""
        if name not in self._open:
            self._open[name] = self._begin(name)
        self._open[name].seek(0, os.SEEK_END)
        return self._open[name]

    @abc.abstractmethod
    def _begin(self, name: str) -> IO[bytes]: ...

    @abc.abstractmethod
    def sync(self) -> None:
        """Makes all that has been appended outlast a kill."""

    @abc.abstractmethod
    def finish(self, name: str) -> None: ...

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()


class _OnDisk(Output):
    def go_back(self, split: str, sizes: Mapping[str, int], growing: Iterable[str]) -> None:
        present = self.sizes()
        for name in of_split(present, split):
            if name not in sizes:
                (self._folder / name).delete()
            elif present[name] > sizes[name]:
                os.truncate(str(self._folder / name), sizes[name])

    def _begin(self, name: str) -> IO[bytes]:
        return open(str(self._folder / name), "a+b")

    def sync(self) -> None:
        for file in self._open.values():
            file.flush()
            os.fsync(file.fileno())

    def finish(self, name: str) -> None:
        self.sync()
        self._open.pop(name).close()


class _InBucket(Output):
    """A file grows in a temporary one, and is uploaded when it is full.

    Until then, each sync uploads what is new as PARTS/NAME/OFFSET. Where parts overlap, the later
    one counts, and the full file counts before any part.
    """

    def __init__(self, folder: storage.Location) -> None:
        super().__init__(folder)
        self._synced: dict[str, int] = {}

    def _parts(self, name: str) -> storage.Location:
        return self._folder / PARTS / name

    def sizes(self) -> dict[str, int]:
        reached: dict[str, int] = {}
        for path, size in sorted((self._folder / PARTS).walk().items()):
            name, _, offset = path.partition("/")
            if int(offset) <= reached.setdefault(name, 0):
                reached[name] = int(offset) + size
        return reached | super().sizes()

    def _fetch(self, name: str, size: int) -> None:
        file, full, parts = self.file(name), self._folder / name, self._parts(name)
        if is_full := full.stat() is not None:
            parts.delete_tree()
            file.writelines(full.blocks())
        for offset in sorted(parts.children()):
            if int(offset) >= size:
                (parts / offset).delete()
                continue
            file.seek(int(offset))
            file.writelines((parts / offset).blocks())
        file.truncate(size)
        self._synced[name] = 0 if is_full else size
        self.sync()
        full.delete()

    def go_back(self, split: str, sizes: Mapping[str, int], growing: Iterable[str]) -> None:
        for name in of_split(self.sizes(), split):
            if name not in sizes:
                (self._folder / name).delete()
                self._parts(name).delete_tree()
            elif name in growing:
                self._fetch(name, sizes[name])

    def _begin(self, name: str) -> IO[bytes]:
        self._synced[name] = 0
        return tempfile.TemporaryFile()

    def sync(self) -> None:
        for name, file in self._open.items():
            file.seek(offset := self._synced[name])
            if new := file.read():
                (self._parts(name) / f"{offset:012}").write(new)
                self._synced[name] += len(new)

    def finish(self, name: str) -> None:
        self._open[name].seek(0)
        (self._folder / name).write(self._open[name])
        self._open.pop(name).close()
        if self._synced.pop(name):
            self._parts(name).delete_tree()


def output_to(folder: storage.Address) -> Output:
    folder = storage.at(folder)
    return (_InBucket if folder.is_remote else _OnDisk)(folder)
