import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torch_npu.dynamo._backend import Backend
from torch_npu.dynamo.torchair.configs.compiler_config import (
    CompilerConfig,
    _process_kwargs_options,
)
from torch_npu.npu.npugraph_ex._replacements import apply_replacements


def _backend(config: CompilerConfig, decompositions: Mapping[Any, Any]) -> Backend:
    def run_passes(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> None:
        if config.post_grad_custom_pre_pass:
            config.post_grad_custom_pre_pass(graph, inputs, config)
        if config.pattern_fusion_pass:
            apply_replacements(graph)
        if config.post_grad_custom_post_pass:
            config.post_grad_custom_post_pass(graph, inputs, config)

    eager = config.mode == "max-autotune" or config.force_eager or config.debug.run_eagerly
    clones = config.clone_output or config.debug.aclgraph.enable_output_clone
    return Backend(
        replays=not eager,
        outputs="cloned" if clones else "overwritten",
        limit=config.capture_limit,
        pool=config.use_graph_pool,
        passes=(run_passes,),
        decompositions=decompositions,
    )


class _NpuFxCompiler:
    """Compiles a graph that is already made of ATen's operators."""

    def __init__(self, compiler_config: CompilerConfig) -> None:
        self.config = compiler_config

    def __call__(self, gm: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> Any:
        boxed = _backend(self.config, {}).compile("inference", gm, example_inputs)
        return torch.no_grad()(lambda *inputs: boxed(list(inputs)))


def get_npu_backend(
    *,
    compiler_config: CompilerConfig | None = None,
    custom_decompositions: Mapping[Any, Any] = {},
) -> Callable[..., Any]:
    """A backend for torch.compile."""

    def torchair_backend(graph: torch.fx.GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Any:
        config = copy.copy(compiler_config or CompilerConfig())
        _process_kwargs_options(config, kwargs)
        return _backend(config, custom_decompositions)(graph, inputs)

    return torchair_backend
