"""The card's error codes and warnings, from csrc/runtime/errors.h."""

from softnpu import _native

ErrorCode = _native.ErrorCode
error_suffix = _native.error_suffix
warn = _native.warn
warn_once = _native.warn_once
