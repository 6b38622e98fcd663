"""The card's way of ending an error and of keeping quiet, from csrc/runtime/errors.h."""

import enum

from softnpu import _native

error_suffix = _native.error_suffix
warn = _native.warn
warn_once = _native.warn_once


class ErrorCode(enum.IntEnum):
    PARAMETER = 1
    TYPE = 2
    VALUE = 3
    UNSUPPORTED = 7
