"""Fit a model to files of any size, and save it."""

import argparse
from pathlib import Path

from xpca._backends.dispatch import skip_numba_for_small_files
from xpca._cli import options as shared
from xpca._data.files.discovery import FORMATS_BY_SUFFIX
from xpca._data.files.source import FileSource
from xpca._data.read_options import ReadOptions
from xpca._fit.fit import fit_model
from xpca._fit.options import FitConfig, make_config
from xpca._lib.errors import ReadingWarning, suppress_warnings
from xpca._lib.paths import atomic_write, check_output_path
from xpca._model.archive import is_model_file
from xpca._model.model import get_state
from xpca._model.serialization import write_state
from xpca._report.selection import ColumnLists, Selection, read_header


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s FILE [FILE ...] -o MODEL [options]"
    parser.add_argument("files", type=Path, nargs="+", metavar="FILE", help=shared.FILES_HELP)
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="MODEL",
        help="the model file to write, such as model.npz",
    )
    shared.add_selection_options(parser)
    shared.add_device_option(shared.add_model_options(parser))
    shared.add_reading_options(parser)


def run(options: argparse.Namespace) -> str:
    config = make_config("fit", options.k, shared.get_fit_options(options))
    with suppress_warnings(ReadingWarning):  # The notes report the same.
        source, config = _open_files(options, config._replace(device=shared.get_device(options)))
        check_output_path(options.output, source.paths, is_model_file)
        if options.output.suffix.lower() in FORMATS_BY_SUFFIX:
            raise ValueError(
                f"--output must be a model file, such as model.npz; {options.output} has the "
                "suffix of a data file."
            )
        # Opening the output first reports an unwritable path before a long fit.
        with atomic_write(options.output) as file, skip_numba_for_small_files(source.paths):
            model = fit_model(source, config)
            write_state(file, get_state(model))
    shared.print_notes(source.describe_reading(), shared.make_translator(options))
    return repr(model)


def _open_files(options: argparse.Namespace, config: FitConfig) -> tuple[FileSource, FitConfig]:
    """Open the selected columns, and return the configuration that remains for the fit."""
    sheets = shared.make_sheets(options.files, options)
    lists = ColumnLists(lambda: read_header(sheets))
    by_name, by_symbol = lists.plan(Selection(config.columns, options.exclude))
    read_options = ReadOptions(
        columns=by_name.columns,
        exclude=tuple(by_name.exclude),
        label=lists.split(options.label),
        weights=config.sample_weight,
        missing=config.missing,
    )
    source = FileSource(sheets, read_options)
    variables = lists.select_variables(source.columns, by_symbol, config.flip)
    if variables.labels != list(source.columns.labels):
        source = FileSource(sheets, read_options._replace(columns=variables.labels))
    return source, config._replace(columns=None, sample_weight=None, flip=variables.flip)
