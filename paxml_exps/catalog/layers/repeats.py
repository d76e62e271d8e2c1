"""How a list of layers repeats, and so how scans can run it."""

import itertools
from collections.abc import Hashable, Sequence

from paxml_exps.catalog.layers.kind import Kind

Scan = tuple[int, int]  # the layers of a block, and how often the block repeats


def variants_of(kinds: Sequence[Kind]) -> list[tuple[Hashable, ...]]:
    """For each layer, the variant that each kind gives it. Layers with equal ones are alike."""
    return list(zip(*(kind.variants() for kind in kinds), strict=True))


def period(layers: Sequence[Hashable]) -> int:
    """The fewest layers whose repeats make up all of them."""
    depth = len(layers)
    return next(n for n in range(1, depth + 1) if depth % n == 0 and layers[n:] == layers[:-n])


def _best_scan(layers: Sequence[Hashable]) -> Scan:
    """The scan from the first layer on that spares the compiler the most layers."""

    def repeats(size: int) -> int:
        same = itertools.takewhile(
            bool, (a == b for a, b in zip(layers, layers[size:], strict=False))
        )
        return 1 + sum(same) // size

    options = ((size, repeats(size)) for size in range(1, len(layers) // 2 + 2))
    return max(options, key=lambda scan: scan[0] * (scan[1] - 1))


def scans(kinds: Sequence[Kind]) -> list[Scan]:
    """The scans that run the layers of these kinds, one after another.

    The names of a checkpoint's arrays follow from the result, so it must never change for a model.
    Without a kind that is built layer by layer, there is one scan over whole periods.
    """
    layers = variants_of(kinds)
    if not any(kind.PER_LAYER for kind in kinds):
        return [(size := period(layers), len(layers) // size)]
    found: list[Scan] = []
    while layers:
        size, times = _best_scan(layers)
        layers = layers[size * times :]
        if times == 1 and found and found[-1][1] == 1:  # layers that never repeat share a block
            size += found.pop()[0]
        found.append((size, times))
    return found
