"""Types that Pax accepts, and cannot train in."""

from collections.abc import Iterator

from paxml_exps.catalog.checks.finding import Finding, error
from paxml_exps.catalog.spec import Spec

FLOAT16 = "float16"


def no_float16(said: str, fix: str) -> str:
    return (
        f"{said} float16, whose narrow range needs a scaled loss. Pax has none, so the gradients "
        f"overflow and it skips every update. Use {fix}."
    )


def activations(spec: Spec) -> Iterator[Finding]:
    if "FPROP_DTYPE" in spec.stated:  # its code chooses, and is judged on its config
        return
    if vars(spec.values).get("FPROP_DTYPE") == FLOAT16 and spec.settings["FPROP_DTYPE"].declared:
        yield error("FPROP_DTYPE", no_float16("FPROP_DTYPE is", "FPROP_DTYPE=bfloat16 or float32"))
