"""One fit for each window of consecutive rows."""

import math
from numbers import Real
from typing import Literal, Unpack

import numpy as np

from xpca._analysis.common.options import (
    make_analysis_config,
    require_covariance_method,
    validate_integer,
)
from xpca._analysis.common.rows import get_effective_weights, load_rows, open_dense_context
from xpca._analysis.common.subset_fitter import SubsetFitter
from xpca._analysis.rolling.compact import fit_compact, requires_compact_result
from xpca._analysis.rolling.windows import (
    Windows,
    compute_window_moments,
    describe_subsets,
    normalize_decay,
)
from xpca._core.columns import ColumnKeys
from xpca._core.components.count import NComponents, validate_n_components
from xpca._core.components.sign import CONTINUOUS, orient_continuously
from xpca._core.eigen import Solver
from xpca._core.scaling import Scale, is_uncentered
from xpca._data.group_keys import GroupKeys, factorize_keys
from xpca._data.table import Table
from xpca._fit.options import DataLike, MomentsOptions
from xpca._lib.array import get_namespace, get_widest_float
from xpca._lib.progress import ProgressCallback, open_progress
from xpca._lib.validation import validate_choice
from xpca._model.model import Model, build_model
from xpca._model.state import ModelState
from xpca._model.state_operations import complete_eigenvectors

# Below this half-life, the effective sample size of a window is less than 2.
MIN_HALFLIFE = 1 / math.log2(3)
# By float width: the age, in half-lives, beyond which a weight is too close to underflow.
MAX_HALFLIVES = {64: 900, 32: 100}


class RollingOptions(MomentsOptions, total=False):
    """The options of `fit`, with one more choice for `sign`."""

    scale: Scale
    flip: ColumnKeys | None
    sign: Literal["sum", "max", "continuous"]
    method: Literal["auto", "covariance"]
    solver: Solver


def rolling(
    data: DataLike,
    window: int,
    step: int = 1,
    *,
    n_components: NComponents = 0.85,
    halflife: float | None = None,
    **options: Unpack[RollingOptions],
) -> Model:
    """Fit each window of consecutive rows, and return one batched model.

    Parameters
    ----------
    data : array of shape (n_samples, n_features), dataframe, chunks or path
        Dense rows, which are loaded into memory.
    window : int
        The number of rows in each window.
    step : int, default 1
        The number of rows between the starts of consecutive windows.
    n_components : float, int, "kaiser" or "all", default 0.85
        As in `fit`, for each window.
    halflife : float, optional
        The number of rows over which the weight of a row halves, counting back from the last row
        of its window. The weights are normalized like the `aweights` of `numpy.cov`.
    **options
        Passed to `fit`. In addition, ``sign="continuous"`` orients each component to agree with
        the previous window.

    Returns
    -------
    Model
        Batch element i is the window that starts at row ``i * step``. Its key in `Model.groups`
        is the label or index of its last row. A window with invalid data has NaN results and
        ``valid=False``.

    Notes
    -----
    A large result, of many windows and many variables, stores only the selected components.
    Its `moments` are None, and `Model.select` cannot increase the number of components.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(100, 4))
    >>> models = xpca.rolling(X, 60, 20, n_components=2, halflife=30)
    >>> models.groups.tolist(), models.components.shape
    ([59, 79, 99], (3, 2, 4))
    """
    window = validate_integer("window", window, minimum=2)
    step = validate_integer("step", step, minimum=1)
    _validate_halflife(halflife)
    sign = options.get("sign", "sum")
    validate_choice("sign", sign, ("sum", "max", CONTINUOUS))
    fit_options = {**options, "sign": "sum" if sign == CONTINUOUS else sign}
    config = make_analysis_config("rolling", fit_options, n_components)
    require_covariance_method("rolling", config)

    table, config = load_rows("rolling", data, config)
    row_count = table.values.shape[0]
    if window > row_count:
        raise ValueError(f"`window` must be between 2 and n_samples={row_count:,}; got {window:,}.")
    if table.missing != "pairwise":
        # Without centering, the rank can equal the row count.
        rank_rows = window + 1 if is_uncentered(config.scale) else window
        validate_n_components(n_components, rank_rows, len(table.columns.indices))

    with open_dense_context("rolling", table, config), open_progress(config.progress) as progress:
        fitter = SubsetFitter(table, config)
        windows = _make_windows(fitter.table, window, min(step, row_count), halflife)
        keys = _get_window_keys(table, windows.starts + windows.length - 1)
        state = _fit_windows(fitter, windows, keys, progress)
        return build_model(_orient_continuously(state) if sign == CONTINUOUS else state)


def _validate_halflife(halflife: object) -> None:
    if halflife is None:
        return
    if isinstance(halflife, bool) or not isinstance(halflife, Real):
        raise TypeError(f"`halflife` must be a number of rows; got {halflife!r}.")
    if not MIN_HALFLIFE < float(halflife) < math.inf:
        raise ValueError(
            f"`halflife` must be finite and greater than {MIN_HALFLIFE:.3f} rows, for an effective "
            f"sample size of at least 2; got {halflife!r}."
        )


def _make_windows(table: Table, length: int, step: int, halflife: float | None) -> Windows:
    starts = np.arange(0, table.values.shape[0] - length + 1, step)
    if halflife is None:
        return Windows(starts, length=length, step=step)
    bits = get_namespace(table.values).finfo(get_widest_float(table.values)).bits
    weighted_length = math.ceil(min(length, MAX_HALFLIVES[bits] * float(halflife)))
    return Windows(
        starts=starts + (length - weighted_length),
        length=weighted_length,
        step=step,
        decay=0.5 ** (1 / float(halflife)),
    )


def _fit_windows(
    fitter: SubsetFitter, windows: Windows, keys: GroupKeys, progress: ProgressCallback
) -> ModelState:
    row_weights = get_effective_weights(fitter.table, fitter.config.backend)
    windows = normalize_decay(windows, row_weights)
    row_counts = sample_sizes = windows.sum_rows(row_weights > 0)
    if fitter.table.weights is not None:
        # Capping each weight keeps a huge one from degrading the running sum.
        total_weights = windows.sum_rows(np.minimum(row_weights, windows.length))
        sample_sizes = np.minimum(row_counts, total_weights.round(6))
    subsets = describe_subsets(fitter.table, windows, sample_sizes)

    window_count = len(windows.starts)
    if requires_compact_result(fitter, window_count):
        state = fit_compact(fitter, windows, sample_sizes, int(row_counts.max()), progress)
    else:
        byte_count = fitter.estimate_working_bytes(window_count)
        fitter.check_memory(byte_count, f"{window_count:,} windows", "Increase `step`.")
        state = fitter.fit_moments(compute_window_moments(fitter, windows, progress), subsets)
    return fitter.finalize_state(state, subsets, keys, "window")


def _get_window_keys(table: Table, last_rows: np.ndarray) -> GroupKeys:
    """Return the labels of `last_rows` if they are unique, and otherwise their indices."""
    labels = table.row_labels[-1] if table.row_labels else None
    if labels is not None and getattr(labels, "nlevels", 1) == 1:
        values = (
            [labels[row] for row in last_rows] if isinstance(labels, list) else labels[last_rows]
        )
        try:
            keys, codes = factorize_keys([values], len(last_rows), table.locate_row, drop=True)
        except TypeError:  # The labels have mixed types.
            return GroupKeys([last_rows])
        if len(keys) == len(last_rows):
            return keys[codes]
    return GroupKeys([last_rows])


def _orient_continuously(state: ModelState) -> ModelState:
    solution = complete_eigenvectors(state.solution)  # They cannot be oriented after indexing.
    vectors = orient_continuously(solution.spectrum.vectors, solution.valid, state.dtype)
    spectrum = state.spectrum._replace(vectors=vectors)
    return state.replace_solution(solution._replace(spectrum=spectrum, sign=CONTINUOUS))
