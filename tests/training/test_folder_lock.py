"""A file system without locks stands in for a bucket."""

import errno
import fcntl

import pytest
from etils import epath

from paxml_exps.errors import InputError
from paxml_exps.training import folder_lock


def refuse(*_):
    raise OSError(errno.ENOLCK, "No locks available")


@pytest.mark.parametrize("has_locks", [True, False])
def test_one_run_at_a_time_and_a_dead_one_holds_nothing(tmp_path, monkeypatch, has_locks):
    folder = epath.Path(tmp_path)
    if not has_locks:
        monkeypatch.setattr(fcntl, "flock", refuse)
        monkeypatch.setattr(folder_lock, "LEASE_SECONDS", 0.5)
        (folder / folder_lock.LEASE_FILE).write_text("left by a killed run")
    first = folder_lock.FolderLock(folder)
    with pytest.raises(InputError, match="Another run is using"):
        folder_lock.FolderLock(folder)
    first.release()
    folder_lock.FolderLock(folder).release()
    assert list(tmp_path.iterdir()) == []
