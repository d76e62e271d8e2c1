"""JAX's persistent compilation cache, so that a program is compiled once on a machine.

JAX_ENABLE_COMPILATION_CACHE=false turns it off. With JAX_COMPILATION_CACHE_DIR it is the user's.
"""

import hashlib
import logging
import os
import platform
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from paxml_exps.cache import cache_dir

_log = logging.getLogger(__name__)

MAX_BYTES = 2 << 30  # JAX drops the entries that were used longest ago
_WORTH_KEEPING_SECONDS = 0.1
_LOCK_SECONDS = 10


def processor_id(cpuinfo: Path = Path("/proc/cpuinfo")) -> str:
    """Code compiled for one CPU can crash another that shares the home folder."""
    first = cpuinfo.read_text().partition("\n\n")[0].splitlines()
    facts = [line for line in first if line.startswith(("model name", "flags"))]
    return hashlib.sha256(repr((platform.machine(), facts)).encode()).hexdigest()[:16]


def drop_unfinished(folder: Path) -> None:
    """JAX writes an entry in place and then its time of use, holding this lock.

    An entry without that time was cut short. JAX would neither read it nor replace it.
    """
    import filelock

    with filelock.FileLock(folder / ".lockfile", timeout=_LOCK_SECONDS):
        for entry in folder.glob("*-cache"):
            if not entry.with_name(f"{entry.name.removesuffix('cache')}atime").exists():
                entry.unlink()


def _is_wanted() -> bool:
    config = jax.config
    return (
        hasattr(config, "jax_compilation_cache_max_size")  # not in Python 3.10's JAX
        and config.jax_enable_compilation_cache
        and config.jax_compilation_cache_dir is None
        # Only the first process writes, and GPUs hang if some compile while others do not.
        and jax.process_count() == 1
    )


def enable() -> None:
    """Call it once JAX knows its processes. Without a usable folder, the run just compiles."""
    if not _is_wanted():
        return
    try:
        folder = cache_dir(f"compiled/{processor_id()}")
        drop_unfinished(folder)
    except (OSError, ImportError, NotImplementedError) as problem:
        _log.warning("Compiled programs will not be kept for the next run: %s", problem)
        return
    defaults = {
        "jax_compilation_cache_max_size": MAX_BYTES,
        "jax_persistent_cache_min_compile_time_secs": _WORTH_KEEPING_SECONDS,
    }
    for name, value in defaults.items():
        if name.upper() not in os.environ:
            jax.config.update(name, value)
    compilation_cache.set_cache_dir(str(folder))
    compilation_cache.reset_cache()  # JAX decides at its first compilation whether it has one
