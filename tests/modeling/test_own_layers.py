"""A user's layer as a kind: how it is built, measured and refused."""

import dataclasses
import re
import shlex

import jax
import pytest
import users_layers as own
from helpers import ROOT, SPECS, TINY, command, invoke, make, run_record
from jax import numpy as jnp
from praxis import base_layer, layers

import paxml_exps as px
from paxml_exps.catalog import checks, miniature
from paxml_exps.catalog.checked import CheckedExperiment
from paxml_exps.catalog.shape import shape_of
from paxml_exps.errors import InputError
from paxml_exps.exchange.hf.pax_config import decoder_of
from paxml_exps.inspection import leaks, measure
from paxml_exps.modeling.grouped_attention import GroupedFlashAttention
from paxml_exps.modeling.kinds.own_layers import _in_place_of
from paxml_exps.params import c4, smol, today
from paxml_exps.sweeps import ladder
from paxml_exps.training.evaluation import own_layers

families = pytest.mark.families
is_new = pytest.mark.skipif(not hasattr(jax, "shard_map"), reason="Python 3.10")
SMALL = {**TINY, "DATA": "demo", "USE_REPEATED_LAYER": False}
GATED = "users_layers.GatedAttention"
PAGE = (ROOT / "docs/own-layers.md").read_text()


class OneMatrix(layers.TransformerFeedForward):
    """It calls nothing of its base class."""

    def setup(self):
        self.create_variable("w", base_layer.WeightHParams([self.input_dims] * 2))

    def __call__(self, inputs, paddings=None):
        return inputs + jnp.tanh(inputs @ self.theta.w)


class Shifted(layers.RmsNorm):
    def setup(self):
        super().setup()
        self.create_variable("shift", base_layer.WeightHParams([self.dim]))

    def __call__(self, inputs, paddings=None):
        return super().__call__(inputs, paddings) + self.theta.shift


class Averaged(layers.TransformerFeedForward):
    def __call__(self, inputs, paddings=None):
        return inputs.mean(-1, keepdims=True)


class Unpaired(layers.DotProductAttention):
    def __call__(self, query, *args, **kwargs):
        return query


class Unrunnable(layers.TransformerFeedForward):
    def __call__(self, inputs, paddings=None):
        return super().__call__(inputs, paddings) * jnp.nan


def measured(base, own_layers, **settings):
    experiment = make(base, **SMALL | settings, OWN_LAYERS=own_layers)
    figures, built = measure.measure_built(experiment)
    assert built.unmodelled is None
    spec = experiment.spec()
    return figures, shape_of(dataclasses.replace(spec, built=built)), shape_of(spec)


@pytest.mark.parametrize(
    ("base", "settings"),
    [
        (smol.SmolTiny, {}),
        *(
            pytest.param(base, settings, marks=[families, is_new])
            for base, settings in [
                (smol.SmolTiny, {"ATTENTION": "flash", "USE_REPEATED_LAYER": True}),
                (c4.C4SpmdGpt3Tiny, {"ATTENTION": "flash"}),
                (c4.C4SpmdGpt3Tiny, {"USE_REPEATED_LAYER": True}),
            ]
        ),
    ],
)
def test_a_gate_in_one_layer_adds_its_matrix_and_its_products(base, settings):
    figures, shape, plain = measured(
        base, {"attention": {"cls": GATED, "layers": [-1]}}, **settings
    )
    (gate,) = set(shape.weights) - set(plain.weights)
    assert (gate.name, gate.layers, gate.sizes) == ("self_attention.gate", (1,), (16, 16))
    assert [role.name for _, role in gate.dimensions] == ["WEIGHTS", "TENSOR"]
    assert figures.params == shape.params == plain.params + 16 * 16
    assert figures.flops_per_token == plain.flops_per_token(16) + 6 * 16 * 16


@families
@pytest.mark.parametrize("base", [smol.SmolTiny, c4.C4SpmdGpt3Tiny])
def test_weights_that_a_layer_does_without_leave_the_figures(base):
    figures, shape, plain = measured(base, {"feed_forward": OneMatrix, "norms": Shifted})
    assert figures.params == shape.params
    blocks = sum(weight.count for weight in plain.matrices if "ff_layer" in weight.name)
    assert figures.flops_per_token == plain.flops_per_token(16) + 6 * (2 * 16 * 16 - blocks)


@families
def test_lora_adapts_a_matrix_of_the_users_and_freezes_it():
    lora = {"LORA_RANK": 2, "LORA_TARGETS": ["query", "gate"]}
    figures, shape, _ = measured(smol.SmolTiny, {"attention": GATED}, **lora)
    trained = {weight.name for weight in shape.weights if weight.trains}
    assert trained == {
        f"self_attention.{matrix}_lora_{side}"
        for matrix in ("query.w", "gate")
        for side in ("rows", "columns")
    }
    assert figures.params == shape.params


def test_super_reaches_the_recipes_layer():
    cls = _in_place_of("attention", own.GatedAttention, GroupedFlashAttention)
    assert cls.__mro__.index(own.GatedAttention) < cls.__mro__.index(GroupedFlashAttention)


def attention(**more):
    return {"attention": {"cls": own.GatedAttention, **more}}


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"attention": OneMatrix}, "it is a TransformerFeedForward. Use the key 'feed_forward'."),
        ({"norms": dict}, "no subclass of praxis.layers.normalizations.BaseNormalization"),
        ({"feed_forward": Averaged}, "Averaged returns [4, 16, 1] for an input of [4, 16, 16]"),
        ({"attention": Unpaired}, "Unpaired must return a pair"),
        ({"mlp": OneMatrix}, "must be a dict from attention, feed_forward or norms"),
        ({"attention": GATED}, "to a layer's class"),
        (attention(layer=[0]), "'layers': [0, -1]"),
        (attention(layers=[1]), "in layer 1, but NUM_LAYERS is 1. Use numbers from 0 to 0"),
        (attention(fields={"strenght": 1}), "no such field. Did you mean strength?"),
        (attention(fields={"num_heads": 1}), "which the recipe decides"),
        (attention(fields={"strength": jnp.tanh}), "an object that a record cannot hold"),
    ],
)
def test_a_mistake_gets_a_short_error(given, said):
    cls = type("Own", (smol.SmolTiny,), {**SMALL, "NUM_LAYERS": 1, "OWN_LAYERS": given})
    (found,) = [each for each in px.find(cls).check().errors if each.attribute != "VOCAB_SIZE"]
    assert said in found.message and len(found.message) < 400


@is_new
def test_a_method_that_flash_attention_would_skip_is_refused():
    class Sharper(layers.DotProductAttention):
        def _atten_logits(self, query, key):
            return 2 * super()._atten_logits(query, key)

    def messages(attention):
        settings = {"NUM_LAYERS": 1, "ATTENTION": attention, "OWN_LAYERS": {"attention": Sharper}}
        errors = px.find(type("Own", (smol.SmolTiny,), SMALL | settings)).check().errors
        return [each.message for each in errors if each.attribute != "VOCAB_SIZE"]

    assert messages("plain") == []
    (message,) = messages("flash")
    assert "whose _atten_logits flash attention would never call" in message


def test_generation_scoring_and_exports_know_of_the_layer():
    experiment = make(smol.SmolTiny, **SMALL, OWN_LAYERS=attention(layers=[1]))
    model_p = experiment.task().model
    assert own_layers.without_step(model_p) == [own.GatedAttention]
    assert own_layers.may_pack(make(smol.SmolTiny, **SMALL).task().model)
    assert not own_layers.may_pack(model_p)
    with pytest.raises(InputError, match="OWN_LAYERS"):
        decoder_of(experiment, 16)
    chosen = f"--set=OWN_LAYERS={ {'attention': GATED} }"
    status, said = invoke("export", "megatron", "C4SpmdGpt3Tiny", chosen)
    assert status == 2 and "cannot express OWN_LAYERS" in said


def test_a_miniature_and_the_rungs_keep_the_layer_and_its_share():
    every_fourth = {"attention": {"cls": GATED, "layers": list(range(3, 36, 4))}}
    spec = SPECS["Qwen3_8B"].overridden({"OWN_LAYERS": every_fourth})
    assert miniature.shrink(spec, with_data=False)["OWN_LAYERS"]["attention"]["layers"] == [-1]
    for rung in ladder.rungs_of(CheckedExperiment.by_formula(spec), None, None, None):
        assert not checks.errors_in(checks.check_structure(spec.overridden(rung)))
        count = len(rung["OWN_LAYERS"]["attention"]["layers"])
        assert count == pytest.approx(rung["NUM_LAYERS"] / 4, abs=0.75)


@families
@is_new
@pytest.mark.parametrize(
    "gated",
    [
        type("Own", (today.Qwen3_8B,), {"OWN_LAYERS": {"attention": own.GatedAttention}}),
        own.using(
            today.Qwen3_8B, attention=type("G", (own.GatedAttention, GroupedFlashAttention), {})
        ),
    ],
    ids=["attribute", "task()"],
)
def test_a_large_model_is_planned_and_has_the_rungs_of_its_base(gated):
    found, base, gates = px.find(gated), px.find("Qwen3_8B"), 36 * 4096**2
    assert found.flops_per_token == base.flops_per_token + 6 * gates
    plan, plain = (each.plan("v6e-16").to_json()["hbm_parts"] for each in (found, base))
    assert plan["weights"] == plain["weights"] + 4 * gates // 16
    assert plan["optimizer"] == plain["optimizer"] + 8 * gates // 16
    ours, theirs = (ladder.rungs_of(each.checked, None, None, None) for each in (found, base))
    assert ours == theirs


def verdict(own_layers):
    settings = {**SMALL, "OWN_LAYERS": own_layers}
    return leaks.check(lambda **more: make(smol.SmolTiny, **settings | more))


@families
def test_a_leak_in_one_layer_is_found_there():
    found = verdict({"feed_forward": {"cls": own.LooksAhead, "layers": [1]}})
    assert found.leak.startswith("The layer LooksAhead (lm.transformer.x_layers_1.ff_layer)")


@families
def test_a_layer_that_cannot_be_checked_does_not_pass():
    assert (
        "nothing shows that Unrunnable cannot cheat" in verdict({"feed_forward": Unrunnable}).leak
    )


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "gated.py").write_text(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1])
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.slow
def test_the_manuals_page_leads_from_a_layer_to_two_ladders(folder, corpus):
    tiny = {"MODEL_DIMS": 24, "HIDDEN_DIMS": 48, "NUM_HEADS": 2, "NUM_KV_HEADS": 1, "NUM_LAYERS": 1}
    tiny |= {"MAX_SEQ_LEN": 16, "VOCAB_SIZE": 256, "EVAL_STEPS": 1, "EVAL_AT_START": False}
    tiny |= {"OPTIMIZER": "adamw", "USE_REPEATED_LAYER": False, "LOSS_CHUNK_TOKENS": None}
    sets = [f"--set={name}={value}" for name, value in tiny.items()]
    shrinking = {"smoke": [*sets, f"--data={corpus.store}"], "ladder": [*sets, "--rungs=4"]}
    shrinking["ladder"] += ["--smallest=0.02", "--largest=0.7"]
    for line in re.search(r"```sh\n(.*?)```", PAGE, re.DOTALL)[1].splitlines():
        words = shlex.split(line.replace("demo", str(corpus.store)))[1:]
        done = command(*words, *shrinking.get(words[0], []), cwd=folder)
        # Models this small need not follow a law, and a ladder without a forecast exits 1.
        assert done.returncode <= (words[0] == "ladder"), f"{line}\n{done.stdout}{done.stderr}"
    ours, theirs = (
        sorted((folder / "runs" / name).glob("trial-*")) for name in ("gated", "ungated")
    )
    assert len(ours) >= 4
    for gated, plain in zip(ours, theirs, strict=True):
        one, other = (run_record(each) for each in (gated, plain))
        assert one["state"] == other["state"] == "finished"
        assert one["step"] == other["step"]
        assert one["attributes"]["MODEL_DIMS"] == other["attributes"]["MODEL_DIMS"]
        assert one["code"]["task"]["model's OWN_LAYERS.attention"].startswith("GatedAttention (")
    assert "Gated" in (folder / "gated.html").read_text()
