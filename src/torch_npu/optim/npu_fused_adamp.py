import math

import torch
from torch.optim.optimizer import ParamsT

from torch_npu.optim._flat import Flat, Group
from torch_npu.optim.npu_fused_optim_base import NpuFusedOptimizerBase

__all__ = ["NpuFusedAdamP"]


def _project_(update: torch.Tensor, param: torch.Tensor, grad: torch.Tensor, group: Group) -> bool:
    """Takes the radial part out of `update` if the gradient has next to none, by row or in all."""
    if param.dim() < 2 or param.numel() == 0:
        return False
    for rows in (param.size(0), 1):
        u, p, g = update.view(rows, -1), param.reshape(rows, -1), grad.reshape(rows, -1)
        normal = p / (p.norm(dim=1, keepdim=True) + group["eps"])
        cosines = (g * normal).sum(1).abs() / (g.norm(dim=1) + group["eps"])
        if cosines.max() < group["delta"] / math.sqrt(p.size(1)):
            u.sub_(normal * (normal * u).sum(1, keepdim=True))
            return True
    return False


class NpuFusedAdamP(NpuFusedOptimizerBase):
    """Adam that keeps the update of a scale-invariant weight from changing its norm."""

    _closure_has_gradients = True

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        delta: float = 0.1,
        wd_ratio: float = 0.1,
        nesterov: bool = False,
    ) -> None:
        super().__init__(
            params,
            {
                "lr": lr,
                "betas": betas,
                "eps": eps,
                "weight_decay": weight_decay,
                "delta": delta,
                "wd_ratio": wd_ratio,
                "nesterov": nesterov,
            },
        )

    def _update(self, group: Group, flat: Flat) -> None:
        step, (beta1, beta2) = flat.advance(), group["betas"]
        m, v = flat.moments(group["betas"], flat.grad)
        direction = m.lerp(flat.grad, 1 - beta1) if group["nesterov"] else m
        update = direction / v.sqrt().div_(math.sqrt(1 - beta2**step)).add_(group["eps"])
        update = update.contiguous()
        for param, grad, part in flat.by_member(flat.param, flat.grad, update):
            ratio = group["wd_ratio"] if _project_(part, param, grad, group) else 1
            if group["weight_decay"]:
                param.mul_(1 - group["lr"] * group["weight_decay"] * ratio)
        flat.param.sub_(update, alpha=group["lr"] / (1 - beta1**step))
