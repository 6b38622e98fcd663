"""What torch.compile gains. All but one function waits until Dynamo or Inductor is imported."""

import importlib
import inspect
import os
from typing import Any

import torch
from torch.utils._config_module import Config, _ConfigEntry

from torch_npu._patches.after_import import after_import, import_after


def _add_inductor_options(config: Any) -> None:
    """Upstream's options choose among the card's code generators, and change no value."""
    defaults = {
        "npu_backend": os.environ.get("TORCHINDUCTOR_NPU_BACKEND", "default"),
        "enable_shape_handling": False,
        "shape_handling_configs": [],
        "shape_handling_dict": None,
    }
    for name, default in defaults.items():
        kind: Any = dict | None if default is None else type(default)
        named = {"name": name} if "name" in inspect.signature(_ConfigEntry).parameters else {}
        config._config[name] = _ConfigEntry(Config(default=default, value_type=kind), **named)


def _npugraph_mark_step_begin() -> None:
    """Says that a new iteration begins, so that replays may overwrite the last one's outputs."""
    importlib.import_module("torch_npu.dynamo._replay").mark_step_begin()


def install() -> None:
    vars(torch.compiler)["npugraph_mark_step_begin"] = _npugraph_mark_step_begin
    import_after("torch._dynamo", f"{__package__}.dynamo")
    import_after("torch._functorch.partitioners", f"{__package__}.random_operators")
    import_after("torch.nn.attention.flex_attention", f"{__package__}.flex_attention")
    after_import("torch._inductor.config")(_add_inductor_options)
    import_after("torch._inductor.compile_fx", f"{__package__}.inductor")
