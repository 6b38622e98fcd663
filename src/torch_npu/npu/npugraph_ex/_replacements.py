"""The patterns that users register, which every later compilation applies."""

import functools
from typing import Any


@functools.cache
def _replacements() -> Any:
    from torch_npu._compat.compiler import Replacements

    return Replacements("npugraph_ex")


def apply_replacements(graph: Any) -> None:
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
