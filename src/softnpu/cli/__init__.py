"""The `softnpu` command."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from typing import NamedTuple

from _softnpu_autoload import asking, loading
from softnpu._base import VERSION
from softnpu._base.commands import CommandError, status_of


class _Command(NamedTuple):
    summary: str
    uses_device: bool = False


# Each is a module of this package, imported only when chosen: torch takes seconds. The module has
# run(), whose keywords are what its add_arguments(parser), if any, declares, and which returns the
# exit status or None.
_COMMANDS = {
    "check": _Command("run a program, and report what would go wrong on a card"),
    "info": _Command(
        "print versions, the chip, the settings and the instruction set in use", uses_device=True
    ),
    "demo": _Command(
        "train a small transformer on npu, tile its weights, time it, and find a race",
        uses_device=True,
    ),
    "run": _Command("run a command with npu-smi, ASCEND_HOME_PATH, acl and torch_npu's metadata"),
    "env": _Command('give a shell the same: eval "$(softnpu env)"'),
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="softnpu", description="SoftNPU: an Ascend NPU made of software, for PyTorch."
    )
    parser.add_argument("--version", action="version", version=f"softnpu {VERSION}")
    commands = parser.add_subparsers(dest="command", title="commands", metavar="COMMAND")
    for name, command in _COMMANDS.items():
        commands.add_parser(name, help=command.summary)
    return parser


def _run(name: str, arguments: Sequence[str]) -> int:
    module = importlib.import_module(f"softnpu.cli.{name}")
    parser = argparse.ArgumentParser(prog=f"softnpu {name}", description=_COMMANDS[name].summary)
    if hasattr(module, "add_arguments"):
        module.add_arguments(parser)
    return module.run(**vars(parser.parse_args(arguments))) or 0


def _run_on_device(name: str, arguments: Sequence[str]) -> int:
    if asking.disabled():
        raise CommandError("SOFTNPU_DISABLE has turned the device off")
    try:
        loading.load_device()
        import torch

        import torch_npu

        torch_npu.npu.init()
    except (ImportError, RuntimeError, ValueError) as error:
        raise CommandError(error) from None
    if not torch_npu.npu.is_available():
        raise CommandError("ASCEND_RT_VISIBLE_DEVICES leaves no device")
    try:
        return _run(name, arguments)
    except torch.OutOfMemoryError as error:
        raise CommandError(error) from None


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    parser = _parser()
    name = parser.parse_args(words[:1]).command
    if name is None:
        parser.print_help()
        return 0
    run = _run_on_device if _COMMANDS[name].uses_device else _run
    return status_of("softnpu", lambda: run(name, words[1:]))
