"""The keys of rotary embeddings.

Transformers 4 has rope_scaling beside rope_theta, and 5 has both in rope_parameters. The readers
put the base under the older key, and return ROPE_SCALING.
"""

import math
from collections.abc import Mapping

from paxml_exps.catalog.terms import rope
from paxml_exps.catalog.terms.value_types import COUNT, POSITIVE
from paxml_exps.errors import InputError
from paxml_exps.exchange.hf.mapping.config import OBJECT, Config

LOCAL, GLOBAL = "sliding_attention", "full_attention"  # the types of layers
_SAID = "rope_scaling, or rope_parameters,"


def _positive(value: object) -> float | None:
    return value if isinstance(value, int | float) and POSITIVE.accepts(value) else None


def _fill_in_yarn(given: dict[str, object], positions: int) -> None:
    if original := _positive(given[rope.ORIGINAL]):
        factor = _positive(given.setdefault("factor", positions / original))
        above, below = _positive(given.get("mscale")), _positive(given.get("mscale_all_dim"))
        if factor and above and below:
            above, below = (1 + 0.1 * gain * math.log(max(factor, 1)) for gain in (above, below))
            given.setdefault("attention_factor", above / below)


def _scaling(config: Config, given: Mapping[str, object]) -> dict[str, object] | None:
    """Returns ROPE_SCALING, with the numbers that transformers would fill in."""
    config.require({"partial_rotary_factor": 1}, given)
    kind = given.get("rope_type", given.get("type"))
    if any(isinstance(value, dict) for value in given.values()):
        config.beyond.append(f"{_SAID} for each type of layer")
    if kind is None and "factor" in given:
        config.beyond.append(f"{_SAID} with a factor but no rope_type")
    if kind in (None, "default"):
        return None
    if str(kind) not in rope.KEYS:
        config.beyond.append(f"{_SAID} of the type {kind!r}")
        return None
    positions = config.get("max_position_embeddings", COUNT)
    filled = {rope.ORIGINAL: positions, **{k: v for k, v in given.items() if v is not None}}
    if kind == "yarn":
        _fill_in_yarn(filled, positions)
    known = sorted(set.union(*rope.KEYS[str(kind)]) & filled.keys())
    scaling = {"rope_type": kind, **{key: filled[key] for key in known}}
    if not rope.is_scaling(scaling):
        raise InputError(
            f"In config.json of {config.source}, {_SAID} must be {rope.DESCRIPTION}. It has "
            f"{scaling}. Mend it, or save the model again."
        )
    return scaling


def parameters(config: Config) -> dict[str, object]:
    """Returns the parameters of a family whose layers all have the same ones."""
    older, newer = (config.get(key, OBJECT) for key in ("rope_scaling", "rope_parameters"))
    return dict(older or newer or {})


def read(config: Config) -> dict[str, object] | None:
    """Reads them for a family whose layers all have the same parameters."""
    given, values = parameters(config), config.values
    values["rope_theta"] = given.get("rope_theta", values["rope_theta"])
    if rope.ORIGINAL in values:
        given[rope.ORIGINAL] = values[rope.ORIGINAL]
    return _scaling(config, given)


def read_by_layer_type(config: Config, local_key: str) -> dict[str, object] | None:
    """Reads them for a family whose local layers are not scaled, and have a base of their own.

    That base is put under `local_key`, which also holds its default.
    """
    values = config.values
    older, newer = (config.get(key, OBJECT) or {} for key in ("rope_scaling", "rope_parameters"))
    given, local = (Config(newer, config.source).get(k, OBJECT) or {} for k in (GLOBAL, LOCAL))
    given = given | older
    values[local_key] = local.get("rope_theta", values[local_key])
    values["rope_theta"] = given.get("rope_theta", values["rope_theta"])
    if newer.keys() - {GLOBAL, LOCAL}:
        config.beyond.append("rope_parameters that are not by the type of layer")
    if _scaling(config, local):
        config.beyond.append(f"rope_parameters that scale {LOCAL}")
    scaling = _scaling(config, given)
    if scaling and given.get("truncate") is False:  # transformers 4 and 5 disagree on it here
        config.beyond.append(f"{_SAID} with truncate = False")
    return scaling


def written(scaling: Mapping[str, object]) -> dict[str, object]:
    """Returns ROPE_SCALING as a config's rope_scaling, whose factors must be floats."""
    return {
        key: float(value) if type(value) is int and key != rope.ORIGINAL else value
        for key, value in scaling.items()
    }
