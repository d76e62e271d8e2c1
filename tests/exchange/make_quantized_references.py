"""Remakes quantized_references.npz with transformers' own dequantizers.

.venv/transformers/bin/python tests/exchange/make_quantized_references.py
"""

from pathlib import Path

import numpy as np
import torch
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

rng = np.random.default_rng(0)


def fp8():
    """The matrix has every finite number of e4m3, in 4 by 3 blocks of 4 by 6."""
    codes = rng.permutation(np.resize(np.uint8([n for n in range(256) if n % 128 != 127]), 288))
    codes, scales = codes.reshape(16, 18), np.float32(rng.uniform(1e-4, 1e-2, (4, 3)))
    numbers = torch.tensor(codes).view(torch.float8_e4m3fn)
    given = {"weight": numbers, "weight_scale_inv": torch.tensor(scales)}
    found = Fp8Dequantize(None).convert(given)["weight"]
    return {"fp8_codes": codes, "fp8_scales": scales, "fp8": found.numpy()}


def mxfp4():
    """The blocks have every byte."""
    blocks = rng.permutation(np.resize(np.arange(256, dtype=np.uint8), 384)).reshape(2, 6, 2, 16)
    scales = rng.integers(100, 150, (2, 6, 2), np.uint8)
    found = convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales))
    return {"mxfp4_blocks": blocks, "mxfp4_scales": scales, "mxfp4": found.float().numpy()}


if __name__ == "__main__":
    np.savez_compressed(Path(__file__).with_name("quantized_references.npz"), **fp8(), **mxfp4())
