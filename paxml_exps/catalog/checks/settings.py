"""Rules about single attributes: their names and types."""

from collections.abc import Iterator

from paxml_exps.catalog.attributes import ATTRIBUTES
from paxml_exps.catalog.names import did_you_mean, nearest
from paxml_exps.catalog.spec import Spec, Trait
from paxml_exps.catalog.terms.finding import Finding, error, warning

_OBJECTS = {
    "ACTIVATION_CLS": "layers.GELU",
    "MODEL_CLASS": "layers.LanguageModel",
    "CHECKPOINT_POLICY": "layers.AutodiffCheckpointType.SAVE_NOTHING",
}


def unknown(spec: Spec) -> Iterator[Finding]:
    """A real attribute of another family is only a warning, unless it passes for one of ours."""
    known = [name for name, setting in spec.settings.items() if setting.declared]
    for name, setting in spec.settings.items():
        if setting.declared or setting.read_by_user:
            continue
        said = f"{setting.origin} sets {name}, which nothing reads."
        if name not in ATTRIBUTES or nearest(name, known, cutoff=0.8):
            hint = did_you_mean(name, known) or f" Remove it, or call it _{name}."
            yield (error if setting.by_user else warning)(name, said + hint)
        elif name.endswith("MESH_SHAPE"):  # the batch would follow it, and the model would not
            yield error(name, f"{said} For a mesh, build on an SPMD experiment.")


def types(spec: Spec) -> Iterator[Finding]:
    if not spec.traits & {Trait.MLP, Trait.TRANSFORMER}:
        return  # a model of the user's own may mean something else by these names
    for name, setting in spec.settings.items():
        if not (setting.declared and name in ATTRIBUTES):
            continue
        type_, value = ATTRIBUTES[name].type, setting.value
        if name in spec.stated:  # code may build what no attribute can say, within the limits
            if type_.is_exceeded_by(value):
                yield error(name, f"{spec.name}'s code makes {name} {value}. Use {type_.bound}.")
        elif name in _OBJECTS and str(value).startswith("'"):
            yield error(name, f"{name} is the text {value}. Use an object: {_OBJECTS[name]}.")
        elif refusal := type_.refusal(name, value, repr(value)):
            yield error(name, refusal)
    chooses_rate = spec.has(Trait.CHOSEN_SCHEDULE)
    if spec.attributes.get("LEARNING_RATE", 0) is None and not chooses_rate:
        yield error("LEARNING_RATE", "LEARNING_RATE must be a number here, such as 1e-3.")
