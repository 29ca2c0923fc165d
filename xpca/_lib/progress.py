"""Progress reporting for passes over the rows."""

import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

# Called with the number of rows processed in the current pass, and the total if it is known.
type ProgressCallback = Callable[[int, int | None], object]
type Progress = bool | ProgressCallback | None

DELAY_SECONDS = 0.5  # no bar is shown for work that finishes sooner


def ignore_progress(done: int, total: int | None) -> None:
    """Do nothing. This is the callback for ``progress=None``."""


def validate_progress(progress: object) -> None:
    """Raise `TypeError` unless `progress` is None, a bool or a callable."""
    if not (progress in (None, False, True) or callable(progress)):
        raise TypeError(
            f"`progress` must be a bool or a function of (done, total); got {progress!r}."
        )


def open_progress(progress: Progress) -> AbstractContextManager[ProgressCallback]:
    """Return a context manager that yields the callback for the `progress` argument.

    True shows a bar in a terminal or a notebook, and clears it on exit.
    """
    if callable(progress):
        return nullcontext(progress)
    validate_progress(progress)
    if progress and (_is_notebook() or (sys.stderr and sys.stderr.isatty())):
        return _ProgressBar()
    return nullcontext(ignore_progress)


def _is_notebook() -> bool:
    """Return whether the code runs in an IPython kernel, whose stderr is not a terminal."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class _ProgressBar:
    """Show one tqdm bar for each pass over the rows, once `DELAY_SECONDS` have elapsed."""

    def __init__(self) -> None:
        self._start_time = time.monotonic()
        self._bar: Any = None

    def __enter__(self) -> ProgressCallback:
        return self._update

    def __exit__(self, *exception_info: object) -> None:
        self._close_bar()

    def _update(self, done: int, total: int | None) -> None:
        if self._bar is not None and done <= self._bar.n:  # a new pass has started
            self._close_bar()
        if self._bar is not None:
            self._bar.update(done - self._bar.n)
        elif time.monotonic() - self._start_time >= DELAY_SECONDS:
            # Not at module level: importing tqdm.auto warns in a notebook without ipywidgets.
            from tqdm.auto import tqdm

            self._bar = tqdm(total=total, initial=done, unit=" rows", unit_scale=True, leave=False)

    def _close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
