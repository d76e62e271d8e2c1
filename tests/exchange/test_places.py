"""What a family can say about its tensors, and what happens to what it does not say."""

import dataclasses

import numpy as np
import pytest
from hf_cases import CASES
from safetensors.numpy import load_file

from paxml_exps.catalog.attributes import ATTRIBUTES
from paxml_exps.errors import InputError
from paxml_exps.exchange.hf import hf_config, hf_weights, pax_arrays, tensor_files
from paxml_exps.exchange.hf.families import FAMILIES, mistral
from paxml_exps.exchange.hf.mapping.pieces import weight_name
from paxml_exps.exchange.hf.mapping.places import Place, fused, linear

DECODER = hf_config.read(CASES["mixtral"], "it")
RNG = np.random.default_rng(0)
WEIGHTS = {weight_name(*key): np.float32(RNG.normal(size=s)) for key, s in DECODER.weights.items()}
QUERY, KEY, VALUE = (f"self_attention.{name}" for name in ("query", "key", "value"))
PAIRS_APART = (0, 2, 4, 6, 1, 3, 5, 7)
STACKED = Place("both", (0,), has_inputs_first=True, stacks_experts=True, interleaves=True)


class Odd(mistral.Mixtral):
    places = {
        **mistral.Mixtral.places,
        "ff_layer.experts_gate": STACKED,
        "ff_layer.experts_up": dataclasses.replace(STACKED, part=1),
        "ff_layer.router": Place("kept", (0,), is_buffer=True),
    }

    def places_in(self, decoder, layer):
        if layer == 0:
            return self.places | fused("qkv", QUERY, KEY, VALUE)
        return {
            **self.places,
            **linear(QUERY, "q", order=PAIRS_APART),
            **linear(KEY, "kv", interleaves=True),
            **linear(VALUE, "kv", interleaves=True, part=1),
        }

    def wanted(self, names, decoder, source):
        return [name for name in names if not name.startswith("model.layers.2.")]


@pytest.fixture
def odd(monkeypatch):
    monkeypatch.setitem(FAMILIES, "odd", Odd())
    return hf_weights.FromPax(DECODER, "odd", WEIGHTS)


def test_weights_are_joined_interleaved_and_reordered_as_their_places_say(odd):
    def rows(*weights):
        return np.concatenate([WEIGHTS[f"{name}.w"].reshape(24, -1).T for name in weights])

    same = np.testing.assert_array_equal
    same(odd.tensor("model.layers.0.qkv.weight"), rows(f"0.{QUERY}", f"0.{KEY}", f"0.{VALUE}"))
    by_head = odd.tensor("model.layers.1.kv.weight").reshape(2, 2, 8, 24)
    same(by_head.swapaxes(0, 1).reshape(32, 24), rows(f"1.{KEY}", f"1.{VALUE}"))
    queries, ours = (
        odd.tensor("model.layers.1.q.weight").T.reshape(24, 4, 8),
        WEIGHTS[f"1.{QUERY}.w"],
    )
    same(np.concatenate([queries[..., ::2], queries[..., 1::2]], -1), ours)
    both = odd.tensor("model.layers.0.both")
    same(both[..., ::2], WEIGHTS["0.ff_layer.experts_gate"])
    same(both[..., 1::2], WEIGHTS["0.ff_layer.experts_up"])


def test_they_come_back_from_a_file_without_the_tensors_that_are_not_wanted(odd, tmp_path):
    shapes = odd.shapes | {"model.layers.2.further": (1,)}

    def tensor(name):
        return odd.tensor(name) if name in odd.shapes else np.ones(1)

    files = tensor_files.write(tmp_path, shapes, tensor, np.dtype(np.float32), 10**9)
    found = hf_weights.ToPax(DECODER, "odd", tensor_files.Tensors(files).saved, "it")
    assert found.keys() == WEIGHTS.keys()
    for name, weight in WEIGHTS.items():
        np.testing.assert_allclose(found[name], weight, rtol=0, atol=3e-7)
    assert found.params == odd.params == sum(w.size for w in WEIGHTS.values()) - 2 * 24 * 4


def test_a_buffer_stays_in_float32(odd, tmp_path):
    [file] = tensor_files.write(
        tmp_path, odd.shapes, odd.tensor, np.dtype("f2"), 10**9, odd.buffers
    )
    wide = {name for name, tensor in load_file(file).items() if tensor.dtype == np.float32}
    assert wide == {"model.layers.0.kept", "model.layers.1.kept"}


def test_zeros_stand_for_the_biases_that_a_gpt2_lacks():
    decoder = hf_config.read(CASES["gpt2"], "it").changed({"USE_BIAS": False})
    weights = {weight_name(*key): np.ones(sizes) for key, sizes in decoder.weights.items()}
    tensors = hf_weights.FromPax(decoder, "gpt2", weights)
    assert hf_config.obstacles(decoder, "gpt2") == []
    assert tensors.tensor("transformer.h.1.attn.c_attn.bias").tolist() == [0] * 36
    assert tensors.tensor("transformer.h.1.mlp.c_proj.bias").tolist() == [1] * 12


def test_a_weight_without_a_place_is_refused():
    with pytest.raises(InputError, match=r"no counterpart in mixtral: 0\.new"):
        hf_weights.FromPax(DECODER, "mixtral", WEIGHTS | {"0.new": np.ones(1)})


def test_an_attribute_that_no_family_knows_makes_them_all_unfit(monkeypatch):
    monkeypatch.setitem(ATTRIBUTES, "NEW", ATTRIBUTES["QK_NORM"])
    assert DECODER.changed({"NEW": False}) == DECODER
    for kind in FAMILIES:
        lines = hf_config.obstacles(DECODER.changed({"NEW": True}), kind)
        assert "NEW: it is True, and would have to be False" in lines


def test_weights_that_no_gradient_trains_join_the_others():
    variables = {"params": {"lm": {"a": 1}}, "non_trainable": {"lm": {"b": 2}}, "other": {"c": 3}}
    assert pax_arrays.in_one_tree(variables) == {"lm": {"a": 1, "b": 2}}
