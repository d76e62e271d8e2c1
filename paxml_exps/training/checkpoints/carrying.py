"""Carrying a checkpoint's weights into a model that has new ones, or stacks its layers otherwise.

Weights are matched by the number of their layer and by their name within it.
"""

import collections
import dataclasses
import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
from flax import traverse_util
from jax import numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from paxml import trainer_lib
from paxml.train_states import TrainState
from praxis import base_layer, pytypes

from paxml_exps import storage
from paxml_exps.errors import InputError
from paxml_exps.formats.checkpoint_files import saved_weights
from paxml_exps.modeling.stacking import numbering
from paxml_exps.provenance.new_weights import Form, NewWeights, Place
from paxml_exps.training import hosts
from paxml_exps.training.checkpoints import restoring
from paxml_exps.training.checkpoints.layouts import CheckpointLayout

_log = logging.getLogger(__name__)

_STACKERS = ("sub", "body")  # a scan's and a pipeline's layers lie below these


class Array(NamedTuple):
    """One array of a model. Its leading axes, if it has any, run over layers."""

    leading: tuple[int, ...]
    form: Form  # of one layer's part
    places: tuple[Place, ...]

    @property
    def whole(self) -> Form:
        return Form(self.form.dtype, (*self.leading, *self.form.shape))


def arrays_of(variables: pytypes.NestedHParams) -> dict[str, Array]:
    """Describes the leaves of a tree of WeightHParams, by their paths and in their order."""
    leaves = jax.tree_util.tree_flatten_with_path(variables)[0]
    return {
        ".".join(str(getattr(key, "key", getattr(key, "idx", key))) for key in path): Array(
            tuple(weight.repeat_prefix or ()),
            Form(jnp.dtype(weight.dtype).name, tuple(weight.shape)),
            tuple(Place(held.name, layer) for layer in held.layers or [None]),
        )
        for (path, weight), held in zip(leaves, numbering.held_by(variables), strict=True)
    }


def _saved(tree: object, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Form]]:
    if isinstance(tree, Mapping) and "unpadded_shape" in tree:
        yield ".".join(path), Form(jnp.dtype(tree["dtype"]).name, tuple(tree["unpadded_shape"]))
    elif isinstance(tree, Mapping | list):
        for key, branch in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _saved(branch, (*path, str(key)))


def stored_forms(checkpoint: storage.Address) -> dict[str, Form]:
    """Describes a checkpoint's weights by their paths. Pax's oldest checkpoints describe none."""
    try:
        return dict(_saved(saved_weights(checkpoint)))
    except storage.StorageError:
        raise
    except (ValueError, AttributeError):
        raise InputError(f"The metadata of {checkpoint} is damaged. Use another one.") from None


def _nested(by_path: Mapping[str, object]) -> pytypes.NestedJTensor:
    return traverse_util.unflatten_dict(dict(by_path), sep=".")


def stored_arrays(checkpoint: storage.Address) -> dict[str, Array]:
    """A checkpoint does not say which axes run over layers, but a norm's scale has one other."""
    forms = stored_forms(checkpoint)
    ranks = {
        path.rpartition(".x_layers_")[0]: len(form.shape) - 1
        for path, form in forms.items()
        if ".x_layers_" in path and path.endswith("layer_norm.scale")
    }

    def described(path: str, form: Form) -> base_layer.WeightHParams:
        stack = path.rpartition(".x_layers_")[0]
        depth = sum(name in _STACKERS for name in stack.split("."))
        if "body" in stack.split("."):  # a circular pipeline has one more axis
            depth = ranks.get(stack, depth)
        shape, leading = form.shape[depth:], form.shape[:depth]
        return base_layer.WeightHParams(shape, dtype=form.dtype, repeat_prefix=leading)

    return arrays_of(_nested({path: described(path, form) for path, form in forms.items()}))


def _forms(arrays: Mapping[str, Array]) -> dict[Place, Form]:
    return {place: array.form for array in arrays.values() for place in array.places}


@dataclasses.dataclass(frozen=True)
class Transfer:
    """The way from the arrays of a checkpoint to those of a model."""

    checkpoint: storage.Address
    stored: Mapping[str, Array]
    needed: Mapping[str, Array]
    new: NewWeights

    @classmethod
    def of(
        cls, checkpoint: storage.Address, variables: pytypes.NestedHParams, new: NewWeights
    ) -> "Transfer":
        return cls(checkpoint, stored_arrays(checkpoint), arrays_of(variables), new)

    @property
    def is_plain(self) -> bool:
        """Whether the checkpoint can be read as it is."""
        there, here = ({p: a.whole for p, a in each.items()} for each in (self.stored, self.needed))
        return not there or (there == here and not self.new.named)

    def require_complete(self, name: str) -> None:
        if not self.is_plain:
            head = f"The weights in {self.checkpoint} do not fit {name}"
            self.new.require_complete(_forms(self.stored), _forms(self.needed), head)

    @functools.cached_property
    def _origins(self) -> dict[Place, tuple[str, int]]:
        """For each weight that is taken, its stored array and its place among the layers there."""
        taken = self.new.taken(_forms(self.stored), _forms(self.needed))
        return {
            place: (path, index)
            for path, array in self.stored.items()
            for index, place in enumerate(array.places)
            if place in taken
        }

    @property
    def as_stored(self) -> list[str]:
        """The paths of the model's arrays that are taken whole, and under the same path."""
        return [
            path
            for path, array in self.needed.items()
            if self.stored.get(path) == array and all(p in self._origins for p in array.places)
        ]

    def _read(
        self, metadata: trainer_lib.TrainStateMetadata, mesh: Mesh | None, averaged: bool
    ) -> dict[str, jax.Array]:
        """Reads the arrays that are taken from, padded and split as the model's own are."""
        stored = hosts.together(lambda: restoring.StoredCheckpoint(self.checkpoint))
        if mesh is None or stored.layout is CheckpointLayout.FLAX:
            raise InputError(
                f"Under pmap, the weights in {self.checkpoint} can only be loaded whole. Use an "
                "experiment with a mesh, such as SmolTiny, for both runs."
            )
        if averaged:
            stored.take_average()
        like = metadata.padded_global_shapes
        padded, tree = jax.tree.flatten(like.mdl_vars)
        specs = tree.flatten_up_to(metadata.partition_specs.mdl_vars)
        wanted, splits, unpadded = {}, {}, {}
        for array, leaf, spec in zip(self.needed.values(), padded, specs, strict=True):
            for path in {self._origins[p][0] for p in array.places if p in self._origins}:
                source, depth = self.stored[path], len(array.leading)
                shape = (*source.leading, *leaf.shape[depth:])
                wanted[path] = jax.ShapeDtypeStruct(shape, leaf.dtype)
                unpadded[path] = jax.ShapeDtypeStruct(source.whole.shape, leaf.dtype)
                across = PartitionSpec(*[None] * len(source.leading), *tuple(spec or ())[depth:])
                splits[path] = spec if source.leading == array.leading else across

        def as_state(step: object, by_path: Mapping[str, object]) -> TrainState:
            return like.replace(step=step, mdl_vars=_nested(by_path), opt_states=[])

        # The first format has only one checksum, which is that of all the weights.
        shapes = as_state(like.step, unpadded) if len(wanted) == len(self.stored) else None
        try:
            state = restoring.read_state(
                stored, as_state(like.step, wanted), mesh, as_state(PartitionSpec(), splits), shapes
            )
        except restoring.UnreadableError as problem:
            raise InputError(
                f"Cannot read {self.checkpoint}: {problem}. Use another one."
            ) from None
        return traverse_util.flatten_dict(state.mdl_vars, sep=".")

    def loaded(
        self,
        random: pytypes.NestedJTensor,
        metadata: trainer_lib.TrainStateMetadata,
        mesh: Mesh | None,
        *,
        averaged: bool = False,
    ) -> pytypes.NestedJTensor:
        """Returns a model's `random` weights, with the checkpoint's in the places that they take.

        It deletes the arrays that it replaces. Every host must call this.
        """
        leaves, tree = jax.tree.flatten(random)
        shardings = [leaf.sharding for leaf in leaves]
        for array, leaf in zip(self.needed.values(), leaves, strict=True):
            if all(place in self._origins for place in array.places):
                leaf.delete()  # the devices may not hold two models
        values = self._read(metadata, mesh, averaged)
        uses = collections.Counter(path for path, _ in self._origins.values())
        for number, array in enumerate(self.needed.values()):
            origins = [self._origins.get(place) for place in array.places]
            paths = collections.Counter(origin[0] for origin in origins if origin)
            is_whole = all(origins) and any(self.stored[path] == array for path in paths)
            if is_whole:
                leaves[number] = values[next(iter(paths))]
            elif paths:
                join = functools.partial(self._joined, array, origins)
                leaves[number] = jax.jit(join, out_shardings=shardings[number])(
                    {path: values[path] for path in paths}, None if all(origins) else leaves[number]
                )
            uses -= paths
            values = {path: value for path, value in values.items() if path in uses}
        if fresh := {p.name for p in _forms(self.needed) if p not in self._origins}:
            _log.info("These weights start afresh: %s.", ", ".join(sorted(fresh)))
        return tree.unflatten(leaves)

    def _joined(
        self,
        like: Array,
        origins: Sequence[tuple[str, int] | None],
        values: Mapping[str, jax.Array],
        random: jax.Array | None,
    ) -> jax.Array:
        """Stacks the layers of one array. Those without an origin keep their `random` weights."""

        def part(whole: jax.Array, array: Array, index: int) -> jax.Array:
            return whole.reshape(-1, *whole.shape[len(array.leading) :])[index]

        parts = []
        for index, origin in enumerate(origins):
            if origin:
                parts.append(part(values[origin[0]], self.stored[origin[0]], origin[1]))
            elif random is not None:
                parts.append(part(random, like, index))
        return jnp.stack(parts).reshape((*like.leading, *parts[0].shape))
