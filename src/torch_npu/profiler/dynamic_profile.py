"""Profiles a running job when its profiler_config.json is edited, or when start() is called."""

import atexit
import json
from pathlib import Path
from typing import Any

from softnpu._base.files import replacing
from torch_npu.profiler._log import checked, never_raises, warn
from torch_npu.profiler.experimental_config import AiCMetrics, _ExperimentalConfig
from torch_npu.profiler.profiler import profile, tensorboard_trace_handler
from torch_npu.profiler.profiler_interface import ProfilerActivity
from torch_npu.profiler.scheduler import Schedule

__all__ = ["init", "set_state", "start", "step"]

_FLAGS = ("record_shapes", "profile_memory", "with_stack", "with_flops", "with_modules")

_TEMPLATE: dict[str, Any] = {
    "activities": ["CPU", "NPU"],
    "prof_dir": "./",
    "analyse": False,
    "async_mode": False,
    **dict.fromkeys(_FLAGS, False),
    "active": 1,
    "warmup": 0,
    "start_step": -1,  # the next one
    "is_rank": False,
    "rank_list": [],
    "metadata": {},
    "experimental_config": {
        "profiler_level": "Level0",
        "aic_metrics": "AiCoreNone",
        "export_type": ["text"],
        "mstx": False,
    },
}


class _Job:
    def __init__(self) -> None:
        self.step = 0
        self.watched: Path | None = None
        self.seen: bytes | None = None
        self.waiting: dict[str, Any] | None = None
        self.profiler: profile | None = None
        self.steps_left = 0

    def begin(self, config: dict[str, Any]) -> None:
        from torch_npu.profiler._folder import rank_of_process

        if self.profiler is not None:
            warn("dynamic_profile is recording already, and ignores the new request.")
            return
        if config["is_rank"] and (rank_of_process() or 0) not in config["rank_list"]:
            return
        options = dict(config["experimental_config"])
        if isinstance(metrics := options.get("aic_metrics"), str):
            options["aic_metrics"] = getattr(AiCMetrics, metrics, metrics)
        schedule = Schedule(0, config["active"], config["warmup"], repeat=1, skip_first=self.step)
        profiler = profile(
            activities=[ProfilerActivity[name.upper()] for name in config["activities"]],
            schedule=schedule,
            on_trace_ready=tensorboard_trace_handler(
                config["prof_dir"], analyse_flag=config["analyse"], async_mode=config["async_mode"]
            ),
            experimental_config=_ExperimentalConfig(**options),
            **{name: config[name] for name in _FLAGS},
        )
        for key, value in config["metadata"].items():
            profiler.add_metadata_json(key, json.dumps(value))
        profiler.step_num, profiler.current_action = self.step, schedule(self.step)
        self.profiler, self.steps_left = profiler, schedule.warmup + schedule.active
        profiler.start()

    def end(self) -> None:
        profiler, self.profiler = self.profiler, None
        if profiler is not None:
            profiler.stop()

    def read_edit(self) -> None:
        content = self.watched.read_bytes() if self.watched and self.watched.exists() else None
        if content and content != self.seen:
            self.seen = content
            config = _TEMPLATE | json.loads(content)
            if config["start_step"] == -1 or config["start_step"] >= self.step:
                self.waiting = config
            else:
                warn(f"start_step {config['start_step']} is past: this is step {self.step}.")


_job = _Job()
atexit.register(_job.end)


@never_raises
def init(path: str) -> None:
    """Watches profiler_config.json in the folder `path`, and writes a template if there is none."""
    _job.watched = Path(path).expanduser().absolute() / "profiler_config.json"
    _job.seen = template = (json.dumps(_TEMPLATE, indent=2) + "\n").encode()
    if not _job.watched.exists():
        _job.watched.parent.mkdir(parents=True, exist_ok=True)
        with replacing(_job.watched) as draft:
            draft.write_bytes(template)


@never_raises
def step() -> None:
    """Ends a step of the job."""
    _job.step += 1
    if _job.profiler is not None:
        _job.profiler.step()
        _job.steps_left -= 1
        if _job.steps_left == 0:
            _job.end()
    _job.read_edit()
    if _job.waiting and _job.waiting["start_step"] <= _job.step:
        config, _job.waiting = _job.waiting, None
        _job.begin(config)


@never_raises
def start(config_path: str | None = None) -> None:
    """Starts now, as the file `config_path` says, or else the one that init() watches."""
    if not (path := config_path or _job.watched):
        warn("dynamic_profile.start needs a config_path, or a call of init first.")
        return
    _job.begin(_TEMPLATE | json.loads(Path(path).read_bytes()))


@never_raises
def set_state(state_step: dict[str, int]) -> None:
    """Tells which step a resumed job is at, as {"cur_step": 10}."""
    given = state_step.get("cur_step")
    valid = isinstance(given, int) and given >= 0
    _job.step = checked("cur_step", given, "a whole number from 0", valid, _job.step)
