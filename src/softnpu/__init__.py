"""An Ascend NPU made of software. The device itself comes with `import torch_npu`."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from softnpu import _base

if TYPE_CHECKING:
    from softnpu.checker.report import Report

__version__ = _base.VERSION


def check(
    chips: str | Iterable[str] | None = None, *, strict: bool | None = None
) -> "AbstractContextManager[Report]":
    """Runs a `with` block under the checker, and fills in its report when the block ends.

    `chips` decide what counts as an error, and `strict` makes warnings fail too. Both default to
    `[tool.softnpu]`, and `chips` then to the chip that the device acts as.
    """
    from pathlib import Path

    from softnpu._device import load_for_checker
    from softnpu.checker import config

    load_for_checker()
    from softnpu.checker import recording

    return recording.checking(config.find(Path.cwd()).overridden(chips, strict))
