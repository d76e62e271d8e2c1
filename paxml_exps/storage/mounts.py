"""Which file system holds a path, and what follows from that for a lock or a job folder."""

import contextlib
import dataclasses
import os
import re
from pathlib import Path, PurePosixPath

from paxml_exps.errors import InputError

MOUNTS = Path("/proc/self/mountinfo")
EXPORTS = Path("/var/lib/nfs/etab")  # the folders that this machine serves over NFS
# Any file system that is not named here may be mounted on other machines too.
_OF_ONE_MACHINE = (
    *("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "jfs", "reiserfs"),
    *("tmpfs", "ramfs", "rootfs", "overlay", "vfat", "exfat", "ntfs3", "fuseblk"),
)
_GCSFUSE_BLOCKS_AND_FILES = (1 << 33, 1 << 50)  # what it tells `df` of any bucket
_ALL_BUCKETS = ("gcsfuse", "_")  # the source of a mount that has a folder for each bucket


@dataclasses.dataclass(frozen=True)
class _Mount:
    point: PurePosixPath
    root: PurePosixPath  # the folder of the file system that appears there
    kind: str
    source: str


def _rows(table: Path) -> list[list[str]]:
    """Both tables write a space within a field as an octal escape."""

    def plain(field: bytes) -> str:
        return os.fsdecode(re.sub(rb"\\([0-3][0-7]{2})", lambda m: bytes([int(m[1], 8)]), field))

    try:
        lines = table.read_bytes().splitlines()
    except OSError:
        return []
    return [list(map(plain, re.split(rb"[ \t]", line))) for line in lines if line]


def _mount_of(path: PurePosixPath) -> _Mount | None:
    """Of two mounts on one point, the later hides the earlier."""
    found = [
        _Mount(PurePosixPath(row[4]), PurePosixPath(row[3]), *row[row.index("-", 6) + 1 :][:2])
        for row in reversed(_rows(MOUNTS))
        if path.is_relative_to(row[4])
    ]
    return max(found, key=lambda mount: len(mount.point.parts), default=None)


def may_be_shared(folder: str) -> bool:
    """Says whether a process on another machine could write to it."""
    path = PurePosixPath(os.path.realpath(folder))
    mount = _mount_of(path)
    is_exported = any(path.is_relative_to(row[0]) for row in _rows(EXPORTS))
    return mount is None or mount.kind not in _OF_ONE_MACHINE or is_exported


def _is_gcsfuse(mount: _Mount) -> bool:
    """GKE's driver mounts it with no other type than "fuse"."""
    if mount.kind == "fuse":
        with contextlib.suppress(OSError):
            told = os.statvfs(mount.point)
            return (told.f_blocks, told.f_files) == _GCSFUSE_BLOCKS_AND_FILES
    return mount.kind == "fuse.gcsfuse"


def on_gcsfuse(job_dir: str, address: str) -> str:
    """Returns the message that refuses a job folder on a gcsfuse mount."""
    return (
        f"{job_dir} is on Cloud Storage FUSE, which cannot safely rename a folder, as every "
        f"checkpoint would need. Give the job folder by its own address: {address}"
    )


def refuse_gcsfuse(job_dir: str) -> None:
    path = PurePosixPath(os.path.realpath(job_dir))
    if "://" in job_dir or not (mount := _mount_of(path)) or not _is_gcsfuse(mount):
        return
    bucket = "" if mount.source in _ALL_BUCKETS else mount.source
    address = f"gs://{bucket}{mount.root / path.relative_to(mount.point)}".replace("///", "//")
    raise InputError(
        f"{on_gcsfuse(job_dir, address)}\n"
        "If the bucket was mounted with only-dir, put that folder after the bucket's name."
    )
