"""The names of Dynamo and Inductor that the rest of the project reads. It is slow to import."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.cudagraphs import find_input_mutations
from torch._dynamo.backends.debugging import boxed_nop
from torch._dynamo.mutation_guard import GenerationTracker
from torch._dynamo.utils import counters
from torch._inductor.utils import get_all_devices, get_first_incompatible_cudagraph_node

__all__ = [
    "aot_autograd",
    "boxed_nop",
    "counters",
    "find_input_mutations",
    "get_first_incompatible_cudagraph_node",
]


def devices_at_edges(graph: torch.fx.GraphModule) -> set[torch.device]:
    """Those of its inputs and outputs. Despite its name, PyTorch's function looks at no others."""
    return set(get_all_devices(graph))


def devices_of_nodes(graph: torch.fx.GraphModule) -> dict[torch.fx.Node, torch.device]:
    """For each node that gives one tensor."""
    values = {node: node.meta.get("val") for node in graph.graph.nodes}
    return {node: each.device for node, each in values.items() if isinstance(each, torch.Tensor)}


def mark_boxed(function: Any) -> None:
    """Tells AOTAutograd that it takes its inputs as one list. functools.wraps carries the mark."""
    function._boxed_call = True


def static_inputs() -> Sequence[int]:
    """The positions of the parameters and buffers among the inputs of the graph being compiled."""
    context = torch._guards.TracingContext.try_get()
    metadata = context and context.fw_metadata
    return metadata.static_input_indices if metadata else ()


def calls_of_compiled_functions() -> int:
    return GenerationTracker.generation


def cuda_step_marks() -> int:
    """The calls of torch.compiler.cudagraph_mark_step_begin, which PyTorch counts downwards."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    return -trees.MarkStepBox.mark_step_counter if trees else 0


class Replacements:
    """Patterns to replace in graphs of ATen's operators."""

    def __init__(self, name: str) -> None:
        from torch._inductor import pattern_matcher

        self._matcher = pattern_matcher
        self._patterns = pattern_matcher.PatternMatcherPass(pass_name=name)

    def add(
        self,
        search: Callable[..., Any],
        replace: Callable[..., Any],
        inputs: list[Any],
        trace: Any,
        check: Callable[[Any], bool],
        **options: Any,
    ) -> Any:
        register = self._matcher.register_replacement
        # The graphs are not decomposed as Inductor's are. Before 2.12, only a tracer can be told.
        undecomposed: dict[str, Any] = {"get_decomp_fn": dict}
        trace = trace or self._matcher.fwd_only
        if "get_decomp_fn" in inspect.signature(register).parameters:
            options |= undecomposed
        elif trace is self._matcher.fwd_only:
            trace = functools.partial(trace, **undecomposed)
        return register(search, replace, inputs, trace, self._patterns, check, **options)

    def apply(self, graph: torch.fx.GraphModule) -> None:
        self._patterns.apply(graph)
