"""The torch.compile backend that captures graphs. It is built in torch_npu.dynamo."""

import functools
from typing import Any

from torch_npu.npu.npugraph_ex import inference as inference
from torch_npu.npu.npugraph_ex import scope as scope

__all__ = ["compile_fx", "register_replacement"]


def compile_fx(gm: Any, example_inputs: Any = None, options: Any = None) -> Any:
    """Compiles a graph of ATen's operators, for use inside a backend of one's own."""
    from torch_npu.dynamo import npugraph_ex

    config = npugraph_ex.CompilerConfig()
    npugraph_ex._process_kwargs_options(config, {"options": options})
    return npugraph_ex.npu_fx_compiler._NpuFxCompiler(config)(gm, example_inputs or ())


@functools.cache
def _replacements() -> Any:
    from torch_npu._compat.compiler import Replacements

    return Replacements("npugraph_ex")


def _apply_replacements(graph: Any) -> None:
    if _replacements.cache_info().currsize:
        _replacements().apply(graph)


def register_replacement(
    search_fn: Any,
    replace_fn: Any,
    example_inputs: Any,
    trace_fn: Any = None,
    extra_check: Any = None,
    search_fn_pattern: Any = None,
    scalar_workaround: dict[str, float | int] | None = None,
    skip_duplicates: bool = False,
) -> Any:
    """Has what `search_fn` computes replaced by `replace_fn` in every graph compiled from now."""
    return _replacements().add(
        search_fn,
        replace_fn,
        list(example_inputs),
        trace_fn,
        extra_check or (lambda match: True),
        scalar_workaround=scalar_workaround,
        search_fn_pattern=search_fn_pattern,
        skip_duplicates=skip_duplicates,
    )
