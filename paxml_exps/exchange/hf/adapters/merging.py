"""A LoRA run's weights as those of a model without adapters."""

from collections.abc import Iterator, Mapping

import numpy as np

from paxml_exps.catalog.attributes import ATTRIBUTES, Attributes
from paxml_exps.catalog.layers.kinds.frozen import Frozen
from paxml_exps.catalog.layers.kinds.lora import COLUMNS, ROWS, Lora, is_adapter

WITHOUT_LORA = {name: row.default for name, row in ATTRIBUTES.items() if name in vars(Lora)}
ALL_WEIGHTS_TRAINED = WITHOUT_LORA | {name: row.default for name, row in Frozen.rows().items()}


def merged(matrix: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Returns `matrix + rows @ columns` in float32. Axes before the rows stack several matrices."""
    flat = columns.reshape(*rows.shape[:-2], rows.shape[-1], -1)
    total = np.matmul(rows, flat, dtype=np.float32).reshape(matrix.shape)
    total += matrix.astype(np.float32, copy=False)
    return total


class Merged(Mapping[str, np.ndarray]):
    """Adds its adapter to a matrix when that is asked for, and hides the adapters."""

    def __init__(self, arrays: Mapping[str, np.ndarray], scale: float) -> None:
        self._arrays, self._scale = arrays, np.float32(scale)
        self._names = [name for name in arrays if not is_adapter(name)]
        self._adapted = {name.removesuffix(ROWS) for name in arrays if name.endswith(ROWS)}

    @classmethod
    def of(cls, arrays: Mapping[str, np.ndarray], experiment: Attributes) -> "Merged":
        return cls(arrays, Lora(experiment).scale)

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._adapted:
            return self._arrays[name]
        rows, columns = self._arrays[name + ROWS], self._arrays[name + COLUMNS]
        return merged(self._arrays[name], rows * self._scale, columns)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
