"""Safetensors files on a disk or in a bucket, one tensor at a time.

The format's own library maps a whole local file to read it, and takes all of a file's tensors at
once to write it.
"""

import dataclasses
import json
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from pathlib import Path

import ml_dtypes
import numpy as np

from paxml_exps import json_input, storage
from paxml_exps.errors import InputError

WEIGHTS = "model.safetensors"
INDEX = f"{WEIGHTS}.index.json"
EVERY_SHARD = "model*.safetensors"
_FLOATS: dict[str, np.dtype] = {
    "F64": np.dtype(np.float64),
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
}
# Quantized tensors have these types, whose numbers mean nothing without their scales.
_PACKED: dict[str, np.dtype] = {
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "U8": np.dtype(np.uint8),
}
_TYPES = _FLOATS | _PACKED
_LONGEST_HEADER = 10**8
_BYTES_A_REQUEST = 16 << 20

Sizes = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Saved:
    """A tensor that is read when NumPy asks for it. An index chooses some of its rows."""

    file: storage.Location
    name: str
    code: str
    shape: Sizes
    start: int
    is_packed: bool = False

    @property
    def dtype(self) -> np.dtype:
        if self.code not in (_PACKED if self.is_packed else _FLOATS):
            raise InputError(
                f"{self.name} is of the type {self.code}. Use a model that is not quantized."
            )
        return _TYPES[self.code]

    def as_packed(self) -> "Saved":
        """Returns the same tensor for a reader that will apply its scales."""
        return dataclasses.replace(self, is_packed=True)

    def __getitem__(self, index: int | slice) -> "Saved":
        rows, rest = range(self.shape[0])[index], self.shape[1:]
        first, shape = (rows, rest) if isinstance(rows, int) else (rows.start, (len(rows), *rest))
        start = self.start + first * math.prod(rest) * self.dtype.itemsize
        return dataclasses.replace(self, shape=shape, start=start)

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        content = np.empty(math.prod(self.shape) * self.dtype.itemsize, np.uint8)

        def fetch(at: int) -> None:
            part = content[at : at + _BYTES_A_REQUEST]
            if len(found := self.file.read(self.start + at, len(part))) != len(part):
                raise InputError(f"{self.file} is cut short within {self.name}. Get it again.")
            part[:] = np.frombuffer(found, np.uint8)

        storage.in_parallel(fetch, range(0, len(content), _BYTES_A_REQUEST))
        return np.asarray(content.view(self.dtype).reshape(self.shape), dtype)


def _listed_in(file: storage.Location) -> Iterator[Saved]:
    size = found.size if (found := file.stat()) else 0
    length = int.from_bytes(file.read(0, 8), "little")
    if length > min(size - 8, _LONGEST_HEADER):
        raise ValueError("it ends within its header")
    header, at = json_input.loads(file.read(8, length)), 0
    header.pop("__metadata__", None)
    for name, about in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        (start, end), shape = about["data_offsets"], tuple(about["shape"])
        if not all(type(number) is int and number >= 0 for number in (start, end, *shape)):
            raise ValueError(f"{name} has a place or a size that is no whole number")
        dtype = _TYPES.get(about["dtype"])
        if start != at or (dtype is not None and end - start != math.prod(shape) * dtype.itemsize):
            raise ValueError(f"{name} has the wrong place or size")
        yield Saved(file, name, about["dtype"], shape, 8 + length + start)
        at = end
    if 8 + length + at != size:
        raise ValueError(f"it has {size:,} bytes of {8 + length + at:,}")


class Tensors(Mapping[str, np.ndarray]):
    """Reads each when it is asked for. `saved` has them unread.

    `index` says which file holds a tensor. One that it does not list must be in only one file.
    """

    def __init__(
        self,
        files: Iterable[storage.Address],
        index: Mapping[str, storage.Location] | None = None,
    ) -> None:
        self.saved: dict[str, Saved] = {}
        homes = {name: str(file) for name, file in (index or {}).items()}
        for file in map(storage.at, files):
            try:
                found = {tensor.name: tensor for tensor in _listed_in(file)}
            except storage.StorageError:
                raise
            except (AttributeError, KeyError, TypeError, ValueError) as problem:
                raise InputError(
                    f"{file} is a Git LFS pointer, not the weights. Run `git lfs pull`."
                    if b"git-lfs" in file.read(0, 64)
                    else f"{file} is cut short or damaged ({problem}). Get it again."
                ) from None
            own = {n: each for n, each in found.items() if homes.get(n, str(file)) == str(file)}
            if twice := min(own.keys() & self.saved.keys(), default=None):
                raise InputError(
                    f"{twice} is in both {self.saved[twice].file} and {file}, and {INDEX} does not "
                    "say which counts. Get the whole model again."
                )
            self.saved |= own
        if absent := min(homes.keys() - self.saved.keys(), default=None):
            raise InputError(
                f"{homes[absent]} lacks {absent}, which {INDEX} places there. Get the whole model "
                "again."
            )

    def __getitem__(self, name: str) -> np.ndarray:
        return np.asarray(self.saved[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self.saved)

    def __len__(self) -> int:
        return len(self.saved)


def _shards(sizes: Mapping[str, int], most: int) -> dict[str, list[str]]:
    """Returns the tensors of each file. One that is over the limit gets a file of its own."""
    groups, room = list[list[str]](), -1
    for name, size in sizes.items():
        if size > room:
            groups.append([])
            room = most
        groups[-1].append(name)
        room -= size
    if len(groups) == 1:
        return {WEIGHTS: groups[0]}
    return {f"model-{n:05}-of-{len(groups):05}.safetensors": g for n, g in enumerate(groups, 1)}


def _header(shapes: Mapping[str, Sizes], dtypes: Mapping[str, np.dtype]) -> bytes:
    codes = {dtype: code for code, dtype in _FLOATS.items()}
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, shape in shapes.items():
        start, end = end, end + math.prod(shape) * dtypes[name].itemsize
        header[name] = {"dtype": codes[dtypes[name]], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _cast(tensor: np.ndarray, name: str, dtype: np.dtype) -> np.ndarray:
    with np.errstate(over="ignore"):
        cast = np.ascontiguousarray(tensor, dtype)
    if dtype != tensor.dtype and not np.isfinite(cast).all() and np.isfinite(tensor).all():
        raise InputError(f"{name} has values that {dtype} cannot hold. Use --dtype float32.")
    return cast


def write(
    folder: Path,
    shapes: Mapping[str, Sizes],
    tensor_of: Callable[[str], np.ndarray],
    dtype: np.dtype,
    shard_bytes: int,
    in_float32: Container[str] = (),
) -> Iterator[Path]:
    """Asks for the tensors in order, and yields each file of them when it is complete."""
    dtypes = {name: np.dtype(np.float32) if name in in_float32 else dtype for name in shapes}
    sizes = {name: math.prod(shape) * dtypes[name].itemsize for name, shape in shapes.items()}
    shards = _shards(sizes, shard_bytes)
    for shard, names in shards.items():
        with (folder / shard).open("wb") as file:
            file.write(_header({name: shapes[name] for name in names}, dtypes))
            for name in names:
                file.write(_cast(tensor_of(name), name, dtypes[name]).view(np.uint8).data)
        yield folder / shard
    if len(shards) > 1:
        files = {name: shard for shard, names in shards.items() for name in names}
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files}
        (folder / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
