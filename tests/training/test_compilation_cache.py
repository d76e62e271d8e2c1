import jax
import pytest
from helpers import python

from paxml_exps.training.compiled import compilation_cache

pytestmark = pytest.mark.skipif(
    not hasattr(jax.config, "jax_compilation_cache_max_size"), reason="needs Python 3.11"
)

_COMPILE = """
import jax
from paxml_exps.training.compiled import compilation_cache
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
compilation_cache.enable()
print(jax.jit(lambda x: x * 7)(6), "/jax/compilation_cache/cache_hits" in events)
"""


def compiles(folder, **variables):
    """Whether a new process had to compile."""
    variables |= {"PAXML_EXPS_CACHE": folder, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    result = python("-W", "error::UserWarning", "-c", _COMPILE, cwd=folder, **variables)
    answer, was_cached = result.stdout.split() or pytest.fail(result.stderr)
    assert answer == "42"
    return was_cached == "False"


def test_an_entry_cut_short_by_a_kill_is_replaced_and_then_used(tmp_path):
    assert compiles(tmp_path)
    (entry,) = tmp_path.glob("compiled/*/*-cache")
    (time_of_use,) = tmp_path.glob("compiled/*/*-atime")
    entry.write_bytes(entry.read_bytes()[:100])
    time_of_use.unlink()
    assert compiles(tmp_path)
    assert not compiles(tmp_path)


def test_a_full_cache_drops_the_entries_that_were_used_longest_ago(tmp_path):
    from jax._src import compilation_cache as of_jax

    compilation_cache._evict_seldom()
    cache = of_jax.LRUCache(str(tmp_path), max_size=10_000)
    for key in "abc":
        cache.put(key, bytes(3000))
    assert cache.get("a")
    cache.put("d", bytes(3000))
    assert [key for key in "abcd" if cache.get(key)] == ["a", "c", "d"]


def test_it_can_be_turned_off(tmp_path):
    assert compiles(tmp_path, JAX_ENABLE_COMPILATION_CACHE="false")
    assert not list(tmp_path.iterdir())


def test_processors_differ_by_their_instructions_and_not_by_their_clock(tmp_path):
    def processor_id(flags, clock):
        file = tmp_path / "cpuinfo"
        file.write_text(f"model name\t: A\ncpu MHz\t: {clock}\nflags\t: {flags}\n\n")
        return compilation_cache.processor_id(file)

    assert processor_id("avx2", 1) == processor_id("avx2", 2) != processor_id("avx2 avx512f", 1)
