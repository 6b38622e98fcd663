"""An Ascend NPU made of software. The device itself comes with `import torch_npu`."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from softnpu.checker.report import Report

__version__ = "0.1.0"


def check(
    chips: str | Iterable[str] | None = None, *, strict: bool | None = None
) -> "AbstractContextManager[Report]":
    """Runs a `with` block under the checker, and fills in its report when the block ends.

    `chips` decide what counts as an error, and `strict` makes warnings fail too. Both default to
    `[tool.softnpu]`, and `chips` then to the chip that the device acts as.
    """
    from pathlib import Path

    from softnpu.checker import config, recording

    return recording.checking(config.find(Path.cwd()).overridden(chips, strict))
