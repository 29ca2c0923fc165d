"""The options that several commands share, and the parsers of their values."""

import argparse
import csv
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from xpca._backends.devices import Device
from xpca._cli.errors import replace_arguments_with_flags
from xpca._core.columns import CommandLineColumn
from xpca._core.components.sign import SIGNS
from xpca._core.scaling import SCALES
from xpca._core.weights import MISSING_POLICIES
from xpca._data.files.sheet_options import DELIMITERS, Sheet
from xpca._fit.method_selection import METHODS
from xpca._fit.options import FitOptions
from xpca._lib.i18n import Language, Message, Translator
from xpca._lib.tables import escape_control_characters

FILES_HELP = "text, workbook, npy, mat, Parquet or Arrow files, or directories of them"
MAX_ROW_RANGE = 10**6
ROW_RANGE_PATTERN = re.compile(r"(?P<first>[0-9]{1,9})(-(?P<last>[0-9]{1,9}))?")


def add_column_list(group: Any, flag: str, description: str) -> None:
    group.add_argument(flag, type=parse_columns, action="extend", metavar="A,B", help=description)


def add_selection_options(parser: argparse.ArgumentParser) -> Any:
    """Add the group of options that assign roles to columns, and return it."""
    group = parser.add_argument_group(
        "selecting columns", "A list takes column names, or the report's symbols such as X10."
    )
    add_column_list(group, "--columns", "the variables (default: every numeric column)")
    add_column_list(group, "--exclude", "columns that are not variables")
    add_column_list(group, "--flip", "inverse indicators, for which lower is better")
    add_label_option(group)
    group.add_argument("--weight", metavar="C", help="the column of row weights")
    return group


def add_label_option(group: Any) -> None:
    add_column_list(group, "--label", "the columns that name a row (default: detected)")


def add_model_options(parser: argparse.ArgumentParser) -> Any:
    """Add the group of options of the fit, and return it."""
    group = parser.add_argument_group("model")
    group.add_argument(
        "-k",
        type=parse_n_components,
        default=0.85,
        metavar="N",
        help="components to keep: a count, a cumulative explained variance ratio, kaiser or all "
        "(default: 0.85)",
    )
    add_choice(group, "--scale", SCALES, "zscore", "how variables are standardized")
    add_choice(group, "--missing", MISSING_POLICIES, "raise", "how missing values are handled")
    add_choice(group, "--sign", SIGNS, "sum", "the rule for each component's sign")
    add_choice(group, "--method", METHODS, "auto", "the decomposition")
    return group


def add_choice(
    group: Any, flag: str, choices: Iterable[str], default: str | None, description: str
) -> None:
    """Add an option whose choices are listed in its description, which keeps the help narrow."""
    suffix = "" if default is None else f" (default: {default})"
    text = f"{description}: {', '.join(choices)}{suffix}"
    group.add_argument(flag, choices=choices, default=default, metavar="NAME", help=text)


def add_reading_options(parser: argparse.ArgumentParser) -> None:
    description = "The layout is detected. Use these where it is ambiguous."
    add = parser.add_argument_group("reading files", description).add_argument
    rows: dict[str, Any] = {
        "type": parse_rows,
        "action": "extend",
        "default": [],
        "metavar": "ROWS",
    }
    add("--sheet", metavar="NAME", help="the sheet of a workbook, or the matrix of a mat file")
    add("--transpose", action="store_true", help="samples are in columns and variables in rows")
    add("--header", type=int, metavar="N", help="the row of column names, or 0 for none")
    add("--skip", **rows, help="rows to exclude, by number or label, such as 2,50-52,Total")
    add("--keep", **rows, help="rows that are samples although they look like summaries or notes")
    add(
        "--na-values",
        type=parse_list,
        action="extend",
        default=[],
        metavar="A,B",
        help="further missing-value markers; write a negative one as --na-values=-999",
    )
    add("--encoding", metavar="NAME", help="the text encoding, such as utf-8, gb18030 or cp1252")
    add("--delimiter", metavar="CHAR", help=f"one character, or one of {', '.join(DELIMITERS)}")
    add("--decimal", choices=[".", ","], metavar="CHAR", help="the decimal separator: . or ,")


def add_device_option(group: Any) -> None:
    description = "where to compute; auto uses a GPU if that is faster"
    add_choice(group, "--device", ["auto", "cpu", "cuda"], "auto", description)


def make_sheets(paths: list[Path], options: argparse.Namespace) -> list[Sheet]:
    make_sheet = partial(
        Sheet,
        name=options.sheet,
        encoding=options.encoding,
        delimiter=options.delimiter,
        decimal=options.decimal,
        header=options.header,
        skip=options.skip,
        keep=options.keep,
        na_values=options.na_values,
        transpose=options.transpose,
    )
    return [make_sheet(path) for path in paths]


def get_device(options: argparse.Namespace) -> Device:
    return None if options.device == "cpu" else options.device


def get_fit_options(options: argparse.Namespace) -> FitOptions:
    return FitOptions(
        columns=options.columns,
        flip=options.flip,
        sample_weight=options.weight,
        scale=options.scale,
        sign=options.sign,
        missing=options.missing,
        method=options.method,
        progress=True,
    )


def make_translator(options: argparse.Namespace, language: Language = "en") -> Translator:
    """Return a translator whose texts name the command's flags."""
    return Translator(language, partial(replace_arguments_with_flags, flags=options.flags))


def print_notes(notes: Iterable[Message], translate: Translator) -> None:
    for text in translate.format_all(notes):
        print(escape_control_characters(text), file=sys.stderr)


def parse_list(text: str) -> list[str]:
    """Split at commas. An item that contains one goes in double quotes, as in a CSV file."""
    try:
        return [item.strip() for item in next(csv.reader([text], skipinitialspace=True))]
    except csv.Error:
        raise argparse.ArgumentTypeError(f"expected a comma-separated list; got {text!r}") from None


def parse_columns(text: str) -> list[CommandLineColumn]:
    """Parse a column list. Full-width commas are split later, once the header is known."""
    return [CommandLineColumn(name) for name in parse_list(text)]


def parse_words(text: str) -> list[str]:
    """Split at ordinary and full-width commas."""
    return parse_list(text.replace("\N{FULLWIDTH COMMA}", ","))


def parse_rows(text: str) -> list[int | str]:
    """Parse row numbers, inclusive ranges of them, and row labels."""
    rows: list[int | str] = []
    for word in parse_words(text):
        if (match := ROW_RANGE_PATTERN.fullmatch(word)) is None:
            rows.append(word)
            continue
        first, last = int(match["first"]), int(match["last"] or match["first"])
        if not 0 <= last - first < MAX_ROW_RANGE:
            raise argparse.ArgumentTypeError(
                f"a range must be ascending, with at most {MAX_ROW_RANGE:,} rows; got {word!r}"
            )
        rows += range(first, last + 1)
    return rows


def parse_n_components(text: str) -> int | float | str:
    for number_type in int, float:
        with suppress(ValueError):
            return number_type(text)
    return text
