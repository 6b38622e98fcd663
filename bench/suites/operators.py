"""One million elements through each family of operators, and what importing costs."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch.nn import functional

from bench import Case, Row, assert_close

Operator = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

# Each takes a matrix and a permutation of its rows.
FAMILIES: dict[str, dict[str, Operator]] = {
    "pointwise": {
        "add": lambda x, _: x + x,
        "bias": lambda x, _: x + x[0],
        "exp": lambda x, _: x.exp(),
        "relu": lambda x, _: x.relu(),
        "gelu": lambda x, _: functional.gelu(x),
        "where": lambda x, _: torch.where(x > 0, x, 0.5),
    },
    "reduction": {
        "sum": lambda x, _: x.sum(),
        "sum of rows": lambda x, _: x.sum(0),
        "amax": lambda x, _: x.amax(1),
        "var": lambda x, _: x.var(1),
        "cumsum": lambda x, _: x.cumsum(1),
    },
    "indexing": {
        "index": lambda x, order: x[order],
        "index_select": lambda x, order: x.index_select(1, order),
        "gather": lambda x, order: x.gather(1, order.expand_as(x)),
        "index_add": lambda x, order: x.index_add(0, order, x),
        "cat": lambda x, _: torch.cat(x.chunk(4), 1),
    },
    "sort": {
        "sort": lambda x, _: x.sort().values,
        "topk": lambda x, _: x.topk(10).values,
    },
    "norm": {
        "layer_norm": lambda x, _: functional.layer_norm(x, x.shape[1:], x[0], x[1]),
        "batch_norm": lambda x, _: functional.batch_norm(
            x.view(10, 100, -1), None, None, training=True
        ),
        "group_norm": lambda x, _: functional.group_norm(x.view(10, 100, -1), 10),
        "softmax": lambda x, _: x.softmax(1),
        "log_softmax": lambda x, _: x.log_softmax(1),
    },
}


def _family(operators: list[Operator], dtype: torch.dtype) -> Case:
    on_cpu = torch.randn(1000, 1000).to(dtype), torch.randperm(1000)
    on_npu = [tensor.npu() for tensor in on_cpu]

    def run(*operands: torch.Tensor) -> list[torch.Tensor]:
        return [operator(*operands) for operator in operators]

    def check(results: list[torch.Tensor]) -> None:
        for actual, expected in zip(results, run(*on_cpu), strict=True):
            assert_close(actual, expected, 1e-5 if dtype == torch.float32 else 1e-2)

    # The target is the family's; a single operator is only reported.
    target = {"CPU": 1 / 1.05} if len(operators) > 1 else {}
    return Case(partial(run, *on_npu), {"CPU": partial(run, *on_cpu)}, check, target)


def _import() -> Case:
    def start(autoload: str) -> bytes:
        return subprocess.check_output(
            [sys.executable, "-c", "import torch; print(hasattr(torch, 'npu'))"],
            env={**os.environ, "TORCH_DEVICE_BACKEND_AUTOLOAD": autoload, "SOFTNPU_ENABLE": "1"},
        )

    def check(printed: bytes) -> None:
        assert printed.strip() == b"True"

    return Case(partial(start, "1"), {"PyTorch alone": partial(start, "0")}, check)


def rows() -> Iterator[Row]:
    for dtype in (torch.float32, torch.bfloat16):
        name = str(dtype).removeprefix("torch.")
        for family, operators in FAMILIES.items():
            yield Row(f"{family} family, {name}", partial(_family, [*operators.values()], dtype))
            for title, operator in operators.items():
                yield Row(f"{family}, {title}, {name}", partial(_family, [operator], dtype))
    # The card's results are row-major, so this transposes where the CPU keeps the strides.
    yield Row("add, transposed", partial(_family, [lambda x, _: x.t() + 1], torch.float32))
    yield Row("python -c 'import torch'", _import)
