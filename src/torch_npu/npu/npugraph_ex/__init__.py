"""The torch.compile backend that captures graphs. It is built in torch_npu.dynamo."""

from typing import Any

from torch_npu.npu.npugraph_ex import inference as inference
from torch_npu.npu.npugraph_ex import scope as scope
from torch_npu.npu.npugraph_ex._replacements import register_replacement

__all__ = ["compile_fx", "register_replacement"]


def compile_fx(gm: Any, example_inputs: Any = None, options: Any = None) -> Any:
    """Compiles a graph of ATen's operators, for use inside a backend of one's own."""
    from torch_npu.dynamo.torchair import npu_fx_compiler
    from torch_npu.dynamo.torchair.configs import compiler_config

    config = compiler_config.CompilerConfig()
    config.mode = "npugraph_ex"
    compiler_config._process_kwargs_options(config, {"options": options})
    return npu_fx_compiler._NpuFxCompiler(config)(gm, example_inputs or ())
