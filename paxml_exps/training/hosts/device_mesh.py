"""Laying the declared mesh on TPU chips, in one way for a run and for `compile`."""

import math
from collections.abc import Sequence

import jax
import numpy as np
from jax.experimental import mesh_utils
from paxml import partitioning, tasks_lib
from praxis import base_model, pax_fiddle

from paxml_exps.experiment_protocol import Experiment


def device_mesh(
    model: pax_fiddle.Config | base_model.BaseModel,
    devices: Sequence[jax.Device],
    *,
    split_axes: bool = True,
) -> np.ndarray:
    """Arranges the devices as the model's mesh, in Pax's way wherever Pax has one.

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


def pax_can_arrange(model: pax_fiddle.Config, devices: Sequence[jax.Device]) -> bool:
    try:
        device_mesh(model, devices, split_axes=False)
    except NotImplementedError:
        return False
    return True


def partitioner_on(
    task: tasks_lib.SingleTask | pax_fiddle.Config, devices: Sequence[jax.Device]
) -> partitioning.Partitioner:
    """Returns the partitioner that Pax would make for training, on these devices."""
    return partitioning.PjitPartitioner(
        init_is_eval=False,
        reshard_inputs=True,
        task=task,
        device_mesh=device_mesh(task.model, devices),
    )


def fallback_partitioner(experiment: Experiment) -> partitioning.Partitioner | None:
    """Returns a partitioner only where Pax would fail to make one. None leaves it to Pax."""
    devices = jax.devices()
    if devices[0].platform != "tpu":
        return None
    task_p = experiment.task()
    if task_p.model.ici_mesh_shape is None or pax_can_arrange(task_p.model, devices):
        return None
    return partitioner_on(task_p, devices)
