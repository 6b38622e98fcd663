from typing import Any

from torch.optim.optimizer import ParamsT, required
from torch.optim.sgd import sgd

from torch_npu._errors import ErrorCode, error_suffix
from torch_npu.optim._arguments import check_not_negative
from torch_npu.optim._flat import Flat, Group
from torch_npu.optim.npu_fused_optim_base import NpuFusedOptimizerBase

__all__ = ["NpuFusedSGD"]


class NpuFusedSGD(NpuFusedOptimizerBase):
    """PyTorch's SGD."""

    def __init__(
        self,
        params: ParamsT,
        lr: Any = required,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        check_not_negative(
            lr=0 if lr is required else lr, momentum=momentum, weight_decay=weight_decay
        )
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError(
                "Nesterov momentum requires a momentum and zero dampening"
                + error_suffix(ErrorCode.VALUE)
            )
        super().__init__(
            params,
            {
                "lr": lr,
                "momentum": momentum,
                "dampening": dampening,
                "weight_decay": weight_decay,
                "nesterov": nesterov,
            },
        )

    def _update(self, group: Group, flat: Flat) -> None:
        started = flat.has("momentum_buffer")
        buffers = [flat.state("momentum_buffer") if started else None]
        settings = ("lr", "momentum", "dampening", "weight_decay", "nesterov")
        sgd(
            [flat.param],
            [flat.grad],
            buffers,
            foreach=False,
            maximize=False,
            **{name: group[name] for name in settings},
        )
        if not started and buffers[0] is not None:
            flat.state("momentum_buffer").copy_(buffers[0])
