import pytest
from helpers import invoke, invoke_json, look

pytestmark = pytest.mark.short


def test_the_table_has_a_row_for_each_experiment():
    status, said = invoke("list")
    rows = {line.split()[0]: line.split()[1:] for line in said.splitlines()}
    assert (status, len(rows)) == (0, 1 + 58)
    assert rows["LmCloudSpmd2B"] == ["2.14B", "4", "32", "1,024", "1x4x1"]
    assert rows["LmCloudTransformerAdam"][-1] == "pmap"


@pytest.mark.parametrize(("pattern", "count"), [("mlperf", 6), ("*Mlp", 2), ("lm_cloud", 19)])
def test_a_pattern_is_a_part_or_a_glob(pattern, count):
    assert len(invoke_json("list", pattern)) == count


def test_no_match_suggests_names():
    status, said = invoke("list", "SmalMlp")
    assert status == 2
    assert "Did you mean SmallMlp" in said
    assert invoke_json("list", "SmalMlp") == []


def test_json_comes_without_importing_jax_or_tensorflow(tmp_path):
    (record,), slow = look("list", "175B", cwd=tmp_path)
    assert not slow
    assert record.pop("summary")
    assert record == {
        "name": "LmCloudSpmdPipeline175B",
        "path": "paxml_exps.params.lm_cloud.LmCloudSpmdPipeline175B",
        "params": 174_350_077_184,
        "devices": 128,
        "global_batch": 96,
        "seq_len": 2048,
        "ici_mesh": [1, 1, 1, 16],
        "dcn_mesh": [8, 1, 1, 1],
        "mesh_axes": {"stage": 8, "replica": 1, "data": 1, "mdl": 16},
    }
