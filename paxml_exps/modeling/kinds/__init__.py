"""Building the kinds of layer that `catalog.layers.table` lists.

A kind's MODULE has whichever of these functions it needs. `kind` is an instance of that kind, and
`parts` has the configs that `training.configs.config_parts` names.

    edit_template(parts, kind)        If it is chosen, this edits the template of all layers. The
                                      fields of its rows are set afterwards.
    edit_layer(layer, kind, variant)  If it is PER_LAYER, this edits the config of each layer that
                                      has it. `kind` then knows only its own attributes.
    edit_task(task_p, kind)           This edits the finished task, as its learner. It is called
                                      for every transformer, since only the config tells for sure
                                      what a user's code has built.
    read_back(parts)                  This gives those attributes of a real config that no row's
                                      field shows. A kind that is PER_LAYER needs none.
    measure(task_p, variables, kind)  If the class has code of its own, this gives JSON that the
                                      kind gets as `measured`, or None.
"""

import importlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

from praxis import pax_fiddle

from paxml_exps.catalog.layers import table
from paxml_exps.catalog.layers.kind import Kind

Parts = Mapping[str, pax_fiddle.Config]
_Hook = Literal["edit_template", "edit_layer", "edit_task", "read_back", "measure"]


def having(hook: _Hook) -> Iterator[tuple[type[Kind], Callable[..., Any]]]:
    """The kinds whose modules have this function, each with it, in the order of the table."""
    for kind in table.KINDS.values():
        if function := kind.MODULE and getattr(importlib.import_module(kind.MODULE), hook, None):
            yield kind, function
