"""The flags that libtpu gets, in a run and in `compile` alike."""

import re
from collections.abc import Mapping

VARIABLE = "LIBTPU_INIT_ARGS"
# Without it, every device draws the whole of each random array and then keeps its own part.
_SPLIT_GENERATOR = "xla_tpu_spmd_rng_bit_generator_unsafe"
GENERATOR_FLAG = f"--{_SPLIT_GENERATOR}=true"


def has_generator_flag(environment: Mapping[str, str]) -> bool:
    """Whether it is there at all, be it on or off."""
    return bool(re.search(rf"-(no)?{_SPLIT_GENERATOR}\b", environment.get(VARIABLE, "")))


def libtpu_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """What to add to an environment before libtpu loads. Its own flags stay, and win."""
    ours = "" if has_generator_flag(environment) else GENERATOR_FLAG
    return {VARIABLE: f"{ours} {environment.get(VARIABLE, '')}".strip()}
