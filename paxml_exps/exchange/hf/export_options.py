"""The type of an export's tensors, and the size of its files."""

import re

from paxml_exps.catalog.spec import Spec
from paxml_exps.errors import InputError

DTYPE, SHARD_SIZE = "auto", "5GB"  # the defaults. "auto" is an imported model's, or else float32
DTYPES = (DTYPE, "float32", "bfloat16", "float16")
_SIZE = re.compile(r"(\d{1,18}(?:\.\d+)?) ?(?:([KMGT])(I?)B)?")


def require_dtype(dtype: str) -> None:
    if dtype not in DTYPES:
        raise InputError(f"The dtype of an export is one of {', '.join(DTYPES)}, not {dtype!r}.")


def require_adapters(spec: Spec, adapter: bool) -> None:
    if adapter and not spec.attributes.get("LORA_RANK"):
        raise InputError(
            "The run has no LORA_RANK, and so no adapter. Export it without --adapter."
        )


def shard_bytes(size: int | str) -> int:
    if found := _SIZE.fullmatch(str(size).strip().upper()):
        unit = (1024 if found[3] else 1000) ** " KMGT".index(found[2] or " ")
        if count := int(float(found[1]) * unit):
            return count
    raise InputError(
        f"The largest size of a shard is a number of bytes, or one such as 500MB or 2GiB, "
        f"not {size!r}."
    )
