"""JAX's persistent compilation cache, so that a program is compiled once.

A run on one host keeps its programs on the machine. Several hosts keep them in the job folder, and
so does a run whose folder is in a bucket.

JAX_ENABLE_COMPILATION_CACHE=false turns it off. With JAX_COMPILATION_CACHE_DIR it is the user's.
"""

import logging
import os
import platform
from pathlib import Path

import jax
from jax._src import cache_key, compilation_cache  # JAX has no public way to take another cache

from paxml_exps import cache, storage
from paxml_exps.digests import digest_of
from paxml_exps.training import hosts
from paxml_exps.training.compiled.shared_programs import SharedPrograms

_log = logging.getLogger(__name__)

MAX_BYTES = 2 << 30  # JAX drops the entries that were used longest ago
_WORTH_KEEPING_SECONDS = 0.1
_LOCK_SECONDS = 10
_machine_folder: str | None = None


def processor_id(cpuinfo: Path = Path("/proc/cpuinfo")) -> str:
    """Code compiled for one CPU can crash another that shares the home folder."""
    first = cpuinfo.read_text().partition("\n\n")[0].splitlines()
    facts = [line for line in first if line.startswith(("model name", "flags"))]
    return digest_of((platform.machine(), facts))[:16]


def drop_unfinished(folder: Path) -> None:
    """JAX writes an entry in place and then its time of use, holding this lock.

    An entry without that time was cut short. JAX would neither read it nor replace it.
    """
    import filelock

    with filelock.FileLock(folder / ".lockfile", timeout=_LOCK_SECONDS):
        for entry in folder.glob("*-cache"):
            if not entry.with_name(f"{entry.name.removesuffix('cache')}atime").exists():
                entry.unlink()


def _evict_seldom() -> None:
    """Before each write JAX reads every entry's time of use, which takes 0.1 s for a thousand."""
    from jax._src.lru_cache import LRUCache  # not in Python 3.10's JAX

    class Cache(LRUCache):
        def _evict_if_needed(self, *, additional_size: int = 0) -> None:
            used = sum(entry.stat().st_size for entry in os.scandir(self.path))
            if self.eviction_enabled and used + additional_size > self.max_size:
                super()._evict_if_needed(additional_size=max(additional_size, self.max_size // 10))

    compilation_cache.LRUCache = Cache


def _is_wanted() -> bool:
    config = jax.config
    return (
        hasattr(config, "jax_compilation_cache_max_size")  # not in Python 3.10's JAX
        and config.jax_enable_compilation_cache
        and config.jax_compilation_cache_dir in (None, _machine_folder)
    )


def _set_defaults() -> None:
    defaults = {
        "jax_compilation_cache_max_size": MAX_BYTES,
        "jax_persistent_cache_min_compile_time_secs": _WORTH_KEEPING_SECONDS,
    }
    for name, value in defaults.items():
        if name.upper() not in os.environ:
            jax.config.update(name, value)


def enable() -> None:
    """Call it once JAX knows its processes. Without a usable folder, the run just compiles."""
    global _machine_folder
    if _machine_folder or hosts.several() or not _is_wanted():
        return
    try:
        folder = cache.held_folder("compiled", processor_id())
        cache.trim("compiled")  # which can only take the folders of other processors
        drop_unfinished(folder)
    except (OSError, ImportError, NotImplementedError) as problem:
        _log.warning("Compiled programs will not be kept for the next run: %s", problem)
        return
    _set_defaults()
    _evict_seldom()
    compilation_cache.set_cache_dir(_machine_folder := str(folder))
    compilation_cache.reset_cache()  # JAX decides at its first compilation whether it has one


def keep_with(job_dir: storage.Address) -> None:
    """Every host calls it once the folder is the run's, and `release` when the run ends."""
    if not (hosts.several() or storage.at(job_dir).is_remote):
        return
    is_wanted = _is_wanted()
    machine = is_wanted and _machine_folder and compilation_cache.get_file_cache(_machine_folder)
    programs = SharedPrograms(job_dir, processor_id(), machine[0] if machine else None)
    if is_wanted:
        programs.read()
    programs.agree()  # even where it is off, since another host may have it on
    if is_wanted:
        _set_defaults()
        compilation_cache.reset_cache()
        compilation_cache._cache = programs
    if is_wanted and hosts.several() and jax.default_backend() != "tpu":
        # The topology in a key can tell which host asks, and then none but host 0 finds a program.
        # This is what JAX hashes where there is no topology.
        cache_key._hash_accelerator_config = cache_key._hash_devices


def release() -> None:
    if isinstance(programs := compilation_cache._cache, SharedPrograms):
        compilation_cache.reset_cache()
        programs.finish()
