"""The table of the npu:: and atb:: operators."""

import enum
from typing import NamedTuple

from softnpu import _native


class Exposure(enum.IntEnum):
    PUBLIC = 0
    ATTRIBUTE = 1
    HIDDEN = 2


class Overload(NamedTuple):
    """A row of csrc/ops/declare/registration.h."""

    space: str
    name: str
    derivative: int
    exposure: int
    built: bool
    modes: str
    missing: str
    has_host_operands: bool

    @property
    def family(self) -> str:
        return self.name.partition(".")[0]


OVERLOADS = [Overload(*row) for row in _native.npu_operators()]
EXPOSED = {row.family: row for row in OVERLOADS if row.exposure != Exposure.HIDDEN}
