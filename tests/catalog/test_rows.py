"""What follows from the rows, the shape and the named axes, without JAX."""

import types
import typing

import pytest
from helpers import SPECS, invoke, invoke_json

from paxml_exps.catalog.attributes import ATTRIBUTES, Attributes
from paxml_exps.catalog.layers.table import KINDS
from paxml_exps.catalog.mesh import Role, declared_mesh
from paxml_exps.catalog.optimizers import OPTIMIZERS

TINY, BIG = "C4SpmdGpt3Tiny", ("C4Spmd16BV6e64", "--target", "v6e-64")


def test_each_annotation_takes_none_just_where_its_row_does():
    hints = {
        n: h for c in (Attributes, *KINDS.values()) for n, h in typing.get_type_hints(c).items()
    }
    for name in ATTRIBUTES:
        hint = hints[name]
        assert (types.NoneType in typing.get_args(hint)) == ATTRIBUTES[name].type.accepts(None), (
            name
        )


def test_rows_name_only_what_exists():
    assert ATTRIBUTES["OPTIMIZER"].type.choices == tuple(OPTIMIZERS)
    for name, row in ATTRIBUTES.items():
        assert set(row.needs) <= set(ATTRIBUTES)
        assert row.family is None or row.type.accepts(row.default), name
        assert (row.part == "rule") == any(each.reads(name) for each in OPTIMIZERS.values())


@pytest.mark.parametrize(
    ("name", "named", "listed"),
    [
        ("C4Spmd1BAdam4Replicas", {"mdl": 2, "data": 4}, [1, 4, 2]),
        ("C4SpmdPipelineGpt3SmallAdam8Replicas", {"stage": 2, "data": 4}, [2, 1, 4, 1]),
    ],
)
def test_named_axes_mean_what_their_list_means(name, named, listed):
    plans = [
        invoke_json("plan", name, "--target", "v4-16", f"--set=ICI_MESH_SHAPE={shape}")
        for shape in (named, listed)
    ]
    assert plans[0] == plans[1] and plans[0]["hbm_bytes"]
    splits = declared_mesh(SPECS[name].overridden({"ICI_MESH_SHAPE": named}).values).splits
    assert splits[Role.BATCH] == splits[Role.WEIGHTS] == named["data"]


@pytest.mark.parametrize(
    ("shape", "said"),
    [({"stage": 2}, "has no pipeline"), ({"model": 2}, "by axis"), ({"data": 0}, "above 0")],
)
def test_an_axis_that_cannot_be_is_named(shape, said):
    status, message = invoke("check", TINY, f"--set=ICI_MESH_SHAPE={shape}")
    assert status and said in message


def test_qk_norm_adds_two_scales_a_layer():
    plain, normed = (invoke_json("show", TINY, f"--set=QK_NORM={on}") for on in (False, True))
    a = plain["attributes"]
    more = 2 * a["NUM_LAYERS"] * a["MODEL_DIMS"] // a["NUM_HEADS"]
    assert normed["params"] - plain["params"] == more


def test_muon_keeps_one_moment_for_the_layers():
    adam, muon = (invoke_json("plan", *BIG, f"--set=OPTIMIZER={n}") for n in ("adamw", "muon"))
    assert 0.5 < muon["hbm_parts"]["optimizer"] / adam["hbm_parts"]["optimizer"] < 0.52
    assert "OPTIMIZER is None" in invoke("check", TINY, "--set=MUON_BETA=0.9")[1]


@pytest.mark.parametrize("setting", ["QK_NORM=True", "Z_LOSS=0.0001", "OPTIMIZER=muon"])
def test_the_export_for_megatron_refuses_by_name(setting):
    status, message = invoke("export", "megatron", TINY, "--set", setting)
    assert status == 2 and f"cannot express {setting}" in message
