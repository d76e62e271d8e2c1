"""Against JAX's own mesh builder, on stand-ins that have a TPU device's coordinates."""

import itertools
import math
import types

import pytest
from helpers import make

from paxml_exps.params import c4
from paxml_exps.planning.hardware import CHIPS, parse_target, slices_of
from paxml_exps.planning.placement import place
from paxml_exps.training.hosts import device_mesh

KINDS = {"v4": "TPU v4", "v5e": "TPU v5 lite", "v5p": "TPU v5p", "v6e": "TPU v6 lite"}


def devices_of(target):
    sides = [*target.shape, 1][:3]
    return [
        types.SimpleNamespace(
            platform="tpu",
            device_kind=KINDS.get(target.chip.name, "TPU7x"),
            coords=coords,
            core_on_chip=core,
        )
        for coords in itertools.product(*map(range, sides))
        for core in range(target.chip.devices)
    ]


def model(ici):
    return types.SimpleNamespace(ici_mesh_shape=ici, dcn_mesh_shape=None, contiguous_submeshes=None)


@pytest.mark.parametrize("chip", CHIPS)
def test_it_knows_which_meshes_pax_can_arrange(chip):
    for target in (one for one in slices_of(CHIPS[chip]) if one.devices <= 256):
        devices, count = devices_of(target), target.devices
        sizes = [n for n in range(1, count + 1) if count % n == 0]
        for ici in (s for s in itertools.product(sizes, repeat=3) if math.prod(s) == count):
            arranged = device_mesh.pax_can_arrange(model(ici), devices)
            assert place(ici, target).splits_axes != arranged, (target.name, ici)


def test_the_mesh_of_gpt3_needs_a_split_axis_and_gets_one():
    devices, gpt3 = devices_of(parse_target("v4-3072")), model([1, 64, 24])
    assert not device_mesh.pax_can_arrange(gpt3, devices)
    mesh = device_mesh.device_mesh(gpt3, devices)
    assert mesh.shape == (1, 64, 24)
    assert len({device.coords for device in mesh.flat}) == 1536


def test_off_a_tpu_the_mesh_is_left_to_pax():
    assert make(c4.C4SpmdGpt3Tiny).partitioner() is None


def test_rings_and_more_axes_carry_more():
    assert place((1, 16, 4), parse_target("v4-128")).bytes_per_second[1:] == (180e9, 90e9)
    assert place((1, 16, 2), parse_target("v4-64")).bytes_per_second[1:] == (90e9, 45e9)
    assert place((1, 32, 2), parse_target("v4-128")).bytes_per_second[2] == 45e9
