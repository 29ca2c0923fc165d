"""List the available back ends, and the reason for any that is unavailable."""

import argparse
import platform

from xpca import __version__
from xpca._backends.availability import list_backends


def add_options(parser: argparse.ArgumentParser) -> None:
    """Add nothing: the command has no options."""


def run(options: argparse.Namespace) -> str:
    machine = f"{platform.system()} {platform.machine()}"
    lines = [f"xpca {__version__}, Python {platform.python_version()}, {machine}", ""]
    for backend in list_backends():
        status = "available" if backend.available else "unavailable"
        lines.append(f"{backend.name:6} {status:12} {backend.detail}")
    return "\n".join(lines)
