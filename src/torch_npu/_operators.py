"""The table of the npu:: and atb:: operators."""

from softnpu import _native

OVERLOADS = _native.npu_operators()
EXPOSED = {row.family: row for row in OVERLOADS if row.exposure != _native.Exposure.HIDDEN}
