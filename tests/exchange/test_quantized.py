"""FP8 and MXFP4, against what transformers' dequantizers gave in make_quantized_references.py."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from exchanging import LLAMA, config_of, exported, imported, random_tensors, write_model
from safetensors.numpy import load_file

from paxml_exps.errors import InputError
from paxml_exps.exchange.hf import hf_config, quantized
from paxml_exps.exchange.hf.mapping.quantization import Fp8, Mxfp4
from paxml_exps.exchange.hf.tensor_files import Tensors

with np.load(Path(__file__).with_name("quantized_references.npz")) as stored:
    THEIRS = dict(stored)
E4M3, BLOCK = ml_dtypes.float8_e4m3fn, Fp8((4, 6))
IN_FP8 = {"w": THEIRS["fp8_codes"].view(E4M3), "w_scale_inv": THEIRS["fp8_scales"]}
IN_MXFP4 = {"w_blocks": THEIRS["mxfp4_blocks"], "w_scales": THEIRS["mxfp4_scales"]}
CODES = {"float8_e4m3fn": "F8_E4M3", "uint8": "U8", "float32": "F32", "bfloat16": "BF16"}


def save(file, tensors):
    header, content = {}, b""
    for name, tensor in tensors.items():
        span = [len(content), len(content := content + tensor.tobytes())]
        code = CODES[tensor.dtype.name]
        header[name] = {"dtype": code, "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text + content)
    return file


def restored(folder, tensors, quantization):
    return quantized.restored(Tensors([save(folder / "f", tensors)]).saved, quantization, "it")


@pytest.mark.parametrize(("rows", "columns"), [(16, 18), (13, 14), (16, 15)])
def test_fp8_gives_transformers_numbers_also_where_the_last_block_is_short(tmp_path, rows, columns):
    """Transformers takes only whole blocks, so a short one is held against the start of one."""
    found = restored(tmp_path, IN_FP8 | {"w": IN_FP8["w"][:rows, :columns]}, BLOCK)
    expected = THEIRS["fp8"][:rows, :columns]
    assert list(found) == ["w"]
    np.testing.assert_array_equal(np.asarray(found["w"]), expected, strict=True)
    np.testing.assert_array_equal(np.asarray(found["w"][3:][2:8]), expected[5:11])
    np.testing.assert_array_equal(np.asarray(found["w"][9]), expected[9])


def test_each_expert_of_a_stack_in_fp8_has_its_own_scales(tmp_path):
    scales = np.stack([IN_FP8["w_scale_inv"], 2 * IN_FP8["w_scale_inv"]])
    found = restored(tmp_path, {"w": np.stack([IN_FP8["w"]] * 2), "w_scale_inv": scales}, BLOCK)
    np.testing.assert_array_equal(np.asarray(found["w"][1][5:]), 2 * THEIRS["fp8"][5:])


def test_mxfp4_gives_transformers_numbers_whole_and_by_expert(tmp_path):
    found = restored(tmp_path, IN_MXFP4, Mxfp4())
    assert (list(found), found["w"].shape) == (["w"], THEIRS["mxfp4"].shape)
    np.testing.assert_array_equal(np.asarray(found["w"]), THEIRS["mxfp4"], strict=True)
    np.testing.assert_array_equal(np.asarray(found["w"][1]), THEIRS["mxfp4"][1])


@pytest.mark.parametrize(
    ("tensors", "quantization", "said"),
    [
        ({"w": IN_FP8["w"]}, BLOCK, "lacks w_scale_inv"),
        (IN_FP8, Fp8((8, 6)), r"shape \[4, 3\], but its quantization_config gives \[2, 3\]"),
        (IN_FP8, None, "of the type F8_E4M3"),
        (IN_FP8 | {"w_scale_inv": np.ones((4, 3), np.uint8)}, BLOCK, "of the type U8"),
        ({"w_blocks": IN_MXFP4["w_blocks"]}, Mxfp4(), "lacks w_scales"),
        (IN_MXFP4 | {"w_blocks": IN_MXFP4["w_blocks"][..., :8]}, Mxfp4(), "not MXFP4"),
        (IN_MXFP4 | {"w_scales": np.float32(IN_MXFP4["w_scales"])}, Mxfp4(), "not MXFP4"),
    ],
)
def test_numbers_without_their_scales_are_refused(tmp_path, tensors, quantization, said):
    with pytest.raises(InputError, match=said):
        np.asarray(restored(tmp_path, tensors, quantization)["w"])


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"quant_method": "gptq"}, "quant_method = 'gptq'"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt = 'e5m2'"),
        ({"quant_method": "fp8", "activation_scheme": "static"}, "activation_scheme = 'static'"),
        ({"quant_method": "fp8", "weight_block_size": None}, "weight_block_size must be"),
        ("fp8", "must be an object"),
    ],
)
def test_another_quantization_is_refused_by_name(given, said):
    with pytest.raises(InputError, match=said):
        hf_config.read(LLAMA | {"quantization_config": given}, "it")


def test_a_model_in_fp8_is_imported_and_comes_back_in_the_type_of_its_other_tensors(tmp_path):
    config = LLAMA | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [4, 6]}}
    tensors, name = random_tensors(LLAMA, ml_dtypes.bfloat16), "model.layers.1.self_attn.q_proj"
    model = write_model(tmp_path / "model", config, tensors)
    packed = {
        f"{name}.weight": IN_FP8["w"][:, :16],
        f"{name}.weight_scale_inv": THEIRS["fp8_scales"],
    }
    save(model / "model.safetensors", tensors | packed)
    out = exported(imported(model, tmp_path / "job"), tmp_path / "out")
    tensors[f"{name}.weight"] = THEIRS["fp8"][:, :16].astype(ml_dtypes.bfloat16)
    np.testing.assert_equal(load_file(out / "model.safetensors"), tensors)
    assert "quantization_config" not in config_of(out)
