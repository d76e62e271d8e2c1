"""Whether a model whose output layer is frozen can learn to end its answers.

A base model has never seen the tokens that its chat template ends a turn with. Training has moved
all such unseen tokens alike, so their columns of the output matrix are nearly equal. Whatever the
layers before it learn, one of them then never gets more probability than the others.
"""

import logging
from typing import TYPE_CHECKING

from paxml_exps import storage
from paxml_exps.catalog.corpora import chats
from paxml_exps.catalog.shape import Shape, shape_of
from paxml_exps.catalog.spec import Spec, Trait
from paxml_exps.errors import InputError
from paxml_exps.formats import bases
from paxml_exps.formats.checkpoint_files import note_in

if TYPE_CHECKING:
    import numpy as np

_log = logging.getLogger(__name__)

_ROWS = 128  # of the matrix, which are enough to measure distances by
# Of the median distance to other tokens. SmolLM2's <|im_end|> has 0.016 in the base model and 0.15
# after tuning. GPT-2's unseen tokens have 0.055, and ordinary tokens have more than 0.25.
_LEAST_DISTANCE = 0.08


def _first_rows(checkpoint: storage.Address, name: str) -> "np.ndarray":
    import tensorstore as ts  # `check` needs it for nothing else

    note = note_in(checkpoint)
    if note and note.base and name in note.base.arrays:
        checkpoint, name = bases.find(checkpoint) or checkpoint, note.base.arrays[name]
    state = storage.at(checkpoint) / "state"
    keys: object = (state / name).kvstore()
    if (state / "manifest.ocdbt").stat():
        keys = {"driver": "ocdbt", "base": state.kvstore(), "path": f"{name}/"}
    array = ts.open({"driver": "zarr", "kvstore": keys}, read=True).result()
    return array[: min(_ROWS, array.shape[0])].read().result().astype("float32")


def is_untrained(columns: "np.ndarray", token: int) -> bool:
    """Whether the token's column is nearly another's, or the mean that a new token is given."""
    import numpy as np

    distances = np.linalg.norm(columns - columns[:, [token]], axis=0)
    to_mean = np.linalg.norm(columns.mean(1) - columns[:, token])
    nearest = min(np.delete(distances, token).min(), to_mean)
    return bool(nearest <= _LEAST_DISTANCE * np.median(distances))


def _fix(shape: Shape) -> str:
    tables = ["softmax", *["embedding_lookup"] * (not shape.ends.is_tied)]
    return next(filter(None, (kind.how_to_train(tables) for kind in shape.kinds)))


def require_learnable(spec: Spec, checkpoint: storage.Address) -> None:
    """Refuses to tune the weights in this checkpoint on chats that they could never end."""
    if not spec.has(Trait.TRANSFORMER) or (shape := shape_of(spec)).logits.trains:
        return
    stores = [store for store in chats.stores_of(spec).values() if not store.are_pairs]
    if not (ends := {end.id: end for s in stores for end in s.end_tokens if end.trained}):
        return
    try:
        columns = _first_rows(checkpoint, f"mdl_vars.params.lm.{shape.logits.name}")
    except InputError:
        raise
    except ValueError as problem:  # as TensorStore calls every error
        _log.warning("The end tokens' weights were not checked. %s", str(problem)[:200])
        return
    columns = columns[:, : shape.ends.vocabulary]
    for end in ends.values():
        if end.id < columns.shape[1] and is_untrained(columns, end.id):
            raise InputError(
                f"The model could never learn to stop. The weights in {checkpoint} have not been "
                f"trained on the end token {end.text}, as is usual in a base model, and the output "
                f"layer is frozen. {_fix(shape)} Or start from a model that can chat."
            )
