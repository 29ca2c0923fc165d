"""Analyze one dataset, from descriptive statistics to a ranking, and write its report."""

import argparse
import json
from dataclasses import replace
from pathlib import Path

from xpca._analysis import ROTATIONS
from xpca._cli import options as shared
from xpca._core.composite import CONVENTIONS
from xpca._lib.i18n import LANGUAGES, make_message


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s FILE [options]"
    file_help = "a CSV or other text file, or an xlsx, xls, ods, npy, mat, Parquet or Arrow file"
    parser.add_argument("file", type=Path, metavar="FILE", help=file_help)
    shared.add_selection_options(parser)

    add = parser.add_argument_group("panels and groups").add_argument
    add("--rank-by", metavar="C", help="fit all rows, and rank within each value of C (a year)")
    add("--group", metavar="C", help="color the plots by C, with 95%% ellipses and group means")

    group = shared.add_model_options(parser)
    description = "the formula of the composite score"
    shared.add_choice(group, "--convention", CONVENTIONS, None, description)
    group.add_argument(
        "--reverse-components",
        type=shared.parse_words,
        action="extend",
        default=[],
        metavar="N,N",
        help="components to negate, counted from 1; RC2 is the second rotated component",
    )
    _add_further_steps(parser)
    _add_output_options(parser)
    shared.add_reading_options(parser)


def _add_further_steps(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("further steps").add_argument
    add(
        "--screen",
        nargs="?",
        type=float,
        const=True,
        default=False,
        metavar="T",
        help="first remove redundant variables, until the smallest eigenvalue is T times the mean "
        "(default T: 0.7)",
    )
    add(
        "--rotate",
        nargs="?",
        const="varimax",
        choices=ROTATIONS,
        metavar="NAME",
        help=f"add a rotation: {', '.join(ROTATIONS)} (default NAME: varimax)",
    )
    add("--intervals", action="store_true", help="add bootstrap intervals for ranks and weights")
    add("--clusters", type=int, metavar="N", help="add N k-means clusters of the scores")
    add("--target", metavar="C", help="regress column C on the components")
    add("--seed", type=int, default=0, metavar="N", help="the random seed (default: 0)")


def _add_output_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("output", "A file replaces only an earlier output of xpca.")
    add = group.add_argument
    report_help = "write a report, as .html or .xlsx; may be repeated"
    add("--report", type=Path, action="append", default=[], metavar="FILE", help=report_help)
    add("--scores", type=Path, metavar="FILE", help="write every row's scores and rank, as .csv")
    add("--figures", type=Path, metavar="DIRECTORY", help="write each figure as PNG and SVG")
    add(
        "--plot-components",
        type=_parse_numbers,
        default=(1, 2),
        metavar="N,N",
        help="the two components to plot, counted from 1 (default: 1,2)",
    )
    add("--no-plot-labels", action="store_true", help="do not label the rows in the plots")
    add("--json", action="store_true", help="print one JSON object instead of tables")
    shared.add_choice(group, "--lang", LANGUAGES, "en", "the language of the report")


def _parse_numbers(text: str) -> tuple[int, ...]:
    try:
        return tuple(int(word) for word in shared.parse_words(text))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected numbers, such as 1,3; got {text!r}") from None


def run(options: argparse.Namespace) -> str:
    from xpca._report.analysis import analyze
    from xpca._report.formats.text import render_text
    from xpca._report.sections import build_sections

    outputs = _check_outputs(options)
    (sheet,) = shared.make_sheets([options.file], options)
    analysis = analyze(
        sheet,
        options.k,
        label=options.label,
        exclude=options.exclude,
        group=options.group,
        rank_by=options.rank_by,
        screen=options.screen,
        reverse_components=options.reverse_components,
        rotation=options.rotate,
        intervals=options.intervals,
        clusters=options.clusters,
        target=options.target,
        convention=options.convention,
        plot_components=options.plot_components,
        plot_labels=not options.no_plot_labels,
        lang=options.lang,
        seed=options.seed,
        **shared.get_fit_options(options),
    )
    translate = shared.make_translator(options, options.lang)
    analysis = replace(analysis, _translate=translate)
    notes = list(analysis._results.notes)
    if options.figures is not None:  # First, since these paths could not be checked earlier.
        paths = analysis.save_figures(options.figures)
        notes.append(make_message("Wrote {:,} image files to {}.", len(paths), options.figures))
    for path in outputs:
        analysis.save(path)
        notes.append(make_message("Wrote {}.", path))
    shared.print_notes(notes, translate)
    if options.json:
        return json.dumps(analysis.to_dict(), allow_nan=False)
    sections = build_sections(analysis._results, translate)
    return render_text((section for section in sections if section.name != "data"), translate)


def _check_outputs(options: argparse.Namespace) -> list[Path]:
    """Check the output paths before any data is read, and return those of single files."""
    from xpca._data.files.discovery import list_files
    from xpca._report.formats.images import check_figure_directory
    from xpca._report.formats.registry import check_report_path

    outputs: list[Path] = list(options.report)
    if options.scores is not None:
        if options.scores.suffix.lower() != ".csv":
            raise ValueError(f"--scores must end in .csv; got {options.scores}.")
        outputs.append(options.scores)
    for path in outputs:
        check_report_path(path, list_files(options.file))
    if options.figures is not None:
        check_figure_directory(options.figures)
    return outputs
