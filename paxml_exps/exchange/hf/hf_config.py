"""Between a Decoder and transformers' config.json, and the choice of a family for an export."""

from paxml_exps.catalog.attributes import ATTRIBUTES, Attributes, Fact
from paxml_exps.errors import InputError
from paxml_exps.exchange.hf.decoder import Decoder
from paxml_exps.exchange.hf.families import FAMILIES
from paxml_exps.exchange.hf.mapping import quantization
from paxml_exps.exchange.hf.mapping.family import Family, Values

CONFIG = "config.json"
RESETS = "reset_at_documents"  # a key of ours, with the RESET_AT_DOCUMENTS of an exported run
# Each of these brings a kind of layer, with weights and further attributes of its own.
_SWITCHES = {
    name
    for row in ATTRIBUTES.values()
    for name in row.needs
    if Fact.SHAPES in ATTRIBUTES[name].facts and not hasattr(Attributes, name)
}


def read(values: object, source: str) -> Decoder:
    """Raises InputError with each key that the recipes cannot express."""
    keys = values if isinstance(values, dict) else {}
    if not isinstance(kind := keys.get("model_type"), str) or kind not in FAMILIES:
        known = ", ".join(sorted(FAMILIES))
        raise InputError(f"{source} has the model_type {kind!r}. Use a model of one of {known}.")
    family = FAMILIES[kind]
    quantization.read(config := family.config(keys, source))
    attributes = family.read(config)
    if lines := [f"  {line}" for line in config.beyond]:
        head = f"{source} cannot be imported. The recipes cannot express this of its config.json:"
        raise InputError("\n".join([head, *lines, "Without it, the model would be another one."]))
    return Decoder.of(family.recipe, attributes)


def write(decoder: Decoder, kind: str | None = None) -> Values:
    """Uses the keys of transformers 4, which 5 reads too. `readers.py` adds to them."""
    return FAMILIES[kind or kind_for(decoder)].write(decoder)


def _misfit(decoder: Decoder, family: Family) -> tuple[int, list[str]]:
    """Returns how many kinds of layers differ, and the obstacles."""
    config = family.config(family.write(decoder), family.model_type)
    try:
        read_back = Decoder.of(family.recipe, family.read(config))
    except InputError as problem:
        return len(_SWITCHES) + 1, [str(problem)]
    names, ours, theirs = family.differing(decoder, read_back), decoder.values, read_back.values
    lines = [
        f"{name}: it is {getattr(ours, name)}, and would have to be {getattr(theirs, name)}"
        for name in names
    ]
    return len(_SWITCHES.intersection(names)), [*lines, *family.obstacles(decoder), *config.beyond]


def obstacles(decoder: Decoder, kind: str) -> list[str]:
    """Returns a line for each attribute that would come back changed from this family's config."""
    return _misfit(decoder, FAMILIES[kind])[1]


def kind_for(decoder: Decoder, preferred: str | None = None) -> str:
    """Returns the first family that expresses the model, or else the nearest one."""

    def distance(family: Family) -> tuple[int, int, bool]:
        is_preferred = family.model_type == preferred
        shed = {name: family.fixed[name] for name in family.sheds}
        kinds, lines = _misfit(decoder.changed(shed) if is_preferred and shed else decoder, family)
        return kinds, len(lines), not is_preferred

    offered = (each for kind, each in FAMILIES.items() if each.is_offered or kind == preferred)
    return min((each for each in offered if each.recipe is decoder.recipe), key=distance).model_type
