"""Starting from the weights of a model that lacks some, or that stacks its layers otherwise."""

import re

import numpy as np
import pytest
from helpers import ON_FOUR, SPECS, TINY, make, train
from users_layers import GatedGroups, using

import paxml_exps as px
from paxml_exps import storage
from paxml_exps.catalog.layers import table
from paxml_exps.catalog.layers.kind import Kind
from paxml_exps.errors import InputError
from paxml_exps.formats.checkpoint_files import find_checkpoint
from paxml_exps.params import smol
from paxml_exps.provenance.new_weights import Form, NewWeights, Place
from paxml_exps.training.checkpoints import carrying
from paxml_exps.training.checkpoints.arrays import ArrayReader
from paxml_exps.training.checkpoints.layouts import CheckpointLayout

MATRIX = Form("float32", (4, 4))
STORED = {Place("post.w", n): MATRIX for n in range(3)} | {Place("final_ln.scale", None): MATRIX}
GATED = STORED | {Place("gate", 1): MATRIX}


@pytest.mark.parametrize(
    ("named", "needed", "said"),
    [
        ((), GATED, "gate in layer 1: absent there, float32[4, 4] here"),
        ((), GATED, "set NEW_WEIGHTS to ['gate']."),
        (("gates",), GATED, "'gates', which matches no weight. These differ: gate."),
        (("*",), GATED, "would discard stored weights that fit:\n  final_ln.scale\n  post.w"),
        (("gate", "1.*"), GATED, "would discard stored weights that fit:\n  1.post.w"),
        ((), dict([*STORED.items()][1:]), "float32[4, 4] there, absent here"),
    ],
)
def test_no_weight_is_new_or_dropped_in_silence(named, needed, said):
    with pytest.raises(InputError, match=re.escape(said)):
        NewWeights(named).require_complete(STORED, needed, "They do not fit")


def test_a_weight_that_is_named_in_full_starts_afresh_although_it_is_stored():
    (new := NewWeights(("ga*", "1.post.w"))).require_complete(STORED, GATED, "")
    assert new.taken(STORED, GATED) == {*STORED} - {Place("post.w", 1)}


def test_the_new_weights_of_a_kind_are_loaded_where_they_are_stored(monkeypatch):
    adding = type("Adding", (Kind,), {"new_weights": lambda _: ["gate"]})
    monkeypatch.setitem(table.KINDS, "Adding", adding)
    new = NewWeights.of(SPECS["SmolTiny"])
    for stored in (STORED, GATED):
        new.require_complete(stored, GATED, "")
        assert new.taken(stored, GATED) == {*stored}


def weights_in(job_dir):
    checkpoint = find_checkpoint(str(job_dir))[1]
    reader, found = ArrayReader(storage.at(checkpoint) / "state", CheckpointLayout.OCDBT), {}
    for path, array in carrying.stored_arrays(checkpoint).items():
        whole = np.asarray(reader.open(f"mdl_vars.{path}"))[tuple(map(slice, array.whole.shape))]
        parts = whole.reshape(-1, *array.form.shape)
        found |= dict(zip(map(str, array.places), parts, strict=True))
    return found


@pytest.mark.families
def test_only_the_named_weights_start_afresh(corpus, tmp_path):
    small = {**TINY, **ON_FOUR, **corpus.on_store(), "NUM_LAYERS": 3, "OPTIMIZER": "adamw"}
    small |= {"NUM_TRAIN_STEPS": 2, "EVAL_INTERVAL_STEPS": 0, "EVAL_AT_START": False}
    parent = train(make(smol.SmolTiny, **small), tmp_path / "parent")
    small["INITIAL_WEIGHTS"] = str(parent)
    (refusal,) = px.find(using(smol.SmolTiny, attention=GatedGroups), **small).check().errors
    assert "set NEW_WEIGHTS to ['self_attention.gate']" in refusal.message
    # The first layer now has a scan to itself. The rate of the only step is 0.
    small |= {"NEW_WEIGHTS": ["*.gate", "2.layer_norm.scale"], "NUM_TRAIN_STEPS": 1}
    small["OWN_LAYERS"] = {"attention": {"cls": GatedGroups, "layers": [0]}}
    child = train(make(smol.SmolTiny, **small), tmp_path / "child")
    before, after = weights_in(parent), weights_in(child)
    changed = {name for name in after if not np.array_equal(before.get(name), after[name])}
    assert changed == {"0.self_attention.gate", "2.layer_norm.scale"}
