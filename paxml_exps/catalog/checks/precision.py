"""Types that Pax accepts, and in which it would give wrong numbers."""

import re
from collections.abc import Iterator

from paxml_exps.catalog.spec import Spec
from paxml_exps.catalog.terms.finding import Finding, error
from paxml_exps.errors import ExpsError

FLOAT16 = "float16"


def no_float16(said: str, fix: str) -> str:
    return (
        f"{said} float16, whose narrow range needs a scaled loss. Pax has none, so the gradients "
        f"overflow and it skips every update. Use {fix}."
    )


def _is_import(weights: str) -> bool:
    from paxml_exps import storage
    from paxml_exps.formats import imported

    try:
        with storage.briefly():
            record = imported.read(re.sub(r"/checkpoints(/checkpoint_\d+)?/?$", "", weights))
            return bool(record and record.imported)
    except ExpsError:  # the run's start says what is wrong with the folder
        return False


def _rounded_norms(spec: Spec) -> Iterator[Finding]:
    """Pax's own rounding suits the weights that were trained under it, and no others."""
    get, setting = spec.attributes.get, spec.settings.get("KEEP_PRECISION")
    is_unchosen = setting and not (setting.value or setting.by_user)
    weights = get("INITIAL_WEIGHTS")
    if is_unchosen and get("FPROP_DTYPE") == "bfloat16" and weights and _is_import(weights):
        yield error(
            "KEEP_PRECISION",
            f"In bfloat16, {spec.name} rounds its norms as Pax does, which would change the model "
            f"that was imported to {weights}. Use KEEP_PRECISION=True.",
        )


def activations(spec: Spec) -> Iterator[Finding]:
    yield from _rounded_norms(spec)
    if "FPROP_DTYPE" in spec.stated:  # its code chooses, and is judged on its config
        return
    if vars(spec.values).get("FPROP_DTYPE") == FLOAT16 and spec.settings["FPROP_DTYPE"].declared:
        yield error("FPROP_DTYPE", no_float16("FPROP_DTYPE is", "FPROP_DTYPE=bfloat16 or float32"))
