"""Today's models, as `show`, `check`, `plan` and `export megatron` see them."""

import pytest
from helpers import SPECS, invoke, invoke_json

# As transformers counts them.
PARAMS = {
    "Llama32_1B": 1_235_814_400,
    "Llama31_8B": 8_030_261_248,
    "Llama31_70B": 70_553_706_496,
    "Llama31_405B": 405_853_388_800,
    "Qwen3_600M": 596_049_920,
    "Qwen3_8B": 8_190_735_360,
    "Gemma3_1B": 999_885_952,
    "SmolLM3_3B": 3_075_098_624,
    "Mixtral8x7B": 46_702_792_704,
    "Qwen3Moe30B": 30_532_122_624,
    "DeepSeekV3": 671_026_404_352,
    "Moonlight16B": 15_960_108_544,
    "GptOss20B": 20_914_757_184,
}
LONG = ("Llama31_8B", "--set=MAX_SEQ_LEN=131072", "--set=PERCORE_BATCH_SIZE=0.0625")


@pytest.mark.parametrize("name", PARAMS)
def test_each_has_its_published_size_and_fits_the_slice_that_it_names(name):
    assert invoke_json("show", name)["params"] == PARAMS[name]
    plan = invoke_json("plan", name, "--target", SPECS[name].summary.split()[-1].rstrip("."))
    assert plan["fits"] and not plan["is_close"] and not plan["splits_axes"]
    status, message = invoke("export", "megatron", name)
    assert status == 2 and "cannot express" in message


def test_show_gives_the_active_parameters():
    assert invoke_json("show", "Mixtral8x7B")["active_params"] == 12_879_925_248
    assert "active_params" not in invoke_json("show", "Llama31_8B")


def test_a_window_saves_attentions_flops():
    flops = [
        invoke_json("show", "Gemma3_1B", f"--set=WINDOW_PATTERN={pattern}")["flops_per_token"]
        for pattern in ("G", "L")
    ]
    assert flops[0] - flops[1] == 12 * 4 * 256 * 26 * (8192 - (2 * 512 - 512**2 // 8192))


def test_the_search_splits_a_long_sequence_and_tries_an_expert_axis():
    long = invoke_json("plan", *LONG, "--target", "v6e-16", "--search")
    assert long["fits"] and long["mesh_axes"]["sequence"] > 1
    assert "'sequence'" in long["subclass"].replace('"', "'")
    ranked = invoke_json("plan", "Mixtral8x7B", "--target", "v5p-128", "--search")["candidates"]
    assert any("expert" in each["mesh_axes"] for each in ranked)


@pytest.mark.parametrize(
    ("name", "setting", "said"),
    [
        ("Mixtral8x7B", "EXPERTS_PER_TOKEN=9", "over NUM_EXPERTS"),
        ("Mixtral8x7B", "EXPERTS_PER_TOKEN=1", "NORMALIZE_ROUTING=False"),
        ("Mixtral8x7B", "ICI_MESH_SHAPE={'expert': 3}", "no multiple of the mesh's expert axis"),
        ("Llama31_8B", "ICI_MESH_SHAPE={'expert': 2}", "NUM_EXPERTS is not set"),
        ("Llama31_8B", "ICI_MESH_SHAPE={'sequence': 3}", "MAX_SEQ_LEN (8192) is no multiple"),
        ("Llama31_8B", "ROPE_SCALING={'rope_type': 'yarn'}", "yarn has factor"),
        ("Llama31_8B", "WINDOW_PATTERN=LG", "SLIDING_WINDOW is None"),
        ("Gemma3_1B", "WINDOW_PATTERN=G", "makes none of the 26 layers local"),
        ("Gemma3_1B", "WINDOW_PATTERN=local", "the letters L"),
        ("C4SpmdPipelineAdam", "ICI_MESH_SHAPE={'stage': 2, 'sequence': 2}", "A pipeline cannot"),
    ],
)
def test_check(name, setting, said):
    assert said in invoke("check", name, "--set", setting)[1]
