from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from torch_npu.optim._arguments import adam_defaults
from torch_npu.optim._flat import Flat, Group, norm_of
from torch_npu.optim.npu_fused_optim_base import NpuFusedOptimizerBase

__all__ = ["NpuFusedLamb"]


class NpuFusedLamb(NpuFusedOptimizerBase):
    """Adam with no bias correction, each tensor's update scaled to that tensor's norm."""

    _closure_has_gradients = True
    _divisor: torch.Tensor | None = None  # of this step's gradients

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0,
        adam: bool = False,
        use_global_grad_norm: bool = False,
    ) -> None:
        super().__init__(params, adam_defaults(lr, betas, eps, weight_decay))
        self.adam = adam
        self.use_global_grad_norm = use_global_grad_norm

    def __getstate__(self) -> dict[str, Any]:
        return {
            **super().__getstate__(),
            "adam": self.adam,
            "use_global_grad_norm": self.use_global_grad_norm,
        }

    def _update_all(self, work: list[tuple[Group, list[Flat]]]) -> None:
        self._divisor = None
        if self.use_global_grad_norm and work:
            self._divisor = norm_of([flat.grad for _, flats in work for flat in flats]).clamp(min=1)
        super()._update_all(work)

    def _update(self, group: Group, flat: Flat) -> None:
        flat.advance()
        grad = flat.grad if self._divisor is None else flat.grad / self._divisor
        m, v = flat.moments(group["betas"], grad)
        update = m.div(v.sqrt().add_(group["eps"])).add_(flat.param, alpha=group["weight_decay"])
        if not self.adam:
            for param, part in flat.by_member(flat.param, update):
                own, moved = (
                    torch.linalg.vector_norm(x, dtype=torch.float32) for x in (param, part)
                )
                part.mul_(torch.where((own > 0) & (moved > 0), own.clamp(max=10) / moved, 1))
        flat.param.sub_(update, alpha=group["lr"])
