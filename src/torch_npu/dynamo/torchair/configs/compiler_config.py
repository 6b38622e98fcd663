from collections.abc import Mapping
from typing import Any

from torch_npu._errors import ErrorCode, error_suffix

_MODES = ("max-autotune", "reduce-overhead", "npugraph_ex")

# The options of npugraph_ex that have an effect here, with their defaults.
_OPTIONS = {
    "force_eager": False,
    "clone_output": False,
    "capture_limit": 64,
    "use_graph_pool": None,
    "pattern_fusion_pass": True,
    "post_grad_custom_pre_pass": None,
    "post_grad_custom_post_pass": None,
}
# And those that only tune the card's speed or memory.
_TUNING = (
    *("clone_input", "inplace_pass", "input_inplace_pass", "remove_noop_ops", "remove_cat_ops"),
    *("frozen_parameter", "static_kernel_compile", "reuse_graph_pool_in_same_fx"),
)


class _Section:
    """Takes any attribute, to any depth. One that was never set is false."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return vars(self).setdefault(name, _Section())

    def __bool__(self) -> bool:
        return False


class CompilerConfig(_Section):
    """`mode="reduce-overhead"` asks for replays, and `debug.run_eagerly` turns them off."""

    def __init__(self) -> None:
        self.mode = _MODES[0]
        vars(self).update(_OPTIONS)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "mode" and value not in _MODES:
            raise ValueError(
                f"mode must be one of {_MODES}, got {value!r}{error_suffix(ErrorCode.VALUE)}"
            )
        if name == "capture_limit" and not (isinstance(value, int) and value > 0):
            raise ValueError(
                f"capture_limit must be a positive integer, got {value!r}"
                + error_suffix(ErrorCode.VALUE)
            )
        super().__setattr__(name, value)

    def __bool__(self) -> bool:
        return True


def _process_kwargs_options(config: CompilerConfig, kwargs: Mapping[str, Any]) -> None:
    """Applies the `mode` and `options` of torch.compile."""
    config.mode = kwargs.get("mode", config.mode)
    for name, value in (kwargs.get("options") or {}).items():
        if name not in _OPTIONS and name not in _TUNING and not name.startswith("_"):
            raise ValueError(
                f"Unknown option {name!r}: the options are {', '.join((*_OPTIONS, *_TUNING))}"
                + error_suffix(ErrorCode.PARAMETER)
            )
        setattr(config, name, value)
