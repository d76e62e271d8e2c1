"""One digest for any plain values."""

import hashlib


def digest_of(facts: object) -> str:
    """Returns the SHA-256 of the `repr` of `facts`.

    Stores and job folders keep such digests. So a dataclass that is among the facts must keep its
    name and its fields.
    """
    return hashlib.sha256(repr(facts).encode()).hexdigest()
