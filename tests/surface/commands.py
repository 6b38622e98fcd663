"""The commands, their flags, and the other ways in."""

import argparse
import importlib
import importlib.metadata
import inspect
import re
import types
from collections.abc import Iterator

import softnpu
from softnpu import cli, pytest_plugin
from softnpu.host import environment, smi

# By the class of argparse's action.
_KINDS = {"_AppendAction": " VALUE, repeatable", "_StoreAction": " VALUE"}


def _arguments(parser: argparse.ArgumentParser) -> Iterator[str]:
    for action in parser._actions:
        if isinstance(action, argparse._HelpAction):
            continue
        for words in action.option_strings or [""]:
            start = f"command {parser.prog} {words}".rstrip()
            if action.choices:
                yield from (f"{start} {choice}" for choice in action.choices)
            elif action.nargs == argparse.REMAINDER:
                yield f"{start} ARGS..."
            else:
                yield start + _KINDS.get(type(action).__name__, "")


def _parsers() -> Iterator[argparse.ArgumentParser]:
    yield cli._parser()
    yield smi._parser()
    for name in cli._COMMANDS:
        parser = argparse.ArgumentParser(prog=f"softnpu {name}")
        if declare := getattr(
            importlib.import_module(f"softnpu.cli.{name}"), "add_arguments", None
        ):
            declare(parser)
        yield parser
    parser = argparse.ArgumentParser(prog="pytest")
    group = types.SimpleNamespace(addoption=parser.add_argument)
    pytest_plugin.pytest_addoption(types.SimpleNamespace(getgroup=lambda _: group))
    yield parser


def facts() -> Iterator[str]:
    for parser in _parsers():
        yield from _arguments(parser)
    for file, module in (("__init__", "acl"), ("rt", "acl.rt")):
        source = environment._files("0")[f"python/acl/{file}.py"]
        for name in re.search(r"host.acl import (.*)", source)[1].split(", "):
            yield f"under-run {module}.{name}"
    for point in importlib.metadata.distribution("torch-softnpu").entry_points:
        yield f"entry-point {point.group} {point.name}"
    yield from (
        f"python softnpu.check({name}=)" for name in inspect.signature(softnpu.check).parameters
    )
    for name in vars(importlib.import_module("torch_npu._inductor.runtime")):
        if not name.startswith("_"):  # code in Inductor's caches imports these
            yield f"python torch_npu._inductor.runtime.{name}"
