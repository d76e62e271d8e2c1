"""The folder for files that can always be made again, and the bounds that it keeps to.

Each section holds entries, which are files or folders named by a digest. An entry's modification
time is that of its last use.
"""

import contextlib
import hashlib
import os
import re
import shutil
import tempfile
import uuid
from pathlib import Path

from paxml_exps.storage.disk import write_atomically

BOUNDS = {  # bytes
    "stores": 50 << 30,
    "compiled": 4 << 30,
    "launch": 1 << 30,
    "wandb": 1 << 30,
    "digests": 1 << 30,
    "specs": 32 << 20,
}
_BLOCK = 4096  # bytes that even the smallest file takes
_IN_USE = ".in-use"  # each process that uses a folder has a shared lock on this file in it
# The cache may have been put in a folder that has other files, and those are not ours to remove.
_ENTRY = re.compile(r"\.?[0-9a-f]{16,}(\.[a-z]+)*")

_held: dict[Path, int] = {}  # the descriptors of this process's locks


def _root() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("PAXML_EXPS_CACHE") or Path(home, "paxml_exps"))


def _spare_root() -> Path:
    """Returns the same fallback folder each time, so that its size too is bounded.

    It is another only if some other user has taken its name.
    """
    user = os.getuid() if hasattr(os, "getuid") else 0
    folder = Path(tempfile.gettempdir(), f"paxml-exps-cache-{user}")
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder if folder.lstat().st_uid == user else Path(tempfile.mkdtemp(prefix="paxml-exps-"))


def cache_dir(name: str) -> Path:
    """Creates and returns a subfolder of the user's cache, or of /tmp if that is read-only."""
    try:
        (folder := _root() / name).mkdir(parents=True, exist_ok=True)
    except OSError:
        (folder := _spare_root() / name).mkdir(exist_ok=True)
    return folder


def _note_use(entry: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(entry)


def read(section: str, name: str) -> bytes:
    """Raises OSError if there is no such entry."""
    _note_use(entry := cache_dir(section) / name)
    return entry.read_bytes()


def write(section: str, name: str, content: bytes) -> Path:
    """Makes room for the entry first. Raises OSError."""
    trim(section, room=max(len(content), _BLOCK))
    write_atomically(entry := cache_dir(section) / name, content)
    return entry


def _is_held(entry: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(_held[entry]), (entry / _IN_USE).stat())
    except (KeyError, FileNotFoundError):
        return False


def held_folder(section: str, name: str) -> Path:
    """Creates and returns an entry that no process evicts for as long as this one lives."""
    import fcntl  # Windows has none, and still looks at experiments

    entry = cache_dir(section) / name
    while not _is_held(entry):  # it may be evicted while we wait for the lock
        entry.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            descriptor = os.open(entry / _IN_USE, os.O_RDWR | os.O_CREAT, 0o666)
            with contextlib.suppress(OSError):  # where nothing can be locked, nothing is evicted
                fcntl.flock(descriptor, fcntl.LOCK_SH)
            _held[entry] = descriptor
    _note_use(entry)
    return entry


def folder_for(section: str, key: object) -> Path:
    """Works as `held_folder` for an entry that another program fills, and makes room first."""
    entry = held_folder(section, hashlib.sha256(str(key).encode()).hexdigest()[:16])
    trim(section)
    return entry


def hold_if_cached(section: str, path: Path) -> None:
    """Holds the entry that `path` lies in, if there is one, as `held_folder` does."""
    with contextlib.suppress(OSError, ValueError, IndexError):
        held_folder(section, path.resolve().relative_to((_root() / section).resolve()).parts[0])


def _size(entry: Path) -> int:
    inside = (Path(folder, name) for folder, _, names in os.walk(entry) for name in names)
    return sum(max(path.lstat().st_size, _BLOCK) for path in (entry, *inside))


def _evict(entry: Path) -> None:
    """Raises OSError if it is in use."""
    if not entry.is_dir():
        entry.unlink()
        return
    import fcntl

    with (entry / _IN_USE).open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # Whoever wants it from now on makes a new folder, and never finds half of this one.
        evicted = entry.rename(entry.with_name(f".{uuid.uuid4().hex}.evicted"))
    shutil.rmtree(evicted, ignore_errors=True)


def trim(section: str, room: int = 0) -> None:
    """Evicts the entries that were used longest ago, until `room` bytes more are within bounds."""
    entries = [path for path in cache_dir(section).iterdir() if _ENTRY.fullmatch(path.name)]
    if all(map(_is_held, entries)):
        return
    found = []
    for entry in entries:
        with contextlib.suppress(OSError):  # another process is changing it
            found.append((entry.lstat().st_mtime_ns, _size(entry), entry))
    excess = sum(size for _, size, _ in found) + room - BOUNDS[section]
    for _, size, entry in sorted(found):
        if excess <= 0:
            return
        with contextlib.suppress(OSError):
            _evict(entry)
            excess -= size
