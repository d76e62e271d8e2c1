"""The mean of several checkpoints' weights, in memory that does not grow with their number."""

import contextlib
import logging
import math
import statistics
from collections.abc import Sequence

import jax
import numpy as np
from jax import numpy as jnp

from paxml_exps.errors import InputError
from paxml_exps.exchange.averaging.sources import Source
from paxml_exps.exchange.hf import exporting
from paxml_exps.exchange.hf.adapters.merging import Merged
from paxml_exps.training.checkpoints.arrays import UnreadableError
from paxml_exps.training.checkpoints.piecewise import room_for

_log = logging.getLogger(__name__)

# Two matrices from different random starts have a cosine near 0, even if both have learnt the same.
_LEAST_COSINE = 0.2
_AT_ONCE = 2**20  # numbers, so that no temporary array is as large as a weight


def _take_in(mean: np.ndarray, weight: np.ndarray, count: int) -> float | None:
    """Updates a running mean with its `count`th weight. Returns the cosine between the two.

    Unlike a sum, a running mean leaves a weight that is the same everywhere exactly as it is.
    """
    flat_mean, flat_weight, products = mean.reshape(-1), weight.reshape(-1), np.zeros(3)
    for first in range(0, mean.size, _AT_ONCE):
        old = flat_mean[first : first + _AT_ONCE]
        new = flat_weight[first : first + _AT_ONCE].astype(np.float32)
        products += old @ new, old @ old, new @ new
        old += (new - old) / count
    both, *squares = products
    return float(both / math.sqrt(math.prod(squares))) if all(squares) else None


class Mean(contextlib.ExitStack):
    """Reads the weights that validation uses, with any adapters merged into them.

    Trust no result before `finish` has passed.
    """

    def __init__(self, sources: Sequence[Source]) -> None:
        super().__init__()
        self._sources = sources
        self._cosines: list[list[float]] = [[] for _ in sources]
        self._uneven = set[str]()

    def __enter__(self) -> "Mean":
        self._weights = [
            Merged.of(
                self.enter_context(exporting.weights_in(s.experiment, s.step, s.checkpoint)),
                s.experiment.spec().values,
            )
            for s in self._sources
        ]
        return self

    def _read(self, number: int, name: str, shape: tuple[int, ...]) -> np.ndarray:
        checkpoint = self._sources[number].checkpoint
        try:
            weight = np.asarray(self._weights[number][name])
        except UnreadableError as problem:
            raise InputError(f"Cannot read {checkpoint}: {problem}. Leave it out.") from None
        except KeyError:
            weight = None
        if weight is None or weight.shape != shape:
            raise InputError(f"{checkpoint} is another model: it has no {name} of {list(shape)}.")
        return weight

    def of(self, names: Sequence[str], like: jax.ShapeDtypeStruct) -> np.ndarray:
        """Returns the means of one array's weights, stacked. `like` describes each of them.

        It reads one checkpoint after the other. Whole numbers are taken from the last.
        """
        is_real = jnp.issubdtype(like.dtype, jnp.floating)
        dtype = np.dtype(np.float32 if is_real else like.dtype)
        means = room_for((len(names), *like.shape), dtype, may_be_on_disk=len(names) > 1)
        for number in range(len(self._sources)):
            for row, name in enumerate(names):
                weight, mean = self._read(number, name, like.shape), means[row, ...]
                if number and is_real:
                    cosine = _take_in(mean, weight, number + 1)
                    if cosine is not None and weight.ndim > 1:
                        self._cosines[number].append(cosine)
                    continue
                if number and not np.array_equal(mean, weight):
                    self._uneven.add(name)
                mean[...] = weight
        return means

    def finish(self) -> None:
        """Verifies all that was read, and refuses weights that have nothing in common."""
        self.close()
        for source, cosines in zip(self._sources, self._cosines, strict=True):
            if cosines and (cosine := statistics.median(cosines)) < _LEAST_COSINE:
                raise InputError(
                    f"The weights of {source.checkpoint} are unrelated to those before it, "
                    f"beginning with {self._sources[0].checkpoint}: their matrices have a cosine "
                    f"of {cosine:.2f}. The mean would be no working model. Average nearby "
                    "checkpoints of one run, or runs that started from the same trained weights."
                )
        if self._uneven:
            _log.warning(
                "Whole numbers have no mean, so these are as in %s: %s.",
                *(self._sources[-1].checkpoint, ", ".join(sorted(self._uneven))),
            )
