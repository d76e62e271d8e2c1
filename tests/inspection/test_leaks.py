"""The check that no output depends on a later token, another document or another row."""

import dataclasses

import jax
import pytest
import users_layers as own
from helpers import SPECS, invoke, python
from praxis import layers, pax_fiddle

from paxml_exps.catalog import miniature
from paxml_exps.errors import InputError
from paxml_exps.inspection import leaks
from paxml_exps.inspection.leaks import DOCUMENTS, LATER, ROWS
from paxml_exps.lookup.entries import Catalog
from paxml_exps.params import lm_cloud, smol
from paxml_exps.training.configs.config_parts import parts_of

families = pytest.mark.families
is_new = pytest.mark.skipif(not hasattr(jax, "shard_map"), reason="Python 3.10")
APART = {"RESET_AT_DOCUMENTS": True}
MODULE = """
import users_layers
from paxml.experiment_registry import register
from paxml_exps.params import smol

@register
class Cheat(users_layers.using(smol.SmolTiny, block=users_layers.LooksAhead)):
    pass
"""
PLAIN = """
from paxml.experiment_registry import register
from paxml_exps.params import lm_cloud

@register
class Plain(lm_cloud.LmCloudSpmdTest):
    def task(self):
        return super().task()
"""


def verdict(named, **settings):
    entry = dataclasses.replace(Catalog().find(named), overrides=settings)
    changes = miniature.shrink(entry.spec, with_data=False)
    return leaks.check(dataclasses.replace(entry, overrides=changes | settings).load)


def with_layers(settings=(), **replaced):
    small = {"NUM_LAYERS": 1, "USE_REPEATED_LAYER": False, **dict(settings)}
    return verdict(own.using(smol.SmolTiny, **replaced), **small)


@pytest.mark.parametrize(
    ("layer", "settings", "what"),
    [
        (own.LooksAheadBehindAGate, {}, "a later token,"),
        pytest.param(own.MixesRows, {}, "another row of the batch,", marks=families),
        pytest.param(own.LooksBack, APART, "another document,", marks=families),
        pytest.param(own.LooksAheadInEvaluation, {}, "a later token in evaluation", marks=families),
    ],
)
def test_the_layer_that_leaks_is_named(layer, settings, what):
    place = "lm.transformer.x_layers_0.ff_layer"
    said = f"The layer {layer.__name__} ({place}) lets an output depend on {what}"
    assert with_layers(settings, block=layer).leak.startswith(said)


@families
def test_documents_that_are_not_kept_apart_may_see_each_other():
    assert with_layers(block=own.LooksBack) == leaks.Verdict([ROWS, LATER], [])


@families
def test_a_declaration_covers_its_own_layer_and_no_other():
    found = with_layers(block=own.MeansToMixRows)
    assert found == leaks.Verdict([ROWS, LATER], ["MeansToMixRows: other_rows"])
    found = with_layers(block=own.MeansToMixRows, attention=own.CentredAttention)
    assert found.leak.startswith("The layer CentredAttention")


def test_an_unknown_kind_of_dependence_is_refused():
    with pytest.raises(InputError, match=r"Misdeclared\.DEPENDS_ON.*'other_rows'"):
        with_layers(block=own.Misdeclared)


@families
def test_a_model_that_reads_its_labels_leaks():
    found = verdict(type("Own", (lm_cloud.LmCloudSpmdTest,), {"MODEL_CLASS": own.ReadsLabels}))
    assert found.leak.startswith("The model ReadsLabels lets an output depend on a later token")


@families
@pytest.mark.parametrize(
    ("name", "settings", "kinds"),
    [
        pytest.param("Qwen3Moe30B", {}, [ROWS, LATER, DOCUMENTS], marks=is_new),
        pytest.param("Gemma3_1B", {}, [ROWS, LATER, DOCUMENTS], marks=is_new),
        ("LmCloudTransformerAdam", {"DROPOUT_PROB": 0.3}, [ROWS, LATER]),
    ],
)
def test_our_own_layers_do_not_leak(name, settings, kinds):
    assert verdict(name, **settings) == leaks.Verdict(kinds, [])


@pytest.mark.slow
@is_new
@pytest.mark.parametrize("name", SPECS)
def test_no_registered_experiment_leaks(name):
    assert {ROWS, LATER} <= set(verdict(name).independent_of)


class Bidirectional(lm_cloud.LmCloudSpmdTest):
    def task(self):
        task_p = super().task()
        task_p.model.model_type = layers.LanguageModelType.BIDIRECTIONAL
        return task_p


class Prefix(lm_cloud.LmCloudSpmdTest):
    def task(self):
        task_p = super().task()
        task_p.model.model_type = layers.LanguageModelType.PREFIX
        return task_p


class WithCapacity(lm_cloud.LmCloudSpmdTest):
    def task(self):
        stack = parts_of(task_p := super().task())["stack"]
        stack.set(moe_layers=[0], num_experts=4, num_groups=1, unadjusted_expert_capacity_factor=1)
        return task_p


class WithBatchNorm(lm_cloud.LmCloudSpmdTest):
    def task(self):
        task_p = super().task()
        task_p.model.lm_tpl.final_ln_tpl = pax_fiddle.Config(layers.BatchNorm)
        return task_p


@pytest.mark.slow
def test_what_praxis_means_is_no_leak_but_batch_statistics_in_a_language_model_are():
    assert verdict(Bidirectional) == leaks.Verdict([ROWS], [])
    assert verdict(Prefix) == leaks.Verdict([ROWS, LATER], [])
    found = verdict(WithCapacity)
    assert (found.independent_of, found.leak) == ([ROWS, LATER], None)
    assert found.declared[0].startswith("TransformerFeedForwardMoe")
    assert verdict(WithBatchNorm).leak.startswith("The layer BatchNorm (lm.final_ln)")


def test_a_model_that_the_check_cannot_run_is_not_called_free_of_leaks():
    class Odd(lm_cloud.LmCloudSpmdTest):
        def task(self):
            raise KeyError("images")

    found = leaks.check(lambda **_: Odd())
    assert not found.independent_of and "not checked for leaks. KeyError" in found.unchecked


@families
def test_a_launcher_refuses_a_leak(tmp_path, monkeypatch):
    (tmp_path / "cheating.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    status, said = invoke("launch", "slurm", "cheating.Cheat", "--data=demo", "--dry-run")
    assert status == 2
    assert "LooksAhead (lm.transformer.repeat.sub.x_layers_0.ff_layer)" in said


def test_a_launcher_does_not_build_an_experiment_of_attributes(monkeypatch):
    monkeypatch.delattr(leaks, "check")
    arguments = "SmolTiny", "--set=NUM_LAYERS=1", "--data=demo", "--dry-run"
    assert invoke("launch", "slurm", *arguments)[0] == 0


@pytest.mark.slow
def test_a_launcher_checks_the_same_model_once(tmp_path):
    (tmp_path / "plain.py").write_text(PLAIN)
    script = (
        "import atexit, sys; atexit.register(lambda: print('praxis' in sys.modules))\n"
        "from paxml_exps.cli.app import main; main()"
    )
    arguments = "-c", script, "launch", "slurm", "plain.Plain", "--dry-run"
    runs = [python(*arguments, cwd=tmp_path) for _ in range(2)]
    assert [(run.returncode, run.stdout.split()[-1]) for run in runs] == [(0, "True"), (0, "False")]
