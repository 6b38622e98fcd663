from torch.optim.adadelta import adadelta
from torch.optim.optimizer import ParamsT

from torch_npu._errors import ErrorCode, error_suffix
from torch_npu.optim._arguments import check_not_negative
from torch_npu.optim._flat import Flat, Group
from torch_npu.optim.npu_fused_optim_base import NpuFusedOptimizerBase

__all__ = ["NpuFusedAdadelta"]


class NpuFusedAdadelta(NpuFusedOptimizerBase):
    """PyTorch's Adadelta."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
    ) -> None:
        check_not_negative(lr=lr, eps=eps, weight_decay=weight_decay)
        if not 0 <= rho <= 1:
            raise ValueError(f"Invalid rho value: {rho}{error_suffix(ErrorCode.VALUE)}")
        super().__init__(params, {"lr": lr, "rho": rho, "eps": eps, "weight_decay": weight_decay})

    def _update(self, group: Group, flat: Flat) -> None:
        adadelta(
            [flat.param],
            [flat.grad],
            [flat.state("square_avg")],
            [flat.state("acc_delta")],
            flat.steps_before(),
            foreach=False,
            maximize=False,
            **{name: group[name] for name in ("lr", "rho", "eps", "weight_decay")},
        )
