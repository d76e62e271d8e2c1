"""Quantized tensors, which become float32 as they are read."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from paxml_exps.errors import InputError
from paxml_exps.exchange.hf.mapping.pieces import Sizes, Tensor
from paxml_exps.exchange.hf.mapping.quantization import Fp8, Mxfp4, Quantization
from paxml_exps.exchange.hf.tensor_files import Saved

_BYTES_A_GROUP = 16  # MXFP4 has two numbers in a byte, and 32 under one scale
# The types e2m1 and e8m0 are in ml_dtypes only from 0.5 on, which older JAX cannot use.
_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_E2M1 = np.concatenate([_MAGNITUDES, -_MAGNITUDES])
_PAIRS = np.stack([_E2M1[np.arange(256) % 16], _E2M1[np.arange(256) // 16]], axis=-1)
_E8M0 = np.append(2.0 ** np.arange(-127, 128), np.nan).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class _Fp8Tensor:
    """A matrix, or a stack of them. The last block of a row or a column may be short."""

    numbers: Saved
    scales: Saved
    block: tuple[int, int]
    first_row: int = 0

    @property
    def shape(self) -> Sizes:
        return self.numbers.shape

    def __getitem__(self, index: int | slice) -> Tensor:
        if len(self.shape) > 2:
            return _Fp8Tensor(self.numbers[index], self.scales[index], self.block)
        if isinstance(index, int):
            return np.asarray(self[index : index + 1])[0]
        first_row = self.first_row + range(self.shape[0])[index].start
        return _Fp8Tensor(self.numbers[index], self.scales, self.block, first_row)

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        found, scales = np.asarray(self.numbers, np.float32), np.asarray(self.scales, np.float32)
        (rows, columns), (height, width) = self.shape[-2:], self.block
        of_columns = np.arange(columns) // width
        for band in range(self.first_row // height, math.ceil((self.first_row + rows) / height)):
            top = band * height - self.first_row
            found[..., max(top, 0) : top + height, :] *= scales[..., band : band + 1, of_columns]
        return np.asarray(found, dtype)


@dataclasses.dataclass(frozen=True)
class _Mxfp4Tensor:
    """The experts' matrices, or one of them. Each is saved with its outputs first, and has its
    inputs first once it is unpacked.
    """

    blocks: Saved
    scales: Saved

    @property
    def shape(self) -> Sizes:
        *experts, outputs, groups = self.scales.shape
        return *experts, groups * 2 * _BYTES_A_GROUP, outputs

    def __getitem__(self, index: int | slice) -> Tensor:
        if len(self.shape) > 2:
            return _Mxfp4Tensor(self.blocks[index], self.scales[index])
        return np.asarray(self)[index]

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        found = _PAIRS[np.asarray(self.blocks)]
        with np.errstate(over="ignore"):  # an import refuses what is not finite, by its name
            found *= _E8M0[np.asarray(self.scales)][..., None, None]
        return np.asarray(found.reshape(*self.scales.shape[:-1], -1).swapaxes(-1, -2), dtype)


def _scales(tensors: Mapping[str, Saved], name: str, shape: Sizes, source: str) -> Saved:
    if name not in tensors:
        raise InputError(f"{source} lacks {name}. Get the whole model again.")
    if (scales := tensors[name]).shape != shape:
        raise InputError(
            f"{name} of {source} has the shape {list(scales.shape)}, but its quantization_config "
            f"gives {list(shape)}. Use the config.json that was saved with it."
        )
    return scales


def _fp8(tensors: Mapping[str, Saved], block: tuple[int, int], source: str) -> dict[str, Tensor]:
    found = dict[str, Tensor](tensors)
    for name, tensor in tensors.items():
        if tensor.code == "F8_E4M3" and len(tensor.shape) >= 2:
            *stack, rows, columns = tensor.shape
            grid = *stack, math.ceil(rows / block[0]), math.ceil(columns / block[1])
            scales = _scales(tensors, f"{name}_scale_inv", grid, source)
            found[name] = _Fp8Tensor(tensor.as_packed(), scales, block)
            found.pop(scales.name, None)
    return found


def _mxfp4(tensors: Mapping[str, Saved], source: str) -> dict[str, Tensor]:
    found = dict[str, Tensor](tensors)
    for name, blocks in tensors.items():
        whole = name.removesuffix("_blocks")
        if whole == name or whole in tensors:
            continue
        scales = _scales(tensors, f"{whole}_scales", blocks.shape[:-1], source)
        if (blocks.code, scales.code, blocks.shape[3:]) != ("U8", "U8", (_BYTES_A_GROUP,)):
            raise InputError(
                f"{name} of {source} and its scales are not MXFP4, which has {_BYTES_A_GROUP} "
                "bytes and one more for each group of each expert's outputs. Get the model again."
            )
        found[whole] = _Mxfp4Tensor(blocks.as_packed(), scales.as_packed())
        del found[name], found[scales.name]
    return found


def restored(
    tensors: Mapping[str, Saved], quantization: Quantization, source: str
) -> Mapping[str, Tensor]:
    """Returns the tensors as a model that is not quantized has them. None of them is read yet."""
    if isinstance(quantization, Fp8):
        return _fp8(tensors, quantization.block, source)
    return _mxfp4(tensors, source) if isinstance(quantization, Mxfp4) else tensors
