import logging

import pytest
from helpers import python

from paxml_exps.compiler.reports import Compiled
from paxml_exps.planning.compiler_flags import libtpu_variables

NAME = "xla_tpu_spmd_rng_bit_generator_unsafe"
_SHOW = """
import atexit, os, runpy, sys
atexit.register(lambda: print(os.environ["LIBTPU_INIT_ARGS"]))
sys.modules["paxml_exps.params"] = None  # which ends it before Pax loads
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("", f"--{NAME}=true"),
        ("--a=1 --b", f"--{NAME}=true --a=1 --b"),
        (f"--a --{NAME}=false", None),
        (f"--no{NAME}", None),
        (f"--{NAME}=true", None),
    ],
)
def test_the_users_flags_stay_and_win(given, expected):
    assert libtpu_variables({"LIBTPU_INIT_ARGS": given}) == {"LIBTPU_INIT_ARGS": expected or given}


@pytest.mark.parametrize(
    "command", [("paxml_exps.cli", "run"), ("paxml_exps.cli", "eval"), ("paxml_exps.main",)]
)
def test_each_entry_point_sets_it_before_pax_loads(command, tmp_path):
    result = python("-c", _SHOW, *command, cwd=tmp_path, LIBTPU_INIT_ARGS="--a")
    assert result.stdout.splitlines()[-1] == f"--{NAME}=true --a"


@pytest.mark.parametrize(("flags", "warns"), [("--a", True), (f"--{NAME}=false", False)])
def test_a_tpu_that_started_without_it_gets_a_warning(flags, warns, monkeypatch, caplog):
    from paxml_exps.training import preflight

    monkeypatch.setenv("LIBTPU_INIT_ARGS", flags)
    monkeypatch.setattr("jax.default_backend", lambda: "tpu")
    with caplog.at_level(logging.WARNING):
        preflight._warn_of_generator()
    assert (f"lacks --{NAME}=true" in caplog.text) == warns


def test_an_experiment_fits_only_if_each_program_does():
    def program(size, name):
        fits, too_large = size <= 9, name if size > 9 else None
        return Compiled(
            fits, {"a": size}, 9, [name], [], False, True, {}, 1, 1, 1, too_large=too_large
        )

    step, small, large = program(5, "step"), program(3, "small"), program(12, "large")
    assert step.with_others(small, None).fits
    for found in (step.with_others(large, small), step.with_others(small, large)):
        assert (found.fits, found.too_large, found.hbm_bytes) == (False, "large", 5)
        assert (found.peak_bytes, found.largest_temporaries) == (12, ["large"])
