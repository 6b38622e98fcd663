"""Optimizers' steps in a graph: what a replay would get wrong is refused."""

import threading
import weakref
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer

from softnpu import _native
from torch_npu._errors import ErrorCode, error_suffix

Settings = dict[tuple[int, str], Any]  # by the number of the group, and name
# Those of one graph, each with the addresses of its state.
Steps = dict[weakref.ref[Optimizer], tuple[Settings, set[int]]]


class _Capture(threading.local):
    def __init__(self) -> None:
        self.steps: Steps = {}


_capture = _Capture()
_steps_of: weakref.WeakKeyDictionary[object, Steps] = weakref.WeakKeyDictionary()


def is_being_captured() -> bool:
    return not torch.compiler.is_compiling() and _native.is_capturing()


def _refuse(rule: str, opening: str, seen: str) -> NoReturn:
    """Under the checker too, since the program would go on with wrong values."""
    _native.report(rule, seen)
    raise RuntimeError(f"{opening}, but {seen} [rule {rule}]{error_suffix(ErrorCode.UNSUPPORTED)}")


def refuse_capture(optimizer: Optimizer, reason: str) -> NoReturn:
    opening = "Attempting NPU graph capture of step()"
    _refuse("captured-optimizer-state", opening, f"{type(optimizer).__name__} {reason}")


def _as_captured(value: Any) -> Any:
    """A replay reads a device tensor anew from its address, and keeps any other value."""
    if isinstance(value, tuple | list):
        return tuple(map(_as_captured, value))
    if isinstance(value, torch.Tensor):
        return value.tolist() if value.is_cpu else f"the tensor at {value.data_ptr():#x}"
    return value if isinstance(value, int | float) else None


def _settings(optimizer: Optimizer) -> Settings:
    return {
        (index, name): _as_captured(group.get(name))
        for index, group in enumerate(optimizer.param_groups)
        for name in optimizer.defaults
    }


def _state_addresses(optimizer: Optimizer) -> set[int]:
    values = (value for state in optimizer.state.values() for value in state.values())
    return {value.data_ptr() for value in values if getattr(value, "is_npu", False)}


def begin_capture(graph: object) -> Steps:
    """Returns the dict that this thread's capture will note its steps in."""
    _capture.steps = _steps_of[graph] = {}
    return _capture.steps


def note_step(optimizer: Optimizer) -> None:
    _capture.steps[weakref.ref(optimizer)] = _settings(optimizer), _state_addresses(optimizer)


def check_replay(graph: object) -> None:
    """Settings that another graph has captured pass: the program keeps a graph for each."""
    for reference, (captured, addresses) in _steps_of.get(graph, {}).items():
        if (optimizer := reference()) is None:
            continue
        if not addresses <= _state_addresses(optimizer):
            _refuse(
                "captured-optimizer-state",
                "A replay advances the state that step() had at its capture",
                f"{type(optimizer).__name__}'s was replaced: capture again, or copy into it",
            )
        now = _settings(optimizer)
        changed = [key for key in captured if key in now and now[key] != captured[key]]
        others = (steps[reference][0] for steps in _steps_of.values() if reference in steps)
        if changed and now not in others:
            key = changed[0]
            _refuse(
                "captured-optimizer-setting",
                "A replay repeats step() with the settings of its capture",
                f"{type(optimizer).__name__}'s {key[1]} went from {captured[key]} to {now[key]}: "
                "capture again, or make it an npu tensor and change that in place",
            )
