"""`softnpu run COMMAND`."""

import argparse
import os
import signal
import sys

from softnpu._base.commands import CommandError
from softnpu.host import environment


def add_arguments(parser: argparse.ArgumentParser) -> None:
    environment.add_arguments(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help="a program and its arguments")


def run(command: list[str], torch_npu: str | None) -> int:
    """The command takes this process's place, so it gets the signals and gives the exit status."""
    words = command[1:] if command[:1] == ["--"] else command
    if not words or not words[0]:
        raise CommandError("run needs a command, as in `softnpu run python train.py`")
    variables = {**os.environ, **environment.variables(torch_npu)}
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(words[0], words, variables)
    except OSError as error:
        print(f"softnpu: cannot run {words[0]}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126  # as a shell does
