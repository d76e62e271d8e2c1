"""Laying the declared mesh on TPU chips, in one way for a run and for `compile`."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental import mesh_utils
from paxml import partitioning


def device_mesh(model: Any, devices: Sequence[Any], *, split_axes: bool = True) -> Any:
    """Pax's arrangement wherever it has one.

    Pax wants each mesh axis to be a product of whole axes of the slice. Where it is not, as with
    [1, 64, 24] on 8x12x16, `split_axes` lets JAX share an axis of the slice between mesh axes.
    """
    ici, dcn = model.ici_mesh_shape, model.dcn_mesh_shape
    if math.prod(dcn or ()) > 1:
        return mesh_utils.create_hybrid_device_mesh(
            ici, dcn, devices, allow_split_physical_axes=split_axes
        )
    return mesh_utils.create_device_mesh(
        ici,
        devices,
        contiguous_submeshes=bool(model.contiguous_submeshes),
        allow_split_physical_axes=split_axes,
    )


def pax_can_arrange(model: Any, devices: Sequence[Any]) -> bool:
    try:
        device_mesh(model, devices, split_axes=False)
    except NotImplementedError:
        return False
    return True


def partitioner_on(task: Any, devices: Sequence[Any]) -> partitioning.Partitioner:
    """What Pax makes for training, on these devices. `task` may be a config."""
    return partitioning.PjitPartitioner(
        init_is_eval=False,
        reshard_inputs=True,
        task=task,
        device_mesh=device_mesh(task.model, devices),
    )


def fallback_partitioner(experiment: Any) -> partitioning.Partitioner | None:
    """For the `partitioner` hook: None, which leaves it to Pax, unless Pax would fail."""
    devices = jax.devices()
    if devices[0].platform != "tpu":
        return None
    task_p = experiment.task()
    if task_p.model.ici_mesh_shape is None or pax_can_arrange(task_p.model, devices):
        return None
    return partitioner_on(task_p, devices)
