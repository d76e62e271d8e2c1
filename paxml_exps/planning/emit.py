"""Writing overrides as the source of a subclass."""

from collections.abc import Mapping

from paxml_exps.catalog import attributes
from paxml_exps.catalog.attributes.budget import TRAIN_TOKENS
from paxml_exps.catalog.spec import STEPS, Spec
from paxml_exps.planning.hardware import Target

_ARCHITECTURES = "paxml_exps.recipes.architectures"


def _source(name: str, value: object) -> tuple[str, str | None]:
    """An expression for a plain value, and the import that it needs."""
    type_ = attributes.ATTRIBUTES[name].type if name in attributes.ATTRIBUTES else None
    if type_ is attributes.DTYPES:
        return f"jnp.{value}", "from jax import numpy as jnp"
    if type_ is attributes.REMAT_POLICIES:
        return f"Remat.{value}", f"from {_ARCHITECTURES} import Remat"
    if type_ in (attributes.ACTIVATIONS, attributes.MODELS):
        if package := str(value).rpartition(".")[0]:
            return str(value), f"import {package}"
        module = "activations" if type_ is attributes.ACTIVATIONS else "models"
        return f"{module}.{value}", f"from praxis.layers import {module}"
    if name == "EMB_W_DATA_DIMS" and isinstance(value, list):
        value = tuple(value)
    text = repr(value)
    return text if '"' in text or "\\" in text else text.replace("'", '"'), None


def subclass(
    base: Spec, target: Target, values: Mapping[str, object], *, adds_pipeline: bool = False
) -> str:
    """A whole module, which `--module` can import."""
    slices = f"x{target.slices}" if target.slices > 1 else ""
    name = f"{base.name}On{target.name.capitalize().replace('-', '')}{slices}"
    imports = {
        "from paxml.experiment_registry import register",
        f"from {base.path.rpartition('.')[0]} import {base.name}",
    }
    if adds_pipeline:
        imports.add(f"from {_ARCHITECTURES} import Pipelined")
    body = []
    if values.get(TRAIN_TOKENS):  # a class may state only one length
        values = {name: value for name, value in values.items() if name != STEPS}
    if STEPS in values and values.get("NUM_TRAIN_EPOCHS", base.epochs):
        values = {**values, "NUM_TRAIN_EPOCHS": None}  # which in a class would come first
    for key, value in values.items():
        expression, needed = _source(key, value)
        body.append(f"    {key} = {expression}")
        imports.update([needed] if needed else [])
    lines = [
        *sorted(imports),
        "",
        "",
        "@register",
        f"class {name}({'Pipelined, ' * adds_pipeline}{base.name}):",
        f'    """{base.name} on {target}."""',
        *([""] if body else []),
        *body,
    ]
    return "\n".join(lines)
