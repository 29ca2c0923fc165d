"""Score files of any size with a saved model."""

import argparse
import sys
from pathlib import Path

from xpca._backends.dispatch import skip_numba_for_small_files
from xpca._cli import options as shared
from xpca._data.files.discovery import list_files
from xpca._lib.paths import check_not_input, expand_path
from xpca._model.model import load
from xpca._report.selection import ColumnLists, read_header


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL FILE [FILE ...] -o OUTPUT [options]"
    parser.add_argument("model", type=Path, metavar="MODEL", help="a model saved by xpca fit")
    parser.add_argument("files", type=Path, nargs="+", metavar="FILE", help=shared.FILES_HELP)
    group = parser.add_argument_group("output")
    add = group.add_argument
    output_help = "the scores file to write, as .npy, .parquet or .csv"
    add("-o", "--output", type=Path, required=True, metavar="OUTPUT", help=output_help)
    add("--whiten", action="store_true", help="scale each score to variance 1")
    add("--composite", action="store_true", help="add the composite score as the last column")
    shared.add_label_option(group)
    shared.add_column_list(group, "--passthrough", "further columns to copy to the output")
    shared.add_choice(
        group, "--dtype", ["float16", "float32", "float64"], None, "the dtype of the scores"
    )
    shared.add_device_option(parser)
    shared.add_reading_options(parser)


def run(options: argparse.Namespace) -> None:
    model = load(options.model)
    check_not_input(options.output, [options.model])
    files = list_files(shared.make_sheets(options.files, options))
    lists = ColumnLists(lambda: read_header(files))
    with skip_numba_for_small_files(map(expand_path, files)):
        row_count = model.transform_file(
            files,
            options.output,
            whiten=options.whiten,
            composite=options.composite,
            label=lists.split(options.label),
            passthrough=lists.split(options.passthrough) or (),
            dtype=options.dtype,
            device=shared.get_device(options),
            progress=True,
        )
    print(f"Wrote the scores of {row_count:,} rows to {options.output}.", file=sys.stderr)
