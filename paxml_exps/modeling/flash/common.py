"""What all kernels of flash attention have in common."""

import numpy as np

SAVED_AS = "context"  # the name that Praxis's checkpoint policies know attention's output by


def balanced_order(length: int, parts: int) -> np.ndarray:
    """The places of the queries that each of `parts` devices takes, one device after another.

    The sequence is cut into twice as many runs, and each device takes an early and a late one. So
    all have the same work under a causal mask.
    """
    runs = np.arange(length).reshape(2 * parts, -1) if parts > 1 else np.arange(length)[None]
    pairs = (sorted({part, len(runs) - 1 - part}, key=lambda run: run % 2) for part in range(parts))
    return np.concatenate([runs[pair].ravel() for pair in pairs])
