"""How DTensor may split the fused operators of a transformer layer.

Each function lists the placements of the results and the tensor operands that need no
communication on one axis of the mesh.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec as Spec
from torch.distributed.tensor._op_schema import OpSchema, OpStrategy, RuntimeSchemaInfo
from torch.distributed.tensor._ops.utils import expand_to_full_mesh_op_strategy

Choices = Iterator[tuple[list[Placement], list[Placement]]]


def _rms_norm(input: Spec, gamma: Spec, *_: Any) -> Choices:
    for rows in map(Shard, range(input.ndim - gamma.ndim)):
        yield [rows, rows], [rows, Replicate()]


def _rms_norm_backward(dy: Spec, input: Spec, gamma: Spec, *_: Any) -> Choices:
    for rows in map(Shard, range(input.ndim - gamma.ndim)):
        yield [rows, Partial()], [rows, rows, Replicate(), rows]


def _add_rms_norm(x1: Spec, x2: Spec, gamma: Spec, *_: Any) -> Choices:
    for rows in map(Shard, range(x1.ndim - gamma.ndim)):
        yield [rows] * 3, [rows, rows, Replicate()]


def _swiglu(input: Spec, dim: int = -1) -> Choices:
    for axis in set(range(input.ndim)) - {dim % input.ndim}:
        yield [Shard(axis)], [Shard(axis)]


def _swiglu_backward(grad: Spec, input: Spec, dim: int = -1) -> Choices:
    for results, operands in _swiglu(input, dim):
        yield results, operands * 2


def _rotary_mul(input: Spec, r1: Spec, *_: Any) -> Choices:
    for axis in range(input.ndim - 1):
        own = axis - (input.ndim - r1.ndim)
        angles = Shard(own) if own >= 0 and r1.shape[own] > 1 else Replicate()
        yield [Shard(axis)], [Shard(axis), angles, angles]


def _rotary_mul_backward(grad: Spec, input: Spec, r1: Spec, *_: Any) -> Choices:
    for (part,), (_part, angles, _angles) in _rotary_mul(input, r1):
        summed = angles if angles.is_shard() else Partial()
        yield [part, summed, summed], [part, part, angles, angles]


# Not through register_sharding: its package imports much, and this runs inside others' imports.
def _register(choices: Callable[..., Choices]) -> None:
    operator = getattr(torch.ops.npu, f"npu{choices.__name__}").default
    results = len(operator._schema.returns)

    def strategy(call: OpSchema) -> OpStrategy:
        arguments = [
            each.strategies[0].output_spec if isinstance(each, OpStrategy) else each
            for each in call.args_schema
        ]
        whole: list[Any] = [Replicate()] * (results + len(call.args_strategy))
        rows = [[*made, *given] for made, given in choices(*arguments)]
        padded = [row + whole[len(row) :] for row in [whole, *rows]]
        mesh = call.get_mesh_from_args()
        return expand_to_full_mesh_op_strategy(mesh, call, padded, input_index=results)

    propagator = DTensor._op_dispatcher.sharding_propagator
    propagator.register_op_strategy(operator, strategy, RuntimeSchemaInfo(static_argnum=1))


for _choices in (
    *(_rms_norm, _rms_norm_backward, _add_rms_norm),
    *(_swiglu, _swiglu_backward, _rotary_mul, _rotary_mul_backward),
):
    _register(_choices)
