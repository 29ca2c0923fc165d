"""Parse the command line, run a command, and convert its errors to an exit status."""

import argparse
import io
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from xpca import __version__
from xpca._cli import analyze, fit, info, transform
from xpca._cli.errors import is_user_error, replace_arguments_with_flags
from xpca._lib.errors import XpcaWarning

COMMANDS = {"analyze": analyze, "fit": fit, "transform": transform, "info": info}
EXIT_INTERNAL_ERROR = 1
EXIT_USER_ERROR = 2
EXIT_SIGNAL_BASE = 128


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command given by `arguments` (default: `sys.argv`) and return its exit status."""
    options = build_parser().parse_args(arguments)

    def print_warning(message: Warning | str, *_: object, **__: object) -> None:
        text = replace_arguments_with_flags(str(message), options.flags)
        print(f"Warning: {text}", file=sys.stderr)

    if isinstance(sys.stdout, io.TextIOWrapper):  # The console may lack a label's characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings(action="always", category=XpcaWarning), _unwind_on_signal():
            warnings.showwarning = print_warning
            if (output := options.run(options)) is not None:
                print(output, flush=True)
    except BrokenPipeError:  # The reader, such as `head`, closed the pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return EXIT_SIGNAL_BASE + signal.SIGINT
    except Exception as error:
        if not is_user_error(error):
            traceback.print_exception(error)
            print("xpca: Internal error. Please report it with this traceback.", file=sys.stderr)
            return EXIT_INTERNAL_ERROR
        message = str(error) or "Out of memory."
        print(f"xpca: {replace_arguments_with_flags(message, options.flags)}", file=sys.stderr)
        return EXIT_USER_ERROR
    return 0


def build_parser() -> argparse.ArgumentParser:
    """Build the parser. Its result has the command's `run` function and its set of `flags`."""
    parser = argparse.ArgumentParser(prog="xpca", description="Principal component analysis.")
    parser.add_argument("--version", action="version", version=f"xpca {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_options(command)
        flags = {flag for action in command._actions for flag in action.option_strings}
        command.set_defaults(run=module.run, flags=flags)
    return parser


@contextmanager
def _unwind_on_signal() -> Iterator[None]:
    """Raise `SystemExit` on SIGTERM and SIGHUP, so that partially written files are removed."""
    candidates = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    # Under nohup, SIGHUP must stay ignored.
    handled = [number for number in candidates if signal.getsignal(number) == signal.SIG_DFL]
    for number in handled:
        signal.signal(number, lambda received, _: sys.exit(EXIT_SIGNAL_BASE + received))
    try:
        yield
    finally:
        for number in handled:
            signal.signal(number, signal.SIG_DFL)
