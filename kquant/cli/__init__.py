"""The `kquant` command. TensorFlow loads only once the arguments have been accepted."""

import json
import logging
import os
import sys
import warnings
from argparse import Namespace
from contextlib import redirect_stdout
from importlib import import_module
from typing import NoReturn

from kquant.cli.arguments import parser
from kquant.core import KQuantError, first_line
from kquant.core.terminal import printable


def main() -> NoReturn:
    arguments = parser().parse_args()
    if not arguments.verbose:
        _silence_libraries()
    os.environ["KERAS_BACKEND"] = "tensorflow"
    sys.exit(run(arguments))


def run(arguments: Namespace) -> int:
    """Carry out a parsed command, and return its exit status."""
    try:
        with redirect_stdout(sys.stderr):  # Standard output holds the result and nothing else.
            result = getattr(import_module("kquant.cli.commands"), arguments.command)(arguments)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if arguments.verbose:
            raise
        message = str(error)
        if not isinstance(error, KQuantError):
            message = f"{type(error).__name__}: {first_line(error)}. --verbose shows where."
        _tell("error", message)
        return 1
    print(json.dumps(result.to_dict(), indent=2) if arguments.json else result)
    return 0


def _tell(kind: str, message: str) -> None:
    print(f"kquant: {kind}: {printable(message)}", file=sys.stderr)


def _silence_libraries() -> None:
    """Native code logs straight to descriptor 2, so Python's standard error moves to a copy."""
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    warnings.simplefilter("ignore")
    warnings.filterwarnings("default", category=UserWarning, module=r"kquant\.")
    warnings.showwarning = lambda message, *_, **__: _tell("warning", str(message))
    logging.disable(logging.WARNING)
