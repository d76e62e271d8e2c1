"""The quantizations that an import undoes, as a config names them."""

import dataclasses

from paxml_exps.catalog.terms.value_types import COUNT, Type
from paxml_exps.exchange.hf.mapping.config import OBJECT, Config

_KEY = "quantization_config"
_BLOCK = Type(
    "a list of two whole numbers above 0",
    lambda value: isinstance(value, list) and len(value) == 2 and all(map(COUNT.accepts, value)),
    limit=2**31,
)


@dataclasses.dataclass(frozen=True)
class Fp8:
    """Matrices are in e4m3, with one scale for each block of this many rows and columns."""

    block: tuple[int, int]


@dataclasses.dataclass(frozen=True)
class Mxfp4:
    """Matrices are in e2m1, with a power of two for each 32 inputs."""


Quantization = Fp8 | Mxfp4 | None


def read(config: Config) -> Quantization:
    """Adds a quantization that is neither of the two to `config.beyond`."""
    if (given := config.get(_KEY, OBJECT)) is None:
        return None
    if (method := given.get("quant_method")) == "mxfp4":
        return Mxfp4()
    if method != "fp8":
        config.beyond.append(f"{_KEY} with quant_method = {method!r}, which is not fp8 or mxfp4")
        return None
    inner = Config({"weight_block_size": [128, 128], **given}, config.source)
    inner.require({"fmt": "e4m3", "activation_scheme": "dynamic", "expert_dtype": "fp8"}, given)
    config.beyond += [f"{_KEY} with {line}" for line in inner.beyond]
    rows, columns = inner.get("weight_block_size", _BLOCK)
    return Fp8((rows, columns))
