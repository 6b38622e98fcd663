"""PyTorch's gradient scalers, which are made for CUDA and turn themselves off without it."""

import functools
from typing import Any

import torch
import torch.distributed as dist

from softnpu import _native
from torch_npu import npu
from torch_npu._compat import tree_leaves, unscale_in_float32
from torch_npu._patches import wraps
from torch_npu._patches.after_import import after_import


def _scale_shards_on_npu(module: Any) -> None:
    """The card swaps the class. Changing it reaches those who have imported it already, too."""
    sharded = module.ShardedGradScaler

    @wraps(sharded, "__init__")
    def create(create: Any, self: Any, device: str = "npu", *args: Any, **kwargs: Any) -> None:
        if device in ("cuda", "npu"):
            device = "npu" if npu.is_available() else "cuda"
        create(self, device, *args, **kwargs)

    @wraps(sharded, "unscale_")
    def unscale(unscale: Any, self: Any, optimizer: torch.optim.Optimizer) -> None:
        if self.is_enabled() and self._device == "npu":
            unscale_in_float32(self, optimizer, allow_fp16=True)
        else:
            unscale(self, optimizer)

    # An optimizer with `fused=True` gets here without `unscale_`, and must skip with the others.
    @wraps(sharded, "_unscale_grads_")
    def share_overflow(find: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        flags = find(self, *args, **kwargs)
        if self._device == "npu":
            # Offloaded gradients have their flag on the host.
            anywhere = sum(flag.to(self._scale.device) for flag in flags.values())
            dist.all_reduce(anywhere, dist.ReduceOp.MAX, self.process_group)
            for flag in flags.values():
                flag.copy_(anywhere > 0)
        return flags


def _report_scalers_that_are_off(scaler: Any) -> None:
    create, scale = scaler.__init__, scaler.scale

    @functools.wraps(create)
    def create_and_note(self: Any, *args: Any, **kwargs: Any) -> None:
        create(self, *args, **kwargs)
        asked = args[5] if len(args) > 5 else kwargs.get("enabled", True)
        self._turned_itself_off = asked and not self._enabled

    @functools.wraps(scale)
    def scale_or_report(self: Any, outputs: Any) -> Any:
        if getattr(self, "_turned_itself_off", False) and any(
            getattr(output, "is_npu", False) for output in tree_leaves(outputs)
        ):
            _native.report("scaler-turned-off", "")
        return scale(self, outputs)

    scaler.__init__, scaler.scale = create_and_note, scale_or_report


def install() -> None:
    after_import("torch.distributed.fsdp.sharded_grad_scaler")(_scale_shards_on_npu)
    _report_scalers_that_are_off(torch.amp.GradScaler)
