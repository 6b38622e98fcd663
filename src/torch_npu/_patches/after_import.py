"""Changes to modules that are slow to import, put off until someone else imports them."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from typing import Any

Change = Callable[[Any], None]

_waiting: dict[str, list[Change]] = {}
_executed: set[str] = set()  # whole, though their import has yet to return


def _make_changes(module: Any) -> None:
    _executed.add(module.__name__)
    for change in _waiting.pop(module.__name__, ()):
        change(module)


class _Finishing(ModuleSpec):
    """The spec of a module that is halfway through its import, as one is whose `import torch` loads
    the device. The import system clears `_initializing` at the end."""

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name == "_initializing" and not value and self.name in sys.modules:
            _make_changes(sys.modules[self.name])


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self._finding: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        if name not in _waiting or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.discard(name)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_change(module: Any) -> None:
            execute(module)
            _make_changes(module)

        spec.loader.exec_module = execute_and_change  # type: ignore[method-assign]
        return spec


_finder = _Finder()


def after_import(name: str) -> Callable[[Change], Change]:
    """Decorates a function to be called with the module `name`: now, or once that is imported."""

    def register(change: Change) -> Change:
        spec: Any = getattr(sys.modules.get(name), "__spec__", None)
        if getattr(spec, "_initializing", False) and name not in _executed:
            _waiting.setdefault(name, []).append(change)
            spec.__class__ = _Finishing
        elif name in sys.modules:
            change(sys.modules[name])
        else:
            _waiting.setdefault(name, []).append(change)
            if _finder not in sys.meta_path:
                sys.meta_path.insert(0, _finder)
        return change

    return register


def import_after(name: str, patch: str) -> None:
    """Imports the module `patch`: now, or once the module `name` is imported."""

    @after_import(name)
    def load(_: object) -> None:
        importlib.import_module(patch)
