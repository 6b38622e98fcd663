"""The refusal to capture an optimiser's step."""

from typing import NoReturn

import torch
from torch.optim import Optimizer

from softnpu import _native
from torch_npu._errors import Fault, ending

_RULE = "captured-optimizer-state"


def is_being_captured() -> bool:
    return not torch.compiler.is_compiling() and _native.is_capturing()


def refuse_capture(optimizer: Optimizer, reason: str) -> NoReturn:
    """Under the checker too, since the program would go on with wrong values."""
    seen = f"{type(optimizer).__name__} {reason}"
    _native.report(_RULE, seen)
    raise RuntimeError(
        f"Attempting NPU graph capture of step(), but {seen} [rule {_RULE}]"
        + ending(Fault.UNSUPPORTED)
    )
