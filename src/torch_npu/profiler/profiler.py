"""Profiles that follow a schedule, and what is done with each cycle's recording."""

import json
import os
import threading
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch.autograd.profiler import record_function

from torch_npu.profiler._log import checked, flag, log, never_raises, optional, warn
from torch_npu.profiler.experimental_config import _ExperimentalConfig, _export_types
from torch_npu.profiler.profiler_interface import (
    ProfilerActivity,
    _Details,
    _record_thread,
    _Recorder,
    _stop_recording_thread,
    supported_activities,
)
from torch_npu.profiler.scheduler import ProfilerAction

# The modules that write files are imported at their first use, to keep the import quick.
if TYPE_CHECKING:
    from torch_npu.profiler._recording import Recording

__all__ = ["analyse", "profile", "supported_activities", "tensorboard_trace_handler"]

_RECORDING_ACTIONS = (ProfilerAction.RECORD, ProfilerAction.RECORD_AND_SAVE)
_STACK_METRICS = ("self_cpu_time_total", "self_npu_time_total")


def _activities(given: object) -> set[ProfilerActivity]:
    listed: list[Any] = list(given) if isinstance(given, Iterable) else [given]
    valid = all(isinstance(activity, ProfilerActivity) for activity in listed)
    takes = "members of torch_npu.profiler.ProfilerActivity"
    optional("activities", given, takes, valid)
    return set(listed) if valid and listed else supported_activities()


class _KinetoProfile:
    """Records from start() to stop(), with no schedule."""

    def __init__(
        self,
        *,
        activities: Iterable[ProfilerActivity] | None = None,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_flops: bool = False,
        with_modules: bool = False,
        experimental_config: _ExperimentalConfig | None = None,
    ) -> None:
        self.activities = _activities(activities)
        self._details = _Details(
            record_shapes, profile_memory, with_stack, with_flops, with_modules
        )
        is_config = isinstance(experimental_config, _ExperimentalConfig)
        self.experimental_config: _ExperimentalConfig = (
            optional(
                "experimental_config", experimental_config, "an _ExperimentalConfig", is_config
            )
            or _ExperimentalConfig()
        )
        self._metadata: dict[str, Any] = {}
        self._trace_id = ""
        self._make_trace_id: Callable[[], str] | None = None
        self._recorder: _Recorder | None = None
        self._finished: _Recorder | None = None

    @never_raises
    def start(self) -> None:
        self._begin_recording()

    @never_raises
    def stop(self) -> None:
        self._end_recording()

    @never_raises
    def add_metadata(self, key: str, value: str) -> None:
        """Adds a string to profiler_metadata.json."""
        if isinstance(key, str) and isinstance(value, str):
            self._metadata[key] = value
        else:
            warn(f"add_metadata takes two strings, got {key!r} and {value!r}.")

    @never_raises
    def add_metadata_json(self, key: str, value: str) -> None:
        """The same for a value written in JSON."""
        try:
            self._metadata[str(key)] = json.loads(value)
        except (TypeError, ValueError):
            warn(f"add_metadata_json takes a value in JSON, got {value!r}.")

    @never_raises
    def export_chrome_trace(self, output_path: str) -> None:
        """Writes the last recording as trace_view.json would hold it."""
        from torch_npu.profiler._trace import write_trace

        if recording := self._last_recording("export_chrome_trace"):
            write_trace(recording, _file_to_write(output_path))

    @never_raises
    def export_stacks(self, output_path: str, metric: str = "self_cpu_time_total") -> None:
        """Writes folded stacks, for a flame graph."""
        from torch_npu.profiler._exports import write_stacks

        takes = " or ".join(_STACK_METRICS)
        metric = checked("metric", metric, takes, metric in _STACK_METRICS, _STACK_METRICS[0])
        if not self._details.with_stack:
            warn("export_stacks needs with_stack=True.")
        elif recording := self._last_recording("export_stacks"):
            write_stacks(recording, _file_to_write(output_path), on_device="npu" in metric)

    @never_raises
    def export_memory_timeline(self, output_path: str, device: str | None = None) -> None:
        """Writes a device's allocated bytes over time, as .html, .json or .json.gz."""
        from torch_npu.profiler._exports import write_memory_timeline

        given = self._details
        if not (
            given.record_shapes
            and given.profile_memory
            and (given.with_stack or given.with_modules)
        ):
            warn(
                "export_memory_timeline needs record_shapes, profile_memory, "
                "and with_stack or with_modules."
            )
        elif recording := self._last_recording("export_memory_timeline"):
            write_memory_timeline(recording, _file_to_write(output_path), device)

    def _begin_recording(self) -> None:
        if self._recorder is not None:
            warn("The profiler has started already.")
            return
        self._trace_id = self._custom_trace_id() or uuid.uuid4().hex.upper()
        self._finished = None
        self._recorder = _Recorder(self.activities, self._details, self.experimental_config)

    def _end_recording(self) -> bool:
        recorder, self._recorder = self._recorder, None
        if recorder is None or recorder.process != os.getpid():
            return False
        recorder.finish()
        self._finished = recorder
        return True

    @never_raises
    def _custom_trace_id(self) -> str | None:
        made = self._make_trace_id() if self._make_trace_id else None
        return optional("A trace id", made, "a string", isinstance(made, str))

    def _last_recording(self, caller: str) -> "Recording | None":
        from torch_npu.profiler._recording import Recording

        if self._finished is None:
            warn(f"{caller} has nothing to write: no recording has finished.")
            return None
        config = {
            "common_config": {
                "activities": sorted(map(str, self.activities)),
                **vars(self._details),
            },
            "experimental_config": dict(vars(self.experimental_config)),
        }
        metadata = {**self._metadata, "trace_id": self._trace_id}
        return Recording(self._finished.raw_data() | {"config": config, "metadata": metadata})


class profile(_KinetoProfile):
    """A context manager. With a schedule, call step() after each step."""

    def __init__(
        self,
        *,
        activities: Iterable[ProfilerActivity] | None = None,
        schedule: Callable[[int], ProfilerAction] | None = None,
        on_trace_ready: Callable[..., Any] | None = None,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_flops: bool = False,
        with_modules: bool = False,
        experimental_config: _ExperimentalConfig | None = None,
        execution_trace_observer: Any = None,
        custom_trace_id_callback: Callable[[], str] | None = None,
        use_cuda: bool | None = None,
    ) -> None:
        super().__init__(
            activities=activities,
            record_shapes=record_shapes,
            profile_memory=profile_memory,
            with_stack=with_stack,
            with_flops=with_flops,
            with_modules=with_modules,
            experimental_config=experimental_config,
        )
        if use_cuda is not None:
            warn("use_cuda means nothing on an NPU.")
        self.schedule = optional("schedule", schedule, "a function", callable(schedule))
        self.on_trace_ready = optional(
            "on_trace_ready", on_trace_ready, "a function", callable(on_trace_ready)
        )
        self.execution_trace_observer = execution_trace_observer
        self.set_custom_trace_id_callback(custom_trace_id_callback)
        self.step_num = 0
        self.current_action = self._action()
        self._running = False
        self._step_range: record_function | None = None

    def __enter__(self) -> "profile":
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    @never_raises
    def start(self) -> None:
        if self._running:
            warn("The profiler has started already.")
            return
        self._running = True
        self._begin_step()

    @never_raises
    def step(self) -> None:
        """Ends a step, and begins the next."""
        if not self._running:
            warn("step() does nothing while the profiler is stopped.")
            return
        self._end_step()
        saves = self.current_action is ProfilerAction.RECORD_AND_SAVE
        self.step_num += 1
        self.current_action = self._action()
        if saves or self.current_action not in _RECORDING_ACTIONS:
            self._end_cycle()
        self._begin_step()

    @never_raises
    def stop(self) -> None:
        if not self._running:
            warn("stop() does nothing while the profiler is stopped.")
            return
        self._running = False
        self._end_step()
        self._end_cycle()
        if self.execution_trace_observer is not None:
            self.execution_trace_observer.cleanup()

    def get_trace_id(self) -> str:
        """That of the cycle being recorded, or of the last one."""
        return self._trace_id

    def set_custom_trace_id_callback(self, callback: Callable[[], str] | None) -> None:
        self._make_trace_id = optional(
            "custom_trace_id_callback", callback, "a function", callable(callback)
        )

    @classmethod
    @never_raises
    def enable_profiler_in_child_thread(
        cls,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_flops: bool = False,
        with_modules: bool = False,
    ) -> None:
        """Records this thread's operators too. Its kernels and memory are recorded in any case."""
        details = _Details(record_shapes, profile_memory, with_stack, with_flops, with_modules)
        if not _record_thread(details):
            warn("enable_profiler_in_child_thread does nothing while no profiler is recording.")

    @classmethod
    @never_raises
    def disable_profiler_in_child_thread(cls) -> None:
        _stop_recording_thread()

    def _action(self) -> ProfilerAction:
        if self.schedule is None:
            return ProfilerAction.RECORD
        action = never_raises(self.schedule.__call__)(self.step_num)
        valid = isinstance(action, ProfilerAction)
        takes = "a torch_npu.profiler.ProfilerAction"
        return checked("A schedule's result", action, takes, valid, ProfilerAction.NONE)

    def _begin_step(self) -> None:
        if self.current_action not in _RECORDING_ACTIONS:
            return
        if self._recorder is None:
            self._begin_recording()
            if self.execution_trace_observer is not None:
                self.execution_trace_observer.start()
        if self.schedule is not None and self._recorder is not None:
            self._recorder.begin_step(self.step_num)
            self._step_range = record_function(f"ProfilerStep#{self.step_num}").__enter__()

    def _end_step(self) -> None:
        step_range, self._step_range = self._step_range, None
        if step_range is not None:
            step_range.__exit__(None, None, None)

    @never_raises
    def _end_cycle(self) -> None:
        if not self._end_recording():
            return
        if self.execution_trace_observer is not None:
            self.execution_trace_observer.stop()
        if self.on_trace_ready is not None:
            self.on_trace_ready(self)


def _file_to_write(output_path: str) -> Path:
    path = Path(output_path).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def tensorboard_trace_handler(
    dir_name: str | None = None,
    worker_name: str | None = None,
    analyse_flag: bool = True,
    async_mode: bool = False,
) -> Callable[[_KinetoProfile], None]:
    """A handler that writes each cycle's folder. `analyse_flag=False` leaves only the raw data."""
    is_name = isinstance(worker_name, str) and "/" not in worker_name
    worker = optional("worker_name", worker_name, "a name with no slash", is_name)
    given = optional("dir_name", dir_name, "a path", isinstance(dir_name, str | os.PathLike))
    if not given and (work := os.environ.get("ASCEND_WORK_PATH")):
        given = Path(work, "profiling_data")
    parent = Path(given or ".").expanduser().absolute()
    analyses = flag("analyse_flag", analyse_flag, default=True)
    in_background = flag("async_mode", async_mode)

    def write_folder(profiler: _KinetoProfile) -> None:
        from torch_npu.profiler import _folder

        if not (recording := profiler._last_recording("tensorboard_trace_handler")):
            return
        folder = _folder.save(recording, parent, worker)
        if analyses and in_background:
            threading.Thread(target=_write_output, args=(folder, recording)).start()
        elif analyses:
            _write_output(folder, recording)

    return write_folder


@never_raises
def _write_output(
    folder: Path, recording: "Recording | None" = None, export_types: list[str] | None = None
) -> None:
    from torch_npu.profiler import _folder

    output = _folder.write_output(folder, recording or _folder.load(folder), export_types)
    log("INFO", f"Wrote {output}. Its times are this host's, and say nothing of a card's.")


@never_raises
def analyse(
    profiler_path: str, max_process_number: int = 1, export_type: str | list[str] | None = None
) -> None:
    """Writes the output of one *_ascend_pt folder, or of each below `profiler_path`.

    It uses one process, which is within any `max_process_number`.
    """
    from torch_npu.profiler import _folder

    export_types = None if export_type is None else _export_types(export_type)
    if not (folders := _folder.find(Path(profiler_path).expanduser())):
        warn(f"There is no raw data of SoftNPU's profiler in {profiler_path}.")
    for folder in folders:
        _write_output(folder, export_types=export_types)
