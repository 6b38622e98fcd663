import math
from collections.abc import Callable
from typing import Any

from torch.optim.optimizer import ParamsT, required

from torch_npu._errors import ErrorCode, error_suffix
from torch_npu.optim._arguments import check_betas, check_not_negative
from torch_npu.optim._flat import Flat, Group, clip_
from torch_npu.optim.npu_fused_optim_base import NpuFusedOptimizerBase

__all__ = ["NpuFusedBertAdam"]

# Of the fractions of training that are done, and that were warm-up.
_AFTER_WARMUP: dict[str, Callable[[float, float], float]] = {
    "warmup_constant": lambda done, warmup: 1,
    "warmup_linear": lambda done, warmup: max((done - 1) / (warmup - 1), 0),
    "warmup_poly": lambda done, warmup: math.sqrt(max(1 - done, 0)),
    "warmup_cosine": lambda done, warmup: (1 + math.cos(math.pi * done)) / 2,
}


def _scheduled(group: Group, step: int) -> float:
    if group["t_total"] == -1:
        return 1
    done, warmup = (step - 1) / group["t_total"], group["warmup"]
    return done / warmup if done < warmup else _AFTER_WARMUP[group["schedule"]](done, warmup)


class NpuFusedBertAdam(NpuFusedOptimizerBase):
    """BERT's Adam: clipping, no bias correction, decoupled decay, and a schedule of its own."""

    def __init__(
        self,
        params: ParamsT,
        lr: Any = required,
        warmup: float = -1,
        t_total: int = -1,
        schedule: str = "warmup_linear",
        b1: float = 0.9,
        b2: float = 0.999,
        e: float = 1e-6,
        weight_decay: float = 0.01,
        max_grad_norm: float = 1.0,
    ) -> None:
        check_not_negative(lr=0 if lr is required else lr, eps=e)
        check_betas((b1, b2))
        if schedule not in _AFTER_WARMUP:
            raise ValueError(
                f"Invalid schedule parameter: {schedule}{error_suffix(ErrorCode.VALUE)}"
            )
        if not (0 <= warmup < 1 or warmup == -1):
            raise ValueError(
                f"Invalid warmup: {warmup}, not -1 or in [0, 1){error_suffix(ErrorCode.VALUE)}"
            )
        if not (t_total > 0 or t_total == -1):
            raise ValueError(
                f"Invalid t_total: {t_total}, not -1 or positive{error_suffix(ErrorCode.VALUE)}"
            )
        super().__init__(
            params,
            {
                "lr": lr,
                "warmup": warmup,
                "t_total": t_total,
                "schedule": schedule,
                "b1": b1,
                "b2": b2,
                "e": e,
                "weight_decay": weight_decay,
                "max_grad_norm": max_grad_norm,
            },
        )

    def _update_group(self, group: Group, flats: list[Flat]) -> None:
        if group["max_grad_norm"] > 0:
            clip_([flat.grad for flat in flats], group["max_grad_norm"])
        super()._update_group(group, flats)

    def _update(self, group: Group, flat: Flat) -> None:
        rate = group["lr"] * _scheduled(group, flat.advance())
        m, v = flat.moments((group["b1"], group["b2"]), flat.grad)
        flat.param.mul_(1 - rate * group["weight_decay"])
        flat.param.addcdiv_(m, v.sqrt().add_(group["e"]), value=-rate)
