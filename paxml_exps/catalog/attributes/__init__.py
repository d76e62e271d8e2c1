"""Every attribute that the recipes read: its type and meaning. Defaults live in the classes."""

import dataclasses

from paxml_exps.catalog.attributes import data, model, optimizer, run
from paxml_exps.catalog.attributes.model import ACTIVATIONS as ACTIVATIONS
from paxml_exps.catalog.attributes.model import DTYPES as DTYPES
from paxml_exps.catalog.attributes.model import MODELS as MODELS
from paxml_exps.catalog.attributes.model import REMAT_POLICIES as REMAT_POLICIES
from paxml_exps.catalog.attributes.model import STORED_DTYPES as STORED_DTYPES
from paxml_exps.catalog.attributes.optimizer import COSINE as COSINE
from paxml_exps.catalog.attributes.optimizer import EXPONENTIAL as EXPONENTIAL
from paxml_exps.catalog.attributes.optimizer import FLAT as FLAT
from paxml_exps.catalog.attributes.optimizer import LINEAR as LINEAR
from paxml_exps.catalog.attributes.value_types import Type


@dataclasses.dataclass(frozen=True)
class Attribute:
    group: str
    type: Type
    meaning: str


ATTRIBUTES = {
    name: Attribute(group, type_, meaning)
    for table in (model, data, optimizer, run)
    for group, members in table.GROUPS.items()
    for name, (type_, meaning) in members.items()
}
