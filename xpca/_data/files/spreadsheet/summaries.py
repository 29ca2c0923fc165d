"""Find rows that are labeled as summaries, and verify them against the other rows."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from xpca._data.files.base import import_pyarrow
from xpca._data.files.spreadsheet.columns import MAX_LABEL_LENGTH

# These patterns are also valid for RE2, with which Arrow filters long columns.
SPACE, COLON = "[ \N{IDEOGRAPHIC SPACE}]*", "[:\N{FULLWIDTH COLON}]"
KIND_PATTERNS = {
    "total": r"(.*[ ,:/-])?((sub|grand)?totals?|totale|sum(me)?|(ins)?gesamt)|totals?\W.*|overall"
    rf"|all( .*)?|world|.*[合总總小共]{SPACE}[计計]|[总求]和|汇总|全{SPACE}[国國省市区县]|합계",
    "mean": rf"(.*[ ,:/-])?(average|avg\.?|mean( value)?|moyenne|mittelwert)"
    rf"|.*(平{SPACE}均.?.?|均值)|평균",
    "maximum": r"max(imum|\.)?|最大[值値]?",
    "minimum": r"min(imum|\.)?|最小[值値]?",
    "deviation": r"(st(d|andard)?\W*)dev(iation|\.)?|std\.?|s\.?d\.?|标准差|標準偏?差",
    "variance": r"var(iance)?|方差",
    "error": r"(std|standard)\W*err(or|\.)?|s\.?e\.?m?\.?|标准误",
    "count": r"count|n|样本[数量]",
    "range": r"range|极差",
    # These are verified only by an adjacent summary.
    "other": r"median|(25|50|75)%|iqr|cv|skewness|kurtosis|中位数|中央値|变异系数",
    "annotation": rf"(指标)?(方向|属性)|权重|(sources?|notes?){COLON}",  # never verified
}
SUFFIX = f"(?:{SPACE}[(\N{FULLWIDTH LEFT PARENTHESIS}].*)?{COLON}?"  # a unit or a colon
KINDS = "|".join(f"(?P<{kind}>{pattern})" for kind, pattern in KIND_PATTERNS.items())
SUMMARY_LABEL = re.compile(f"(?:{KINDS}){SUFFIX}", re.I)
# These are also names, codes and categories. They are summaries only if the values confirm it.
COMMON_LABELS = {"max", "min", "sd", "se", "sem", "n", "count", "var", "range", "all", "world"}
COMMON_LABELS |= {"25%", "50%", "75%", "cv"}
# Relative tolerances. Sums and means are often computed before the rows were rounded.
TOLERANCES = {"total": 1e-3, "mean": 1e-2}
DEFAULT_TOLERANCE = 1e-6
MIN_MATCH_SHARE = 0.5  # of the values in a row
MIN_JOINED_ROWS = 2**14  # from here, searching joined labels saves more than compiling costs


class Candidate(NamedTuple):
    """A row whose label names a summary."""

    label: str
    kind: str

    @property
    def is_common(self) -> bool:
        label = self.label.strip().lower()
        return self.kind != "skipped" and (label in COMMON_LABELS or label.startswith("all "))


def is_summary_label(cell: object) -> bool:
    if not isinstance(cell, str) or len(cell) > MAX_LABEL_LENGTH:
        return False
    return bool(SUMMARY_LABEL.fullmatch(cell.strip()))


def find_summary_labels(column: Any, extra_labels: Collection[str]) -> dict[str, Candidate]:
    """Return the labels that name a summary or are `extra_labels`, in a list or an Arrow array."""
    found = {}
    for label in _get_distinct_labels(column, extra_labels):
        if is_summary_label(label) and (match := SUMMARY_LABEL.fullmatch(label.strip())):
            found[label] = Candidate(label, next(filter(match.group, KIND_PATTERNS)))
        elif label in extra_labels:
            found[label] = Candidate(label, "annotation")
    return found


def _get_distinct_labels(column: Any, extra: Collection[str]) -> set[str]:
    """Return a superset of the labels in `column` that name a summary or are in `extra`."""
    if isinstance(column, list):
        return {label for label in column if isinstance(label, str)}
    if "string" not in str(column.type):
        return set()
    compute = import_pyarrow("pyarrow.compute")
    column = column if str(column.type).endswith("string") else column.cast("large_string")
    alternatives = [SUMMARY_LABEL.pattern, *(rf"\Q{label}\E" for label in extra)]
    pattern = f"^ *(?:{'|'.join(alternatives)}) *$"
    if len(column) >= MIN_JOINED_ROWS and not _has_matching_line(column, pattern):
        return set()
    matches = compute.match_substring_regex(column, pattern, ignore_case=True)
    return set(column.filter(matches).unique().to_pylist())


def _has_matching_line(column: Any, pattern: str) -> bool:
    """Search the labels as the lines of one string, which saves a call of RE2 for each row."""
    pyarrow, compute = import_pyarrow(), import_pyarrow("pyarrow.compute")
    labels = pyarrow.chunked_array(column if hasattr(column, "chunks") else [column])
    labels = labels.drop_null().cast("large_string").combine_chunks()
    lists = pyarrow.LargeListArray.from_arrays([0, len(labels)], labels)
    text = compute.binary_join(lists, pyarrow.scalar("\n", "large_string"))
    return bool(compute.match_substring_regex(text, f"(?m){pattern}", ignore_case=True)[0].as_py())


class RunStatistics(NamedTuple):
    """Statistics of consecutive runs of rows, ignoring NaN. Each has shape (n_runs, n_columns)."""

    counts: np.ndarray
    sums: np.ndarray  # of the values minus a shift that all runs share
    squares: np.ndarray  # likewise
    minimum: np.ndarray
    maximum: np.ndarray

    @classmethod
    def from_rows(cls, values: np.ndarray, shift: np.ndarray) -> "RunStatistics":
        is_present = ~np.isnan(values)
        shifted = np.where(is_present, values - shift, 0)
        return cls(is_present.astype(float), shifted, shifted**2, values, values)

    def merge_runs(self, starts: Sequence[int] | np.ndarray) -> "RunStatistics":
        return RunStatistics(
            counts=np.add.reduceat(self.counts, starts),
            sums=np.add.reduceat(self.sums, starts),
            squares=np.add.reduceat(self.squares, starts),
            minimum=np.fmin.reduceat(self.minimum, starts),
            maximum=np.fmax.reduceat(self.maximum, starts),
        )

    def select_runs(self, indices: np.ndarray) -> "RunStatistics":
        return RunStatistics._make(field[indices] for field in self)

    def compute_summaries(self, kind: str, shift: np.ndarray) -> list[np.ndarray]:
        """Return the values that a summary of this `kind` can have."""
        is_defined = self.counts > 1  # a single row equals its own mean, minimum and maximum
        counts = np.where(is_defined, self.counts, np.nan)
        minimum = np.where(is_defined, self.minimum, np.nan)
        maximum = np.where(is_defined, self.maximum, np.nan)
        mean = self.sums / counts + shift
        scatter = np.maximum(self.squares - self.sums**2 / counts, 0)
        variances = [scatter / (counts - 1), scatter / counts]
        return {
            "total": [self.sums + self.counts * shift, mean],  # a total row averages the rates
            "mean": [mean],
            "maximum": [maximum],
            "minimum": [minimum],
            "deviation": list(map(np.sqrt, variances)),
            "variance": variances,
            "error": [np.sqrt(variances[0] / counts)],
            "count": [counts],
            "range": [maximum - minimum],
        }.get(kind, [])


class SummaryVerifier:
    """Collects the blocks of a file, and then decides which candidates are summaries.

    It keeps statistics for each candidate row, and for each run of rows between candidates.
    """

    def __init__(self) -> None:
        self.candidates: dict[int, Candidate] = {}  # by row number
        self._run_indices: list[int] = []  # of the candidates
        self._parts: list[RunStatistics] = []
        self._run_count = 0
        self._shift = np.empty(0)

    @np.errstate(all="ignore")
    def add_block(
        self, values: np.ndarray, row_numbers: Sequence[int], candidates: Mapping[int, Candidate]
    ) -> None:
        if not len(values):
            return
        values = values.astype(np.float64, copy=False)
        if not self._parts:
            self._shift = np.nan_to_num(np.fmin.reduce(values), posinf=0, neginf=0)
        starts = sorted({0, *candidates, *(index + 1 for index in candidates)} - {len(values)})
        self._parts.append(RunStatistics.from_rows(values, self._shift).merge_runs(starts))
        self._run_indices += (self._run_count + np.searchsorted(starts, list(candidates))).tolist()
        self._run_count += len(starts)
        self.candidates |= {int(row_numbers[index]): each for index, each in candidates.items()}

    @np.errstate(all="ignore")
    def classify_candidates(self) -> tuple[dict[int, Candidate], dict[int, Candidate]]:
        """Return the verified and the unverifiable summaries, by row number. Others are data."""
        if not self.candidates:
            return {}, {}
        runs = RunStatistics._make(map(np.concatenate, zip(*self._parts, strict=True)))
        candidates, indices = list(self.candidates.values()), np.array(self._run_indices)
        labels = [candidate.label for candidate in candidates]
        kinds = np.array([candidate.kind for candidate in candidates])
        is_common = np.array([candidate.is_common for candidate in candidates])

        groups = indices - np.arange(len(indices))  # of consecutive candidates
        is_trailing = groups == self._run_count - len(indices)

        # A common label is a summary if most of its rows match in every column. A total need
        # only match in half of them, since rates are not summed.
        shares = self._compute_match_shares(runs, indices, kinds)
        # Compare again with the isolated common labels, such as a sample named Max, as data.
        is_likely = is_trailing | np.isin(groups, groups[~is_common])
        retried = self._compute_match_shares(runs, indices[is_likely], kinds[is_likely])
        shares[is_likely] = np.maximum(shares[is_likely], retried)
        counts = Counter(labels)
        is_confirmed = shares >= np.where(kinds == "total", MIN_MATCH_SHARE, 1)
        confirmed = Counter(compress(labels, is_confirmed))
        is_summary = ~is_common | [2 * confirmed[label] >= counts[label] for label in labels]
        # In the last rows, a single Max, Min or SD must be verified.
        is_single = np.array([counts[label] == 1 for label in labels])
        is_summary |= is_trailing & is_single & np.isin(kinds, ["maximum", "minimum", "deviation"])
        is_summary |= (kinds == "other") & np.isin(groups, groups[is_summary])

        shares[is_summary] = self._compute_match_shares(
            runs, indices[is_summary], kinds[is_summary]
        )
        is_blank = ~runs.counts[indices].any(axis=1)
        is_verified = (
            is_summary & (kinds != "annotation") & ((shares >= MIN_MATCH_SHARE) | is_blank)
        )
        is_verified |= (kinds == "other") & np.isin(groups, groups[is_verified])
        verified, unverified = {}, {}
        for index, (row_number, candidate) in enumerate(self.candidates.items()):
            if is_verified[index]:
                verified[row_number] = candidate
            elif is_summary[index]:
                unverified[row_number] = candidate
        return verified, unverified

    def _compute_match_shares(
        self, runs: RunStatistics, indices: np.ndarray, kinds: np.ndarray
    ) -> np.ndarray:
        """Return the share of its values in which each of the rows `indices` is a summary.

        A row is compared with the data rows directly above it, those directly below, and all.
        """
        shares = np.zeros(len(indices))
        data_indices = np.setdiff1d(np.arange(self._run_count), indices)
        if not len(data_indices):
            return shares
        starts = np.flatnonzero(np.diff(data_indices, prepend=-2) > 1)
        segments = runs.select_runs(data_indices).merge_runs(starts)
        for kind in np.unique(kinds).tolist():
            is_selected = kinds == kind
            values = runs.minimum[indices[is_selected]]
            below = np.searchsorted(data_indices[starts], indices[is_selected])
            scopes = (
                segments.select_runs(np.maximum(below - 1, 0)),
                segments.select_runs(np.minimum(below, len(starts) - 1)),
                segments.merge_runs([0]),
            )
            rounding = _estimate_rounding_error(values)
            tolerance = TOLERANCES.get(kind, DEFAULT_TOLERANCE)
            for scope in scopes:
                is_match = np.zeros(values.shape, bool)
                for expected in scope.compute_summaries(kind, self._shift):
                    is_match |= np.isclose(values, expected, tolerance, rounding)
                share = is_match.sum(axis=1) / np.count_nonzero(~np.isnan(values), axis=1)
                shares[is_selected] = np.fmax(shares[is_selected], share)
        return shares


def _estimate_rounding_error(values: np.ndarray) -> np.ndarray:
    """Return half a unit in the last printed digit. Small integers would match by chance."""
    error = np.zeros(values.shape)
    for decimals in reversed(range(7)):
        error[np.isclose(values, values.round(decimals), 1e-7, 0)] = 0.501 * 10.0**-decimals
    return np.where(np.abs(values) < 20, np.minimum(error, 0.0501), error)
