"""Keeps every backward pass on its caller's thread: see csrc/compat/autograd_threads.h."""

import torch
from torch.autograd import Variable

from softnpu import _native


class _Engine(torch._C._ImperativeEngine):
    pass


def install() -> None:
    _Engine.run_backward = _native.on_this_thread(_Engine, _Engine.run_backward)  # type: ignore[method-assign]
    Variable._execution_engine = _Engine()
