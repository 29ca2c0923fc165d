"""Adapt library errors to the command line.

A library message writes an argument in backticks, as `flip` or `missing='drop'`. A command prints
the corresponding flag in its place: --flip, or --missing drop.
"""

import dis
import re
import shlex
from collections.abc import Collection
from pathlib import Path

from xpca._lib.errors import DeviceError

PACKAGE_DIRECTORY = Path(__file__).parents[1]
# Every other flag is its argument's name, with hyphens for underscores.
RENAMED_FLAGS = {"n_components": "-k", "sample_weight": "--weight", "rotation": "--rotate"}
ARGUMENT_PATTERN = re.compile(r"`(?P<name>[a-z_]+)(?:=(?P<value>[^`]*))?`")


def replace_arguments_with_flags(message: str, flags: Collection[str]) -> str:
    """Rewrite each backticked argument in `message` that corresponds to one of `flags`."""

    def format_flag(match: re.Match[str]) -> str:
        name, value = match["name"], match["value"]
        flag = RENAMED_FLAGS.get(name, f"--{name.replace('_', '-')}")
        if flag not in flags:
            return match[0]
        if not value or value == "True":
            return flag
        return f"{flag} {_format_flag_value(value)}"

    return ARGUMENT_PATTERN.sub(format_flag, message)


def _format_flag_value(source: str) -> str:
    """Convert a Python literal, such as `['a', 'b']`, to a shell word, such as `a,b`."""
    import ast

    try:
        value = ast.literal_eval(source)
    except (ValueError, SyntaxError):
        return source
    items = value if isinstance(value, list | tuple) else [value]
    word = ",".join(map(str, items))
    return word if re.fullmatch(r"[\w.,-]+", word) else shlex.quote(word)


def is_user_error(error: BaseException) -> bool:
    """Return whether `error` reports bad input or a system limit, rather than a defect in xpca.

    A `ValueError` or `TypeError` counts only if a `raise` statement in xpca raised it. The same
    types raised by NumPy, or by the interpreter, mean that a check is missing or a call is wrong.
    """
    if isinstance(error, OSError | MemoryError | DeviceError):
        return True
    if not isinstance(error, ValueError | TypeError | ModuleNotFoundError):
        return False
    traceback = error.__traceback__
    if traceback is None:
        return False
    while traceback.tb_next is not None:
        traceback = traceback.tb_next
    code = traceback.tb_frame.f_code
    is_raise_statement = code.co_code[traceback.tb_lasti] == dis.opmap["RAISE_VARARGS"]
    return is_raise_statement and Path(code.co_filename).is_relative_to(PACKAGE_DIRECTORY)
