"""Importing this makes AOTAutograd keep the device's random calls apart, and repeat them under
activation checkpointing."""

from typing import Any

import torch
from torch._C import DispatchKey
from torch._functorch import compile_utils, partitioners
from torch._prims import rng_prims
from torch.utils.checkpoint import CheckpointPolicy

from torch_npu import npu
from torch_npu._compat import tree_leaves
from torch_npu._patches import wraps

_STATE_BYTES = 16


def _device_among(values: Any) -> torch.device | None:
    for value in tree_leaves(values):
        device = value.device if isinstance(value, torch.Tensor) else value
        if isinstance(device, torch.device) and device.type == "npu":
            return device
    return None


def _draws(operator: Any, node: torch.fx.Node) -> bool:
    return (
        isinstance(operator, torch._ops.OpOverload)
        and torch.Tag.nondeterministic_seeded in operator.tags
        and _device_among(node.meta.get("val")) is not None
    )


def _draws_in_place(node: torch.fx.Node) -> bool:
    """Such an operator is the first argument of auto_functionalized, which has no tags."""
    return bool(node.args) and _draws(node.args[0], node)


@wraps(compile_utils, "get_aten_target")
def _target_when_merging(original: Any, node: torch.fx.Node) -> Any:
    """Common subexpression elimination spares only a list of ATen's operators."""
    is_random = _draws(node.target, node) or _draws_in_place(node)
    return torch.ops.aten.rand if is_random else original(node)


@wraps(partitioners, "cleanup_recompute_tags")
def _save_what_is_drawn_in_place(original: Any, joint: Any, **options: Any) -> Any:
    for node in filter(_draws_in_place, joint.graph.nodes):
        for each in (node, *node.users):
            each.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return original(joint, **options)


# Note [Saved generator states]
# A checkpointed graph saves the generator's state before each random call, and makes the call again
# from it. PyTorch traces that state as the CPU's, so ours is padded to the same size.


@wraps(rng_prims, "get_device")
def _traced_device_type(original: Any, args: Any, kwargs: Any) -> str | None:
    kind = original(args, kwargs)
    return "cpu" if kind == "npu" else kind


def _run_and_save(device: torch.device, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    state = torch.zeros_like(torch.get_rng_state())
    state[:_STATE_BYTES] = npu.get_rng_state(device)
    return state, op(*args, **kwargs)


def _run_with(device: torch.device, state: Any, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    current = npu.get_rng_state(device)
    npu.set_rng_state(state[:_STATE_BYTES].clone(), device)
    try:
        return op(*args, **kwargs)
    finally:
        npu.set_rng_state(current, device)


def _serve_the_device(operator: Any, run: Any) -> None:
    others = operator.py_kernels.pop(DispatchKey.BackendSelect)

    @operator.py_impl(DispatchKey.BackendSelect)
    def select(*args: Any, **kwargs: Any) -> Any:
        device = _device_among(kwargs.get("device") or args)
        return run(device, *args, **kwargs) if device else others(*args, **kwargs)


_serve_the_device(rng_prims.run_and_save_rng_state, _run_and_save)
_serve_the_device(rng_prims.run_with_rng_state, _run_with)
