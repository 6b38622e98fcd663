"""Counting the floating-point operations of matrix products and attention on the device."""

from typing import Any

import torch

from torch_npu._compat import TorchDispatchMode

__all__ = ["FlopsCounter"]


def _count(func: Any, args: tuple[Any, ...]) -> int:
    name = func.overloadpacket.__name__
    if name in ("mm", "bmm", "addmm", "baddbmm"):
        left, right = args[:2] if name in ("mm", "bmm") else args[1:3]
        return 2 * left.numel() * right.size(-1)
    if name.startswith("_scaled_dot_product"):
        backward = name.endswith("backward")
        query, key, value = args[1:4] if backward else args[:3]
        scores = query.shape[:-1].numel() * key.size(-2)
        return 2 * scores * (query.size(-1) + value.size(-1)) * (2 if backward else 1)
    return 0


class _Tally(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.running = self.paused = False
        self.recorded = self.traversed = 0

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not (args and isinstance(args[0], torch.Tensor) and args[0].device.type == "npu"):
            return func(*args, **kwargs)
        # Under inference_mode, linear and matmul arrive whole.
        if func.overloadpacket.__name__ in _COMPOSITES:
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = func(*args, **kwargs)
        flops = _count(func, args)
        self.traversed += flops
        self.recorded += 0 if self.paused else flops
        return result


_COMPOSITES = ("linear", "matmul", "einsum", "scaled_dot_product_attention")
_tally = _Tally()


class FlopsCounter:
    """All counters share one tally. It sees the thread that started it, and its backward passes."""

    def start(self) -> None:
        if not _tally.running:
            _tally.__enter__()
            _tally.running = True

    def stop(self) -> None:
        """Stops counting, and clears the counts."""
        if _tally.running:
            _tally.__exit__(None, None, None)
        _tally.running = _tally.paused = False
        _tally.recorded = _tally.traversed = 0

    def pause(self) -> None:
        """Counts what follows as recomputation."""
        _tally.paused = True

    def resume(self) -> None:
        _tally.paused = False

    def get_flops(self) -> list[int]:
        """The counts without and with recomputation."""
        return [_tally.recorded, _tally.traversed]
