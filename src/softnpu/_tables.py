"""For tools that read sources. Python prefers the extension module of this name."""

from typing import Any


def __getattr__(name: str) -> Any: ...  # `make lint` generates the real stub


raise ImportError("softnpu._tables has not been built")
