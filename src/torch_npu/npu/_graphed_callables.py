"""Functions and modules whose forward and backward passes are each one replay."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

import torch_npu
from torch_npu._compat import has_hooks, tree_flatten, tree_leaves, tree_unflatten
from torch_npu._errors import ErrorCode, error_suffix


class _Graphed:
    """One callable, its two graphs, and the tensors that they read and write."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], allow_unused: bool):
        self.function = function
        self.args = args
        self.allow_unused = allow_unused
        self.inputs = tree_leaves(args)
        self.parameters = (
            list(function.parameters()) if isinstance(function, torch.nn.Module) else []
        )
        self.forward_graph = torch_npu.npu.NPUGraph()
        self.backward_graph = torch_npu.npu.NPUGraph()
        self._check()

    def _check(self) -> None:
        problem = None
        if not all(isinstance(leaf, torch.Tensor) for leaf in self.inputs):
            problem = "sample_args for each callable must contain only Tensors"
        elif isinstance(module := self.function, torch.nn.Module):
            if has_hooks(module):
                problem = "Modules must not have hooks registered at the time they are passed"
            elif any(buffer.requires_grad for buffer in module.buffers()):
                problem = "only parameters may be trainable: all buffers need requires_grad=False"
        if problem:
            raise RuntimeError(
                f"make_graphed_callables: {problem}{error_suffix(ErrorCode.PARAMETER)}"
            )

    def _gradients(self, outputs: list[Any], seeds: list[Any]) -> list[torch.Tensor | None]:
        """One for each input and parameter."""
        sources = self.inputs + self.parameters
        wanted = [source for source in sources if source.requires_grad]
        seeded = [output for output, seed in zip(outputs, seeds, strict=True) if seed is not None]
        if not wanted or not seeded:
            return [None] * len(sources)
        given = [seed for seed in seeds if seed is not None]
        found = iter(torch.autograd.grad(seeded, wanted, given, allow_unused=self.allow_unused))
        return [next(found) if source.requires_grad else None for source in sources]

    @staticmethod
    def _seeds(outputs: list[Any]) -> list[torch.Tensor | None]:
        return [
            torch.zeros_like(output) if getattr(output, "requires_grad", False) else None
            for output in outputs
        ]

    def warm_up(self) -> None:
        outputs = tree_leaves(self.function(*self.args))
        self._gradients(outputs, self._seeds(outputs))

    def capture_forward(self, pool: Any) -> None:
        with torch_npu.npu.graph(self.forward_graph, pool):
            self.outputs, self.structure = tree_flatten(self.function(*self.args))

    def capture_backward(self, pool: Any) -> None:
        self.seeds = self._seeds(self.outputs)
        with torch_npu.npu.graph(self.backward_graph, pool):
            self.gradients = self._gradients(self.outputs, self.seeds)
        self.outputs = _detached(self.outputs)

    def __call__(self, *args: Any) -> Any:
        inputs = tree_leaves(args)
        got, captured = (
            [(getattr(each, "shape", None), getattr(each, "dtype", None)) for each in tensors]
            for tensors in (inputs, self.inputs)
        )
        if got != captured:
            raise RuntimeError(
                f"A graphed callable takes tensors like its sample_args, {captured}, but got {got}"
                + error_suffix(ErrorCode.PARAMETER)
            )
        outputs = _Replay.apply(self, *inputs, *self.parameters)
        return tree_unflatten(outputs, self.structure)


def _detached(values: list[Any]) -> list[Any]:
    return [value.detach() if isinstance(value, torch.Tensor) else value for value in values]


def _fill(statics: Sequence[Any], values: Sequence[Any]) -> None:
    for static, value in zip(statics, values, strict=False):
        if static is not None and static.data_ptr() != value.data_ptr():
            static.copy_(value)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphed: _Graphed, *inputs: torch.Tensor) -> tuple[Any, ...]:
        ctx.graphed = graphed
        _fill(graphed.inputs, inputs)
        graphed.forward_graph.replay()
        outputs = _detached(graphed.outputs)
        ctx.mark_non_differentiable(
            *(
                output
                for output, seed in zip(outputs, graphed.seeds, strict=True)
                if seed is None and isinstance(output, torch.Tensor)
            )
        )
        return tuple(outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *seeds: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        graphed: _Graphed = ctx.graphed
        _fill(graphed.seeds, seeds)
        graphed.backward_graph.replay()
        # Copies, since autograd may keep one as .grad and add the next replay's to it.
        return None, *(None if each is None else each.clone() for each in graphed.gradients)


def _replace_forward(module: torch.nn.Module, graphed: _Graphed) -> torch.nn.Module:
    """The graphs serve only the mode, training or not, that they were captured in."""
    training, eager = module.training, module.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        return (graphed if module.training == training else eager)(*args, **kwargs)

    module.forward = forward
    return module


def make_graphed_callables(
    callables: Callable[..., Any] | tuple[Callable[..., Any], ...],
    sample_args: tuple[Any, ...],
    num_warmup_iters: int = 3,
    allow_unused_input: bool = False,
    pool: Any = None,
) -> Any:
    """Graphed versions of functions or modules. Several must be given in the order they run in."""
    if torch.is_autocast_enabled("npu") and torch.is_autocast_cache_enabled():
        raise RuntimeError(
            "make_graphed_callables does not support the autocast caching. Please set "
            f"`cache_enabled=False`.{error_suffix(ErrorCode.UNSUPPORTED)}"
        )
    several = isinstance(callables, tuple)
    functions: Any = callables if several else (callables,)
    arguments = sample_args if several else (sample_args,)
    if len(functions) != len(arguments):
        raise RuntimeError(
            f"make_graphed_callables got {len(functions)} callables and {len(arguments)} tuples of "
            f"sample_args{error_suffix(ErrorCode.PARAMETER)}"
        )
    graphed = [
        _Graphed(function, args, allow_unused_input)
        for function, args in zip(functions, arguments, strict=True)
    ]
    for each in graphed:
        for _ in range(num_warmup_iters):
            each.warm_up()

    # The graphs share a pool, so they are captured in the order in which they will run.
    pool = torch_npu.npu.graph_pool_handle() if pool is None else pool
    for each in graphed:
        each.capture_forward(pool)
    for each in reversed(graphed):
        each.capture_backward(pool)

    results = tuple(
        _replace_forward(each.function, each)
        if isinstance(each.function, torch.nn.Module)
        else each
        for each in graphed
    )
    return results if several else results[0]
