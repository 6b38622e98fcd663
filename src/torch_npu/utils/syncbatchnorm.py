"""The autograd function behind nn.SyncBatchNorm. PyTorch's own serves, under upstream's names."""

from typing import Any

import torch

from torch_npu import _compat

__all__ = ["SyncBatchNorm"]


class SyncBatchNorm(_compat.SyncBatchNorm):
    @staticmethod
    def forward(
        self: Any,
        input_tensor: torch.Tensor,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        running_mean: torch.Tensor | None,
        running_var: torch.Tensor | None,
        eps: float,
        momentum: float,
        process_group: Any,
        world_size: int,
    ) -> torch.Tensor:
        statistics = running_mean, running_var, eps, momentum
        return _compat.SyncBatchNorm.forward(
            self, input_tensor, weight, bias, *statistics, process_group, world_size
        )
