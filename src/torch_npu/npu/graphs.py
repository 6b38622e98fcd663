"""Graph capture and replay. The work is done in csrc/graph."""

import os
from typing import Any

import torch

from softnpu import _native
from torch_npu import _captured_steps
from torch_npu._errors import ErrorCode, error_suffix
from torch_npu._status import accepted
from torch_npu.npu._devices import current_device, synchronize
from torch_npu.npu._graph_handlers import NpuGraphOpHandler, register_npu_graph_handler
from torch_npu.npu._graphed_callables import make_graphed_callables
from torch_npu.npu._lifecycle import _lazy_init
from torch_npu.npu._task_groups import (
    UpdatableCalls,
    graph_task_group_begin,
    graph_task_group_end,
    graph_task_update_begin,
    graph_task_update_end,
)
from torch_npu.npu.memory import empty_cache
from torch_npu.npu.streams import Stream, StreamContext, _checked_stream

__all__ = [
    "NPUGraph",
    "NpuGraphOpHandler",
    "graph",
    "graph_pool_handle",
    "graph_task_group_begin",
    "graph_task_group_end",
    "graph_task_update_begin",
    "graph_task_update_end",
    "is_current_stream_capturing",
    "make_graphed_callables",
    "register_npu_graph_handler",
    "super_kernel_scope_begin",
    "super_kernel_scope_end",
]

PoolHandle = tuple[int, int]

_ERROR_MODES = {"global": 1, "thread_local": 2, "relaxed": 3}  # at::GraphCaptureMode

_fuses_kernels = accepted("it fuses the card's kernels, which changes no value")


def is_current_stream_capturing() -> bool:
    """Whether the current stream's work is being captured. It initializes nothing."""
    return _native.is_capturing()


def graph_pool_handle() -> PoolHandle:
    """The id of a new memory pool, for graphs to share."""
    return 0, _native.Pool.new_number()


def _pool_number(pool: object) -> int:
    match pool:
        case None:
            return 0
        case (0, int(number)) if 0 <= number < 1 << 63:
            return number
    raise TypeError(
        "pool must come from graph_pool_handle(), NPUGraph.pool() or MemPool.id, "
        f"but got {pool!r}{error_suffix(ErrorCode.TYPE)}"
    )


class NPUGraph:
    """Work that is captured once and replayed on the same addresses."""

    def __init__(self) -> None:
        self._graph = _native.Graph()
        self._steps: _captured_steps.Steps = {}
        self._updatable: UpdatableCalls | None = None

    def capture_begin(
        self, pool: PoolHandle | None = None, capture_error_mode: str = "global"
    ) -> None:
        """Starts to record the current stream's work, and that of the streams that wait for it."""
        if capture_error_mode not in _ERROR_MODES:
            raise RuntimeError(
                f"Unknown capture error mode. Expected one of {', '.join(_ERROR_MODES)}, "
                f"got {capture_error_mode!r}{error_suffix(ErrorCode.PARAMETER)}"
            )
        _lazy_init()
        self._graph.capture_begin(_pool_number(pool), _ERROR_MODES[capture_error_mode])
        self._steps = _captured_steps.begin_capture(self)

    def capture_end(self) -> None:
        """Ends the capture, even if it raises."""
        self._graph.capture_end()

    def replay(self) -> None:
        """Gives the captured work to the current stream of the graph's device."""
        if self._steps:
            _captured_steps.check_replay(self)
        self._graph.replay()

    def reset(self) -> None:
        """Drops the captured work, or a capture that is under way."""
        self._graph.reset()
        self._steps.clear()
        self._updatable = None

    def pool(self) -> PoolHandle:
        """The id of its memory pool, for another capture to share."""
        return self._graph.pool()

    def update(self, cpu_update_input: list[dict[str, Any]]) -> None:
        """Changes arguments of the captured attention calls, and lets one replay pass them.

        It takes a dict for each call, or one for all.
        """
        if self._updatable is None:
            raise RuntimeError(
                "update needs a graph that was captured with "
                f"torch.npu.graph(..., auto_dispatch_capture=True){error_suffix(ErrorCode.PARAMETER)}"
            )
        self._updatable.update(cpu_update_input)

    def debug_dump(self, debug_path: str | os.PathLike[str]) -> None:
        """Writes the captured steps to a JSON file."""
        self._graph.debug_dump(os.fspath(debug_path))

    @_fuses_kernels
    def super_kernel_optimize(
        self, optimize_options: Any = None, debug_options: Any = None
    ) -> None:
        """Asks for the marked scopes to be fused."""


_capture_streams: dict[int, Stream] = {}


def _capture_stream() -> Stream:
    """One for each device, since a pool's blocks are reused only on their own stream."""
    device = current_device()
    if device not in _capture_streams:
        _capture_streams[device] = Stream(device)
    return _capture_streams[device]


class graph:
    """A context whose work is captured in `npu_graph`. An exception leaves the graph empty."""

    def __init__(
        self,
        npu_graph: NPUGraph,
        pool: PoolHandle | None = None,
        stream: torch.Stream | None = None,
        auto_dispatch_capture: bool = False,
        capture_error_mode: str = "global",
    ) -> None:
        if not isinstance(npu_graph, NPUGraph):
            raise TypeError(
                f"npu_graph must be an NPUGraph, but got {type(npu_graph)}{error_suffix(ErrorCode.TYPE)}"
            )
        self.npu_graph = npu_graph
        self.pool = pool
        self.capture_stream = _capture_stream() if stream is None else _checked_stream(stream)
        self.capture_error_mode = capture_error_mode
        self._on_stream = StreamContext(self.capture_stream)
        self.auto_dispatch_capture = auto_dispatch_capture

    def __enter__(self) -> None:
        synchronize(self.capture_stream.device)
        empty_cache()
        self._on_stream.__enter__()
        try:
            self.npu_graph.capture_begin(self.pool, self.capture_error_mode)
        except BaseException:
            self._on_stream.__exit__()
            raise
        self._updatable = UpdatableCalls() if self.auto_dispatch_capture else None
        if self._updatable is not None:
            self._updatable.__enter__()

    def __exit__(self, error_type: type[BaseException] | None, *error: object) -> None:
        if self._updatable is not None:
            self._updatable.__exit__(None, None, None)
        try:
            if error_type is None:
                self.npu_graph.capture_end()
                self.npu_graph._updatable = self._updatable
            else:
                self.npu_graph.reset()
        finally:
            self._on_stream.__exit__()


@_fuses_kernels
def super_kernel_scope_begin(scope_name: str | None = None) -> None:
    """Marks the start of work to be fused."""


@_fuses_kernels
def super_kernel_scope_end(scope_name: str | None = None) -> None:
    """Marks its end."""
