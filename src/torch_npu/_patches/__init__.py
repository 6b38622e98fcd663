"""What SoftNPU changes in PyTorch, one subject a module.

A module's `install` makes its changes. One that has none, such as `dynamo`, is imported after the
part of PyTorch that it changes, and importing it changes that.
"""

import functools
from typing import Any


def wraps(owner: Any, name: str) -> Any:
    """Replaces `owner.name` by the decorated function, which gets the original first."""

    def replace(function: Any) -> None:
        original = getattr(owner, name)
        setattr(owner, name, functools.wraps(original)(lambda *a, **k: function(original, *a, **k)))

    return replace
