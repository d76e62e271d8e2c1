"""The one comparison, on records alone."""

import importlib
import shlex
import sys

import pytest
from helpers import SPECS

from paxml_exps import version
from paxml_exps.catalog import overrides
from paxml_exps.formats.record import Input, RunRecord
from paxml_exps.provenance import makeup
from paxml_exps.provenance.comparison import differences
from paxml_exps.provenance.definitions import Definitions

pytestmark = pytest.mark.short

SMOL = SPECS["SmolTiny"]


def subjects(before=(), **settings):
    was, now = SMOL.overridden(dict(before)), SMOL.overridden(settings)
    both = (makeup.of_spec(spec, input=Input(8)) for spec in (was, now))
    return [each.subject for each in differences(*both, now)]


@pytest.mark.parametrize(
    "settings",
    [
        {"NUM_TRAIN_STEPS": 10**6, "TARGET_LOG_PPLX": 2.0},
        {"EVAL_INTERVAL_STEPS": 7, "CHECKPOINT_EVERY_N_STEPS": 7, "SUMMARY_INTERVAL_STEPS": 7},
        {"ICI_MESH_SHAPE": [1, 4, 2], "PERCORE_BATCH_SIZE": 1, "GRADIENT_ACCUMULATION_STEPS": 2},
        {"DATA": "/moved/store", "JOB_DIR": "/moved/job", "WANDB_PROJECT": "p"},
        {"CHECKPOINT_POLICY": "SAVE_DOT_ONLY", "LOSS_CHUNK_TOKENS": 8, "ATTENTION": "flash"},
        {"LR_LRED_WARMUP": 77},  # of a schedule that it does not use
    ],
    ids=str,
)
def test_what_cannot_change_the_result_is_no_difference(settings):
    assert subjects(**settings) == []


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("LEARNING_RATE", 1e-6), ("SCALE_EMBEDDING", False), ("ROPE_THETA", 7)),
        *(("TRAINING_SEED", 1), ("RANDOM_SEED", 1), ("MAX_SEQ_LEN", 8), ("Z_LOSS", 0.1)),
        *(("FPROP_DTYPE", "float16"), ("TRAINING_NUM_BATCHES_TO_SKIP", 9), ("EVAL_STEPS", 3)),
    ],
)
def test_what_can_is_one_whether_it_is_added_or_forgotten(name, value):
    assert subjects(**{name: value}) == subjects({name: value}) == [name]


@pytest.mark.parametrize("apart", [False, True])
def test_the_passes_of_a_step_count_where_each_is_balanced_by_itself(apart):
    experts = {"NUM_EXPERTS": 4, "BALANCE_PASSES_APART": apart}
    two, four = (
        experts | {"GRADIENT_ACCUMULATION_STEPS": passes, "PERCORE_BATCH_SIZE": 8 // passes}
        for passes in (2, 4)
    )
    assert [subject[:10] for subject in subjects(two, **four)] == ["the passes"] * apart


def test_a_later_release_keeps_a_runs_defaults_but_not_what_the_user_forgets(monkeypatch):
    began = makeup.of_spec(SMOL.overridden({"WEIGHT_DECAY": 0.5}))
    began.attributes["ADAM_BETA1"] = began.attributes["LEARNING_RATE"] = 0.123
    assert makeup.values_to_keep(began, SMOL) == {}
    monkeypatch.setattr(version, "VERSION", "9.0.0")
    kept = makeup.values_to_keep(began, SMOL.overridden({"ADAM_BETA1": 0.5}))
    assert kept == {"LEARNING_RATE": 0.123}
    second = makeup.resuming(began, makeup.of_spec(SMOL.overridden(kept)))
    assert makeup.values_to_keep(second, SMOL)["LEARNING_RATE"] == 0.123


@pytest.mark.parametrize("passes", [1, 2])
def test_an_older_run_keeps_a_former_default_only_where_that_acts(passes):
    spec = SPECS["Mixtral8x7B"].overridden({"GRADIENT_ACCUMULATION_STEPS": passes})
    began = makeup.of_spec(spec, stated=None)
    del began.attributes["BALANCE_PASSES_APART"]
    kept = makeup.values_to_keep(began, spec)
    assert kept.get("BALANCE_PASSES_APART", False) == (passes > 1)
    now = spec.overridden(kept)
    assert differences(began, makeup.of_spec(now), now) == []


def test_a_record_of_format_2_has_its_history_in_its_starts():
    starts = [(0, {}), (10, {"A": [1, 2]}), (20, {"A": [2, 3]})]
    record = RunRecord.of(
        {"format_version": 2, "state": "finished", "step": 30, "experiment": "e"}
        | {"attributes": {"A": 3}, "input": {"global_batch": 2, "seq_len": 4}}
        | {"starts": [{"time": "", "step": s, "changed": c} for s, c in starts]}
    )
    assert [record.at(step).attributes["A"] for step in (0, 10, 11, 20, 21)] == [1, 1, 2, 2, 3]
    assert record.tokens_at(25) == 25 * 8


def test_flags_are_read_back_by_a_shell_as_their_values():
    values = {
        "SAMPLE_PROMPTS": ["Once upon a time", "it's $HOME"],
        "DATA": {"my web": "a b/store"},
        "WANDB_PROJECT": "None",
        "WANDB_ENTITY": " two  words ",
        "JOB_DIR": "my runs/1e3",
        "ICI_MESH_SHAPE": [1, 2, 2],
        "LEARNING_RATE": 1e-06,
    }
    assert overrides.parse(shlex.split(overrides.as_flags(values))[1::2], SMOL) == values


LAYER = """
import os
SCALE = 2
STARTED = os.urandom(8)

def helper(x):
    return x * SCALE

class Layer:
    def __call__(self, x):
        print(STARTED)
        return helper(x)

class Unrelated:
    SIZE = 1
"""


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        ("import os", "# A comment.\nimport os", True),
        ("(self, x):\n", '(self, x: int) -> int:\n        """A docstring."""\n', True),
        ("x * SCALE", "(\n        x*SCALE\n    )", True),
        ("SIZE = 1", "SIZE = 2", True),
        ("SCALE = 2", "SCALE = 3", False),
        ("x * SCALE", "x + SCALE", False),
        ("return helper(x)", "return -helper(x)", False),
    ],
)
def test_a_class_is_known_by_its_code_and_by_what_that_names(
    old, new, is_same, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(tmp_path)
    found = []
    for name, text in (("first_layers", LAYER), ("moved_layers", LAYER.replace(old, new))):
        (tmp_path / f"{name}.py").write_text(text)
        importlib.invalidate_caches()
        layer = importlib.import_module(name).Layer
        found.append(Definitions({name}, lambda _: False).name_of(layer))
        del sys.modules[name]
    assert (found[0] == found[1]) == is_same
