"""Upstream's step-driven profiler."""

import functools
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from torch_npu import profiler
from torch_npu._errors import ErrorCode, error_suffix

__all__ = ["Profile", "Singleton"]


def Singleton(cls: type) -> Callable[..., Any]:
    """Decorates a class so that every call returns the instance that the first one made."""
    instances: list[Any] = []

    @functools.wraps(cls, updated=())
    def instance(*args: Any, **kwargs: Any) -> Any:
        if not instances:
            instances.append(cls(*args, **kwargs))
        return instances[0]

    return instance


@Singleton
class Profile:
    """Profiles step number `start_step`, and then ends the program.

    A step lies between `start` and `end`. `profile_type` is "TORCH" or "ASCEND_PROFILER", whose
    profiler gets `kwargs`. With any other, nothing is profiled and the program goes on.
    """

    def __init__(
        self,
        start_step: int = 10,
        save_path: str = "./npu_profiling",
        profile_type: str | None = None,
        use_npu: bool = True,
        record_shape: bool = True,
        experimental_config: Any = None,
        **kwargs: Any,
    ) -> None:
        self.start_step, self.save_path, self.profile_type = start_step, save_path, profile_type
        self.step_count = 0
        self._in_step = False
        self.prof: Any = None
        if profile_type == "TORCH":
            device = "npu" if use_npu else None
            self.prof = torch.autograd.profiler.profile(use_device=device, **kwargs)
        elif profile_type == "ASCEND_PROFILER":
            self.prof = profiler.profile(
                on_trace_ready=profiler.tensorboard_trace_handler(save_path),
                experimental_config=experimental_config,
                **{"record_shapes": record_shape, **kwargs},
            )
        self.enable = self.prof is not None
        if self.enable:
            Path(save_path).mkdir(parents=True, exist_ok=True)

    def start(self) -> None:
        if self._in_step:
            raise RuntimeError(
                f"Profile.start: the last step has no end(){error_suffix(ErrorCode.VALUE)}"
            )
        self._in_step = True
        self.step_count += 1
        if self.enable and self.step_count == self.start_step:
            self.prof.__enter__()

    def end(self) -> None:
        if not self._in_step:
            raise RuntimeError(f"Profile.end: no step has started{error_suffix(ErrorCode.VALUE)}")
        self._in_step = False
        if self.enable and self.step_count == self.start_step:
            self.prof.__exit__(None, None, None)
            if self.profile_type == "TORCH":
                name = time.strftime("torch_prof_%Y%m%d%H%M%S.json")
                self.prof.export_chrome_trace(str(Path(self.save_path, name)))
            sys.exit()
