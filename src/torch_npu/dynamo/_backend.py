"""What npugraphs, torchair and npugraph_ex share: AOTAutograd's graphs, run or replayed."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from torch_npu._compat.compiler import (
    aot_autograd,
    boxed_nop,
    find_input_mutations,
    static_inputs,
)
from torch_npu.dynamo._replay import Outputs, Phase, Replayed, capturing_device

Pass = Callable[[torch.fx.GraphModule, Sequence[Any]], object]


@dataclass
class Backend:
    replays: bool
    outputs: Outputs = "guarded"
    limit: int = 64
    pool: Any = None
    passes: Sequence[Pass] = ()
    decompositions: Mapping[Any, Any] = field(default_factory=dict)

    def __call__(self, graph: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> Any:
        return aot_autograd(
            fw_compiler=functools.partial(self.compile, "forward"),
            bw_compiler=functools.partial(self.compile, "backward"),
            inference_compiler=functools.partial(self.compile, "inference"),
            decompositions=dict(self.decompositions),
            keep_inference_input_mutations=True,
        )(graph, example_inputs)

    def compile(self, phase: Phase, graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
        """Takes a graph of ATen's operators, and gives a function of a list of its inputs."""
        for change in self.passes:
            change(graph, inputs)
            graph.recompile()
        function = boxed_nop(graph, list(inputs))
        if not self.replays or (device := capturing_device(graph)) is None:
            return function
        return Replayed(
            function,
            device=device,
            phase=phase,
            static=static_inputs(),
            mutated=find_input_mutations(graph.graph),
            outputs=self.outputs,
            limit=self.limit,
            pool=self.pool,
        )
