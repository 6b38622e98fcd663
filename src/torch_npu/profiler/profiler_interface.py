"""One stretch of recording: what the native recorder gathers, with marks and collections added."""

import dataclasses
import enum
import gc
import os
import sys
import threading
import time
from typing import Any

from softnpu import _native
from torch_npu import _compat
from torch_npu.npu.mstx import _listeners, _open_ranges, _Range
from torch_npu.profiler._log import flag, warn
from torch_npu.profiler.experimental_config import ProfilerLevel, _ExperimentalConfig

__all__ = ["supported_activities"]


class ProfilerActivity(enum.Enum):
    CPU = 0
    NPU = 1


def supported_activities() -> set[ProfilerActivity]:
    return set(ProfilerActivity)


@dataclasses.dataclass
class _Details:
    """The five flags that a thread is recorded with."""

    record_shapes: bool
    profile_memory: bool
    with_stack: bool
    with_flops: bool  # the card's output has no place for them either
    with_modules: bool

    def __post_init__(self) -> None:
        vars(self).update({name: flag(name, value) for name, value in vars(self).items()})


class _Traced(threading.local):
    calls = False


_traced = _Traced()


def _record_thread(details: _Details) -> bool:
    """Adds this thread's operators to the recording under way. False if there is none."""
    _stop_recording_thread()
    if not _native.record_thread(details.record_shapes):
        return False
    if details.with_stack or details.with_modules:
        if sys.getprofile() is None:
            _traced.calls = True
            _native.record_python_calls(details.with_stack, _compat.MODULE_CALL)
        else:
            warn("Another Python profiler is running, so there will be no call stacks.")
    return True


def _stop_recording_thread() -> None:
    if _traced.calls:
        sys.setprofile(None)
        _traced.calls = False
    _native.stop_recording_thread()


class _Recorder:
    """Records from its creation until finish()."""

    def __init__(
        self, activities: set[ProfilerActivity], details: _Details, config: _ExperimentalConfig
    ) -> None:
        self.process = os.getpid()
        self._config = config
        self._ranges: list[_Range] = []
        self._collections: list[tuple[int, int, int]] = []
        self._collection_start = time.monotonic_ns()
        self._steps: list[tuple[int, int]] = []
        kernels = config.profiler_level != ProfilerLevel.Level_none
        _native.start_recording(
            kernels and ProfilerActivity.NPU in activities, details.profile_memory
        )
        if config.mstx:
            _listeners.append(self._add_range)
        if config.gc_detect_threshold is not None:
            gc.callbacks.append(self._time_collection)
        if ProfilerActivity.CPU in activities:
            _record_thread(details)

    def begin_step(self, number: int) -> None:
        self._steps.append((number, time.monotonic_ns()))

    def _add_range(self, ended: _Range) -> None:
        if self._config._keeps_domain(ended.domain):
            self._ranges.append(ended)

    def _time_collection(self, phase: str, facts: dict[str, int]) -> None:
        now = time.monotonic_ns()
        if phase == "start":
            self._collection_start = now
        elif now - self._collection_start >= (self._config.gc_detect_threshold or 0) * 1e6:
            self._collections.append((facts["generation"], self._collection_start, now))

    def finish(self) -> None:
        _stop_recording_thread()
        if self._config.gc_detect_threshold is not None:
            gc.callbacks.remove(self._time_collection)
        if self._config.mstx:
            _listeners.remove(self._add_range)
            for begun, _ in list(_open_ranges.values())[::-1]:
                self._add_range(begun._replace(end=time.monotonic_ns()))
        self._native = _native.stop_recording()

    def raw_data(self) -> dict[str, Any]:
        """What _recording.py gives its types. It is made only for a file, since that takes time."""
        raw = self._native.to_dict()
        ranges = [span._replace(start=max(span.start, raw["start"])) for span in self._ranges]
        return raw | {
            "process": self.process,
            "steps": self._steps,
            "ranges": ranges,
            "collections": self._collections,
        }
