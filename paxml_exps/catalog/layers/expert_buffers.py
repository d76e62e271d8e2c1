"""How many rows a device sets aside for its experts. The layer and `plan` both follow these sizes.

A row is one token on its way to one expert. A buffer holds somewhat more than an even load, and
whatever does not fit goes through in further, smaller rounds.
"""

import dataclasses
import math

_MARGIN = 0.25  # of an even load: the first round's room to spare, and each further round's size
_UNIT = 128  # the TPU's kernel takes rows in multiples of this


@dataclasses.dataclass(frozen=True)
class Buffers:
    """Where there are several lanes, each carries rows to one device of the expert axis.

    With one lane, a device gathers all tokens of that axis instead, and picks its own rows.
    """

    lanes: int
    first: int  # rows of a lane in the first round
    further: int  # the same in each further round, or 0 if the first has room for any load

    @property
    def rows(self) -> int:
        """The length of the arrays that go through a device's experts in the first round."""
        return self.lanes * self.first


def buffers_for(tokens: int, per_token: int, experts: int, devices: int) -> Buffers:
    """Each of the expert axis's `devices` has so many `tokens`. The way that moves less wins."""

    def with_lanes(lanes: int) -> Buffers:
        even = tokens * per_token / lanes
        most = tokens * min(per_token, experts // devices) * devices // lanes
        first, further = (_UNIT * math.ceil(even * part / _UNIT) for part in (1 + _MARGIN, _MARGIN))
        return Buffers(lanes, first, further) if first < most else Buffers(lanes, most, 0)

    sent = with_lanes(devices)
    return sent if sent.first < tokens else with_lanes(1)
