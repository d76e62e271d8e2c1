import pytest

from paxml_exps.errors import InputError
from paxml_exps.planning.hardware import CHIPS, parse_target, slices_of


@pytest.mark.parametrize(
    ("name", "topology", "chips", "devices", "hosts", "wraps"),
    [
        ("v4-8", "2x2x1", 4, 4, 1, (False,) * 3),
        ("v4-3072", "8x12x16", 1536, 1536, 384, (True,) * 3),
        ("v5p-64", "2x4x4", 32, 32, 8, (False,) * 3),
        ("v5p-4x4x20", "4x4x20", 320, 320, 80, (True,) * 3),
        ("v5e-1", "1x1", 1, 1, 1, (False, False)),
        ("V5litepod-128", "8x16", 128, 128, 32, (False, True)),
        ("v6e-256", "16x16", 256, 256, 64, (True, True)),
        ("tpu7x-128", "4x4x4", 64, 128, 16, (True,) * 3),
    ],
)
def test_a_name_gives_the_slice(name, topology, chips, devices, hosts, wraps):
    one, three = parse_target(name), parse_target(name, 3)
    assert (one.topology, one.chips, one.devices, one.hosts) == (topology, chips, devices, hosts)
    assert one.wraps == wraps
    assert (three.chips, three.devices, three.hosts) == (3 * chips, 3 * devices, 3 * hosts)


def test_every_slice_is_found_by_its_name():
    for chip in CHIPS.values():
        assert [parse_target(one.name) for one in slices_of(chip)] == slices_of(chip)


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        *((text, "v4, v5e, v5p, v6e, tpu7x") for text in ("", "v3-8", "a100", "128")),
        *((f"v5p{size}", "v5p-8, v5p-16") for size in ("", "-", "-100", "-0", "--8", "-²", "-x")),
        *((f"v4-{size}", "4x4x4 cubes") for size in ("4x4", "4x4x6", "0x4x4", "400x400x400")),
        ("v6e-512", "v6e-256."),
    ],
)
def test_a_wrong_name_lists_the_right_ones(text, hint):
    with pytest.raises(InputError, match=hint):
        parse_target(text)
