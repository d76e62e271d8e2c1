"""The checksums of a shard's small blocks, by which a window is verified without the rest.

A shard's `.sums` file has four bytes for each block of its ids, and then for each block of its
index. They are the block's CRC32C, XORed with the start of its file's SHA-256 in the manifest. So
sums that are damaged, or that came with another shard, can raise a false alarm but pass no damage.
Stores hold these files, so the layout never changes.
"""

import hashlib
from collections.abc import Iterable

import google_crc32c
import numpy as np

from paxml_exps.formats import manifest

IDS_A_BLOCK = 8192
ENDS_A_BLOCK = 1024  # of an index
SUM_BYTES = 4
CHUNK_BYTES = 4 << 20  # a whole number of blocks of either kind


def size_for(items: int, items_a_block: int) -> int:
    """Returns how many bytes the sums of one file take."""
    return SUM_BYTES * -(-items // items_a_block)


def size_of(shard: manifest.Shard) -> int:
    return size_for(shard.length, IDS_A_BLOCK) + size_for(shard.documents, ENDS_A_BLOCK)


def _mask(sha256: str) -> np.uint32:
    return np.uint32(int(sha256[:8], 16))


def crcs_of(content: bytes, block_bytes: int) -> list[int]:
    starts = range(0, len(content), block_bytes)
    return [google_crc32c.value(content[start : start + block_bytes]) for start in starts]


def of_file(chunks: Iterable[bytes], block_bytes: int) -> tuple[str, bytes]:
    """Takes a file in chunks of CHUNK_BYTES. Returns its SHA-256, and its sums as they are kept."""
    whole, crcs = hashlib.sha256(), []
    for chunk in chunks:
        whole.update(chunk)
        crcs += crcs_of(chunk, block_bytes)
    sums = np.array(crcs, np.uint32) ^ _mask(whole.hexdigest())
    return whole.hexdigest(), sums.astype("<u4").tobytes()


def crcs_in(sums: bytes, sha256: str) -> np.ndarray:
    """Turns stored sums back into the CRCs that `crcs_of` must give for their blocks."""
    return np.frombuffer(sums, "<u4", len(sums) // SUM_BYTES) ^ _mask(sha256)
