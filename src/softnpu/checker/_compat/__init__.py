"""The private names of PyTorch's, and the changes to it, that only the checker needs."""

import sys


def inductor_folder() -> str | None:
    """Where Inductor writes its code, if it has been loaded."""
    module = sys.modules.get("torch._inductor.runtime.cache_dir_utils")
    return module.cache_dir() if module else None
