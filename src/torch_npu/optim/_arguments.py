"""Checks of the fused optimizers' arguments."""

from typing import Any

from torch_npu._errors import ErrorCode, error_suffix
from torch_npu.optim._flat import Group


def check_not_negative(**values: float) -> None:
    for name, value in values.items():
        if not value >= 0:
            label = {"lr": "learning rate", "eps": "epsilon value"}.get(name, f"{name} value")
            raise ValueError(f"Invalid {label}: {value}{error_suffix(ErrorCode.VALUE)}")


def check_betas(betas: tuple[float, float]) -> None:
    for index, beta in enumerate(betas):
        if not 0 <= beta < 1:
            raise ValueError(
                f"Invalid beta parameter at index {index}: {beta}{error_suffix(ErrorCode.VALUE)}"
            )


def adam_defaults(
    lr: float, betas: tuple[float, float], eps: float, weight_decay: float, **others: Any
) -> Group:
    check_not_negative(lr=lr, eps=eps, weight_decay=weight_decay)
    check_betas(betas)
    return {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, **others}
