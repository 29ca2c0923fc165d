"""Find what a reader should check before relying on a ranking. Each caution says what to do."""

import re
from collections.abc import Iterator

import numpy as np

from xpca._core.value_checks import format_labels
from xpca._data.files.spreadsheet.columns import SAMPLE_ROW_COUNT, is_time_column
from xpca._lib.array import is_sparse
from xpca._lib.i18n import Message, make_message
from xpca._model.model import get_state
from xpca._report.results import Results, rank_rows

MIN_RELATIVE_GAP = 0.02  # Eigenvalues that are closer count as tied.
MIN_SIGN_MARGIN = 0.05  # the fraction of an eigenvector's entries that must decide its sign
MIN_RELATIVE_WEIGHT = 1e-3  # A smaller negative weight is ignored.
MAX_CAUTIONS_PER_KIND = 3
YEAR_PATTERN = re.compile(r"(19|20)\d\d\s*年?")
INDICATOR_HEADER_PATTERN = re.compile(
    r"(indicator|variable|series)s?( name)?|指标(名称)?|变量", re.I
)


def find_cautions(results: Results) -> list[Message]:
    return [
        *_check_orientation(results),
        *_check_weights(results),
        *_check_components(results),
        *_check_adequacy(results),
        *_check_data(results),
    ]


def _check_orientation(results: Results) -> Iterator[Message]:
    if not results.is_transposed and _has_variables_in_rows(results):
        yield make_message(
            "The rows look like indicators and the columns like samples, so this report may rank "
            "the indicators. If so, read the file with `transpose=True`."
        )


def _has_variables_in_rows(results: Results) -> bool:
    """Check the label column's name, and whether magnitudes vary by row rather than by column."""
    if any(INDICATOR_HEADER_PATTERN.fullmatch(name) for name in results.label_columns):
        return True
    if is_sparse(results.table.values) or len(results.features) < 3:
        return False
    magnitudes = np.abs(_get_first_rows(results))
    magnitudes = magnitudes[(magnitudes > 0).all(axis=1)]
    if len(magnitudes) < 3:
        return False
    exponents = np.log10(magnitudes)
    row_means = exponents.mean(axis=1, keepdims=True)
    has_years_as_columns = all(YEAR_PATTERN.fullmatch(name) for name in results.features)
    # Indicators have different units. Samples of one indicator rarely span three decades.
    min_range = 2 if has_years_as_columns else 3
    return bool(
        np.ptp(row_means) > min_range and row_means.std() > 2 * (exponents - row_means).std()
    )


def _check_weights(results: Results) -> Iterator[Message]:
    # The effect of an increase by one standard deviation is comparable under every scaling.
    deviations = np.sqrt(get_state(results.model).spectrum.variances)
    effects = results.unrotated.variable_weights * deviations
    is_negative = effects < -MIN_RELATIVE_WEIGHT * np.abs(effects).max()
    names = [results.features[index] for index in np.flatnonzero(is_negative)]
    flipped = set(results.flipped)
    if unflipped := [name for name in names if name not in flipped]:
        yield make_message(
            "Negative weight for {}: a higher value lowers the composite score. If you use the "
            "ranking and lower is better (an inverse indicator), add the variable to `flip`.",
            format_labels(unflipped),
        )
    if declared := [name for name in names if name in flipped]:
        yield make_message(
            "Negative weight for {}, although it is in `flip`: a higher value raises the composite "
            "score. Check its direction, or keep fewer components with `n_components`.",
            format_labels(declared),
        )


def _check_components(results: Results) -> Iterator[Message]:
    """Report tied eigenvalues and unstable signs, but only where they can change a rank."""
    eigenvalues, count = results.model.eigenvalues, int(results.model.n_components)
    is_resolved = get_state(results.model).spectrum.is_resolved(count)
    tied = [
        index
        for index in range(min(count, len(eigenvalues) - 1))
        if is_resolved[index]
        and eigenvalues[index + 1] > (1 - MIN_RELATIVE_GAP) * eigenvalues[index]
    ]
    for index in tied[:MAX_CAUTIONS_PER_KIND]:
        if _compute_max_rank_shift(results, index):
            yield _describe_tie(eigenvalues, index, count)

    reversed_indices = results.options.reversals.unrotated
    unstable = [
        index
        for index in np.flatnonzero(_has_unstable_sign(results) & is_resolved).tolist()
        if index not in tied and index - 1 not in tied and index not in reversed_indices
    ]
    for index in unstable[:MAX_CAUTIONS_PER_KIND]:
        if shift := _compute_max_rank_shift(results, index):
            numbers = sorted(other + 1 for other in (*reversed_indices, index))
            yield make_message(
                "The sign of {} is unstable, because its positive and negative coefficients nearly "
                "cancel. The opposite sign changes unrotated ranks by up to {:,}. If a higher "
                "score on it should count as worse, use `reverse_components={}`.",
                make_message("PC{}", index + 1),
                shift,
                numbers,
            )


def _describe_tie(eigenvalues: np.ndarray, index: int, kept_count: int) -> Message:
    if index + 1 == kept_count:
        advice = make_message("Keep both, with `n_components={}`, or neither.", kept_count + 1)
    else:
        advice = make_message("Interpret them together, or use `rotation` to fix their directions.")
    return make_message(
        "{} and {} have nearly equal eigenvalues ({:.4g} and {:.4g}), so their directions and the "
        "unrotated ranking are unstable. {}",
        make_message("PC{}", index + 1),
        make_message("PC{}", index + 2),
        eigenvalues[index],
        eigenvalues[index + 1],
        advice,
    )


def _has_unstable_sign(results: Results) -> np.ndarray:
    """Test whether the sign rule's margin is small, or within its standard error: (k,)."""
    state = get_state(results.model)
    components, spectrum = state.components, state.spectrum
    if state.solution.sign == "max":
        return np.asarray(-components.min(axis=1) > (1 - MIN_SIGN_MARGIN) * components.max(axis=1))
    # To first order, the coefficient of eigenvector j in the estimate of eigenvector i has
    # variance λi λj / (n (λi - λj)²).
    sums = spectrum.vectors.sum(axis=1)
    kept, others = spectrum.values[: len(components), None], spectrum.values[: len(sums)]
    gaps = np.where(kept == others, np.inf, kept - others)
    variances = (kept / gaps * (others / gaps) * sums**2).sum(axis=1)
    standard_errors = np.sqrt(variances / float(results.model.n_samples))
    margins = np.maximum(standard_errors, MIN_SIGN_MARGIN * np.abs(components).sum(axis=1))
    return np.asarray(np.abs(components.sum(axis=1)) < margins)


def _compute_max_rank_shift(results: Results, index: int) -> int:
    """Return the largest change in any rank if the component at `index` is negated."""
    scoring = results.unrotated
    composite = scoring.composite - 2 * scoring.component_weights[index] * scoring.scores[:, index]
    return int(np.abs(rank_rows(composite, results.periods) - scoring.ranking).max())


def _check_adequacy(results: Results) -> Iterator[Message]:
    if results.adequacy is None:
        return
    if results.adequacy.kmo < 0.5 - 1e-9:  # Two variables always give 0.5, up to rounding.
        yield make_message(
            "KMO is {:.3f}, below 0.5, so the variables share little variance. Remove those with "
            "the lowest KMO, using `exclude`.",
            float(results.adequacy.kmo),
        )
    if results.adequacy.p_value > 0.05:
        yield make_message(
            "Bartlett's test finds no significant correlation between the variables (p = {:.3f}). "
            "Add more rows, or report the variables separately.",
            float(results.adequacy.p_value),
        )


def _check_data(results: Results) -> Iterator[Message]:
    is_constant = ~get_state(results.model).statistics.varies
    if constant := [results.features[index] for index in np.flatnonzero(is_constant)]:
        yield make_message(
            "Constant variables have zero weight: {}. Remove them with `exclude`.",
            format_labels(constant),
        )
    if unranked_count := np.count_nonzero(results.unrotated.ranking == 0):
        yield make_message(
            "Rows with missing values, and therefore no rank: {:,}. Complete them, or impute "
            "missing variables with `missing='em'`.",
            unranked_count,
        )
    if results.periods is None and len(results.key_names) > 1:
        for name in results.key_names:
            if is_time_column(name, results.label_columns[name][:SAMPLE_ROW_COUNT]):
                yield make_message(
                    "Rows of different periods are ranked together. To rank within each period, "
                    "use `rank_by={!r}`.",
                    name,
                )
    if is_sparse(results.table.values):
        return
    for name, values in zip(results.features, _get_first_rows(results).T, strict=True):
        if is_time_column(name, [f"{value:.10g}" for value in values[:5]]):
            yield make_message(
                "{!r} holds years or dates, but is analyzed as a variable. If it is not one, use "
                "`exclude={!r}`.",
                name,
                name,
            )


def _get_first_rows(results: Results) -> np.ndarray:
    table = results.table
    return np.asarray(table.select_columns(table.values[:SAMPLE_ROW_COUNT]), dtype=float)
