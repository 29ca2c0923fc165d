"""Remove summary rows from the blocks of a file, and refuse rows that cannot be interpreted.

A block with no unparsable value and no summary label passes unchanged. Any other block needs the
result of an audit: one further pass over the whole file, made at most once.
"""

import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from itertools import islice
from typing import NamedTuple

import numpy as np

from xpca._core.value_checks import format_labels
from xpca._data.files.base import File, ReadPlan, RowBlock, format_row_ranges
from xpca._data.files.spreadsheet.cells import parse_any_format
from xpca._data.files.spreadsheet.failures import MAX_FAILURE_COUNT, LabeledFailure
from xpca._data.files.spreadsheet.summaries import Candidate, SummaryVerifier, find_summary_labels
from xpca._lib.i18n import make_message

PROBE_ROW_COUNT = 2000
TAIL_ROW_COUNT = 4  # last rows that are tested for an unlabeled summary
MAX_LISTED_ROWS = 5


class Audit(NamedTuple):
    excluded: frozenset[int]  # row numbers
    unverified: Mapping[int, Candidate]
    failures: list[LabeledFailure]


class RowScreen:
    def __init__(self, file: File, plan: ReadPlan, screened_labels: tuple[str, ...]) -> None:
        """`screened_labels` are those of `plan.labels` that can name a summary."""
        self.file, self.plan, sheet = file, plan, file.sheet
        self._indices = [plan.labels.index(name) for name in screened_labels]
        self._skipped_rows = [item for item in sheet.skip if not isinstance(item, str)]
        self._skipped_labels = {item for item in sheet.skip if isinstance(item, str)}
        self._kept_labels = {item for item in sheet.keep if isinstance(item, str)}
        self._extra_labels = [  # a label that equals its column name marks a repeated header
            self._skipped_labels | ({name} if file.is_spreadsheet and len(name) > 1 else set())
            for name in screened_labels
        ]
        self._indices += range(len(plan.labels), len(plan.labels) + len(plan.spare_indices))
        self._extra_labels += [self._skipped_labels for _ in plan.spare_indices]
        na_numbers = parse_any_format(list(sheet.na_values))
        self._na_numbers = na_numbers[~np.isnan(na_numbers)]
        self._lock, self._audit = threading.Lock(), list[Audit | Exception]()
        self._totals = None
        if plan.is_fitting and (file.is_spreadsheet or screened_labels):
            self._totals = _UnlabeledSummaryCheck()
        if self._skipped_rows:
            rows = format_row_ranges(self._skipped_rows)
            file.add_note(make_message("Skipped as requested: row {}.", rows))

    def screen_block(self, block: RowBlock) -> RowBlock | None:
        """Return the data rows of `block`, or None if the file has unparsable values."""
        block = self._apply_options(block)
        if block.failures or self._has_candidates(block):
            audit = self.run_audit()
            if audit.failures:
                return None
            if audit.unverified:
                raise self._make_summary_error(audit.unverified)
            if audit.excluded:
                block = block.select_rows(~np.isin(block.row_numbers, list(audit.excluded)))
        if self._totals:
            self._totals.add_block(block._replace(labels=block.labels[: len(self.plan.labels)]))
        return block

    def check_totals(self) -> None:
        """After the first complete pass, refuse a summary row that is not labeled as one."""
        totals, self._totals = self._totals, None
        for row_number, statistic in totals.find_summaries() if totals else ():
            key = self.file.get_row_key(row_number)
            if key not in self.file.sheet.keep:
                raise ValueError(
                    f"{self.file.path}: {self.file.row_unit} {row_number} is the {statistic} of "
                    f"the other rows. {self._describe_fix([key])}"
                )

    def _apply_options(self, block: RowBlock) -> RowBlock:
        if len(self._na_numbers):
            is_missing = np.isin(
                block.values, self._na_numbers.astype(np.result_type(block.values, 0.5))
            )
            block = block._replace(values=np.where(is_missing, np.nan, block.values))
        if self._skipped_rows and not self.file.is_spreadsheet:  # which never parses those rows
            failures = [
                each for each in block.failures if each.row_number not in self.file.sheet.skip
            ]
            block = block.select_rows(~np.isin(block.row_numbers, self._skipped_rows))
            block = block._replace(failures=failures)
        return block

    def _find_labels(self, block: RowBlock) -> dict[int, dict[str, Candidate]]:
        """Return the summary labels that occur in each label column."""
        labels = {}
        for index, extra_labels in zip(self._indices, self._extra_labels, strict=True):
            found = find_summary_labels(block.labels[index], extra_labels)
            if found := {key: found[key] for key in found.keys() - self._kept_labels}:
                labels[index] = found
        return labels

    def _find_candidates(self, block: RowBlock) -> dict[int, Candidate]:
        """Return the candidates by row index."""
        candidates: dict[int, Candidate] = {}
        for index, found in self._find_labels(block).items():
            for row, label in enumerate(block.get_label_list(index)):
                is_candidate = label in found and block.row_numbers[row] not in self.file.sheet.keep
                if is_candidate and (row not in candidates or candidates[row].is_common):
                    candidates[row] = found[label]
        return dict(sorted(candidates.items()))

    def _has_candidates(self, block: RowBlock) -> bool:
        labels = {label for found in self._find_labels(block).values() for label in found}
        if labels and len(block.values) > 2 * PROBE_ROW_COUNT:
            # Avoid an audit for a frequent category, such as the state code SD.
            probe = block.select_rows(np.arange(len(block.values)) < PROBE_ROW_COUNT)
            candidates, verifier = self._find_candidates(probe), SummaryVerifier()
            verifier.add_block(probe.values, probe.row_numbers, candidates)
            verified, _ = verifier.classify_candidates()
            counts = Counter(each.label for each in candidates.values() if each.is_common)
            categories = {label for label, count in counts.items() if count > 2}
            labels -= categories - {each.label for each in verified.values()} - self._skipped_labels
        return bool(labels)

    def run_audit(self) -> Audit:
        with self._lock:
            if not self._audit:
                try:
                    self._audit.append(self._audit_file())
                except (ValueError, TypeError, OSError) as error:
                    self._audit.append(error)
        if isinstance(self._audit[0], Exception):
            raise self._audit[0]
        return self._audit[0]

    def _audit_file(self) -> Audit:
        verifier, failures, skipped = SummaryVerifier(), list[LabeledFailure](), set[int]()
        with closing(self.file.iter_blocks(self.plan, 1)) as jobs:
            for job in jobs:
                block = self._apply_options(job.run())
                failures += self._label_failures(block)
                if len(failures) >= MAX_FAILURE_COUNT:
                    break
                candidates = self._find_candidates(block)
                for row, candidate in candidates.items():
                    if candidate.label in self._skipped_labels:
                        skipped.add(block.row_numbers[row])
                        candidates[row] = Candidate(candidate.label, "skipped")
                verifier.add_block(block.values, block.row_numbers, candidates)
        verified, unverified = verifier.classify_candidates()
        verified = {row: each for row, each in verified.items() if row not in skipped}
        unverified = {row: each for row, each in unverified.items() if row not in skipped}
        if not self.plan.is_fitting:  # such a row cannot affect the scores of the others
            unverified = {}
        self._note_excluded_rows(verified, skipped)
        excluded = frozenset({*verified, *skipped})
        not_data = excluded | {*unverified}
        return Audit(
            excluded, unverified, [each for each in failures if each.row_number not in not_data]
        )

    def _label_failures(self, block: RowBlock) -> list[LabeledFailure]:
        failures = list(islice(block.failures, MAX_FAILURE_COUNT))
        rows = {number: row for row, number in enumerate(block.row_numbers if failures else ())}
        names, labels = self.plan.columns.labels, block.labels[0] if self.plan.labels else None
        return [
            LabeledFailure(
                file=self.file,
                row_number=failure.row_number,
                label="" if labels is None else str(labels[rows[failure.row_number]]),
                column=str(names[failure.variable_index]),
                cell=failure.cell,
                is_missing=failure.cell in self.plan.parser.missing_markers,
            )
            for failure in failures
        ]

    def _note_excluded_rows(self, verified: Mapping[int, Candidate], skipped: set[int]) -> None:
        if skipped:
            rows = format_row_ranges(skipped)
            self.file.add_note(make_message("Skipped as requested: row {}.", rows))
        for label in dict.fromkeys(each.label for each in verified.values()):
            rows = format_row_ranges(row for row, each in verified.items() if each.label == label)
            note = make_message("Excluded as a summary of other rows: row {}, {!r}.", rows, label)
            self.file.add_note(note, is_warning=True)

    def _make_summary_error(self, unverified: Mapping[int, Candidate]) -> ValueError:
        labels = list(dict.fromkeys(each.label for each in unverified.values()))
        keys: Sequence[int | str] = labels
        if len(unverified) <= MAX_LISTED_ROWS:
            keys = list(map(self.file.get_row_key, unverified))
        return ValueError(
            f"{self.file.path}: {self.file.row_unit} {format_row_ranges(unverified)} is labeled "
            f"{format_labels(labels)}, like a summary or a header, but could not be verified "
            f"against the other rows. {self._describe_fix(keys)}"
        )

    def _describe_fix(self, keys: Sequence[int | str]) -> str:
        if not self.file.takes_options:
            return "Drop the row (rows count from 1), or `exclude` the column of that label."
        return f"Pass `skip={keys}` to exclude it, or `keep={keys}` if it is a sample."


class _UnlabeledSummaryCheck:
    """Detects a first or last row that is the sum of the others, or an unlabeled mean."""

    def __init__(self) -> None:
        self._sums: dict[int, np.ndarray] = {}  # by first row number, so that order is fixed
        self._counts: list[np.ndarray] = []
        self._edge_rows: dict[int, tuple[np.ndarray, bool]] = {}
        self._lock = threading.Lock()

    @np.errstate(all="ignore")
    def add_block(self, block: RowBlock) -> None:
        values, row_count = block.values, len(block.values)
        if not row_count:
            return
        sums, counts = values.sum(axis=0).astype(float), np.full(values.shape[1], row_count)
        if np.isnan(sums).any():
            sums, counts = np.nansum(values, axis=0), np.count_nonzero(values == values, axis=0)
        edge_rows = {}
        for row in {0, *range(max(row_count - TAIL_ROW_COUNT, 0), row_count)}:
            is_blank = bool(block.labels) and not any(str(each[row]) for each in block.labels)
            edge_rows[block.row_numbers[row]] = values[row].astype(float), is_blank
        with self._lock:
            self._sums[block.row_numbers[0]] = sums
            self._counts = [np.sum([*self._counts, counts], axis=0)]
            self._edge_rows |= edge_rows
            for row_number in sorted(self._edge_rows)[1:-TAIL_ROW_COUNT]:
                del self._edge_rows[row_number]

    @np.errstate(all="ignore")
    def find_summaries(self) -> list[tuple[int, str]]:
        if not self._sums:
            return []
        total = np.sum([self._sums[key] for key in sorted(self._sums)], axis=0)
        row_numbers, summaries = sorted(self._edge_rows), []
        for index, row_number in enumerate(row_numbers):
            row, is_blank = self._edge_rows[row_number]
            apart = [self._edge_rows[each][0] for each in row_numbers[index:]] if index else [row]
            sums = total - np.nansum(apart, axis=0)
            counts = self._counts[0] - np.count_nonzero(~np.isnan(apart), axis=0)
            is_significant = (np.abs(row) >= 10) | (row % 1 > 0)  # small counts match by chance
            sum_count = np.count_nonzero(np.isclose(row, sums, 5e-4, 0) & is_significant)
            if counts.max() >= 4 and sum_count >= max(2, len(row) / 3):
                summaries.append((row_number, "total"))
            elif counts.max() >= 4 and is_blank and np.isclose(row, sums / counts, 1e-2, 0).all():
                summaries.append((row_number, "mean"))
        return summaries
