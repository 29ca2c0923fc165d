"""Time xpca and its baselines on the CPU, and print a Markdown table.

Each result is also printed to standard error as it completes. For a sweep, the table contains only
the median and worst cases.
"""

import argparse
import sys

import jax

from benchmarks import analysis, arrays, chart, pipelines, sources
from benchmarks.harness import IS_QUICK, format_milliseconds, format_row, print_header, run_case
from benchmarks.sweeps import SWEEPS

SUITES = {
    "tall": arrays.TALL_CASES,
    "batched": arrays.BATCHED_CASES,
    "scores": arrays.SCORE_CASES,
    "sources": sources.STREAM_CASES,
    "shapes": sources.SHAPE_CASES,
    "pipelines": pipelines.CASES,
    "analysis": analysis.CASES,
    **SWEEPS,
}
TEXT_COLUMNS = ["Case", "Fastest baseline"]
NUMBER_COLUMNS = ["xpca, ms", "Baseline, ms", "Speedup", "scikit-learn, ms"]
LONG_CASE_SECONDS = 0.01  # a case is long if its fastest baseline takes at least this time


def select_distinct_cases(cases):
    """Keep the first case of each combination of function and string options."""
    selected = {}
    for case in cases:
        options = [value for value in (*case.args, *case.keywords.values()) if type(value) is str]
        selected.setdefault((case.func, *options), case)
    return selected.values()


def format_result(result, prefix=""):
    sklearn_seconds = result.baseline_seconds.get("scikit-learn")
    return format_row(
        prefix + result.name,
        result.fastest_baseline,
        format_milliseconds(result.seconds),
        format_milliseconds(result.fastest_baseline_seconds),
        f"{result.speedup:.2f}" if result.speedup < 0.95 else f"{result.speedup:.1f}",
        format_milliseconds(sklearn_seconds) if sklearn_seconds else "",
    )


def format_subheading(text):
    return format_row(text, *[""] * (len(TEXT_COLUMNS) + len(NUMBER_COLUMNS) - 1))


def run_suite(suite):
    timing_options = {"round_count": 2, "round_seconds": 0.03} if suite in SWEEPS else {}
    results = []
    for make_case in select_distinct_cases(SUITES[suite]) if IS_QUICK else SUITES[suite]:
        results.append(run_case(make_case(), **timing_options))
        print(format_result(results[-1]), file=sys.stderr, flush=True)
    return results


def format_suite(suite, results):
    if suite not in SWEEPS:
        return [format_subheading(f"**{suite}**"), *map(format_result, results)]
    results = sorted(results, key=lambda result: result.speedup)
    long = [result for result in results if result.fastest_baseline_seconds >= LONG_CASE_SECONDS]
    rows = [format_subheading(f"**sweep of {suite}**: {len(results)} cases, {len(long)} long")]
    if results[0] not in long:
        rows.append(format_result(results[0], "worst: "))
    if long:
        rows.append(format_result(long[0], "worst long: "))
        rows.append(format_result(long[(len(long) - 1) // 2], "median long: "))
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", choices=SUITES, help="default: all")
    parser.add_argument("--chart", metavar="PATH", help="also plot every case to this image file")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    results_by_suite = {suite: run_suite(suite) for suite in options.suites or SUITES}
    print_header(TEXT_COLUMNS, NUMBER_COLUMNS)
    for suite, results in results_by_suite.items():
        print(*format_suite(suite, results), sep="\n")
    if options.chart:
        chart.save_chart(results_by_suite, options.chart)


if __name__ == "__main__":
    main()
