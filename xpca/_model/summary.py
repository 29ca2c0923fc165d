"""The text, HTML and dataframe representations of a model."""

import numpy as np

from xpca._backends.devices import device_context
from xpca._lib.array import map_arrays, to_host
from xpca._lib.tables import DisplayLimits, DisplayTable, render_html, render_text
from xpca._model.state import ModelState, get_component_names

LIMITS = DisplayLimits(max_rows=20, max_columns=8)
GROUP_COMPONENT_COUNT = 4  # components that are shown for each group


def format_shape(row_count: float, variable_count: int) -> str:
    """Describe the size of a dataset. `row_count` can be a fractional total weight."""
    return f"{round(row_count, 2):,} rows x {variable_count:,} variables"


def build_eigenvalue_table(state: ModelState) -> DisplayTable:
    """Return each component's eigenvalue and explained variance ratio, and whether it is kept."""
    _check_not_batched(state)
    with device_context(state.output_array):
        rates = state.spectrum.rates
        arrays = {
            "eigenvalue": state.spectrum.values,
            "contribution_rate": rates,
            "cumulative_rate": state.xp.cumulative_sum(rates),
        }
        columns = {name: to_host(state.export_result(array)) for name, array in arrays.items()}
    count = rates.shape[0]
    columns["kept"] = np.arange(count) < state.component_count
    return DisplayTable(
        title="", label_header="component", row_labels=get_component_names(count), columns=columns
    )


def build_loading_table(state: ModelState) -> DisplayTable:
    """Return the loadings, with a row for each variable."""
    _check_not_batched(state)
    with device_context(state.output_array):
        loadings = to_host(state.export_result(state.loadings))
    return DisplayTable(
        title="Loadings",
        label_header="variable",
        row_labels=list(state.solution.columns.labels),
        columns=dict(zip(get_component_names(len(loadings)), loadings, strict=True)),
    )


def format_model_text(state: ModelState) -> str:
    """Return the ``repr`` of a model whose arrays have concrete values."""
    if not state.batch_shape:
        return render_text([_format_title(state)], [_build_printed_eigenvalues(state)], LIMITS)
    with device_context(state.output_array):
        valid = to_host(state.solution.valid)
    if state.groups is not None:
        title = (
            f"PCA of {len(valid):,} groups, {valid.sum():,} valid, "
            "with explained variance ratios (contribution rates)"
        )
        table = _build_group_table(state, valid)
        notes = table._replace(row_labels=range(len(valid))).describe_omitted(LIMITS)
        return "\n".join([title, table.to_text(LIMITS), *notes])
    shape = format_shape(state.statistics.row_count, state.variable_count)
    return (
        f"PCA of a batch {valid.shape} of matrices, each {shape}; {valid.sum():,} valid. "
        "Print model[i] for one of them."
    )


def format_model_html(state: ModelState) -> str:
    """Return the notebook representation of a model that is not batched."""
    tables = [
        _build_printed_eigenvalues(state)._replace(title="Eigenvalues"),
        build_loading_table(state),
    ]
    return render_html([_format_title(state)], tables, LIMITS)


def _check_not_batched(state: ModelState) -> None:
    if state.batch_shape:
        raise ValueError(
            f"A batched model (batch shape {state.batch_shape}) has no single table. "
            "Select one batch element with model[i]."
        )


def _format_title(state: ModelState) -> str:
    with device_context(state.output_array):
        shape = format_shape(state.statistics.n_samples, state.variable_count)
    return f"PCA of {shape}, keeping {state.component_count} of {state.statistics.rank} components"


def _build_printed_eigenvalues(state: ModelState) -> DisplayTable:
    table = build_eigenvalue_table(state)
    columns = {name.removesuffix("_rate"): values for name, values in table.columns.items()}
    return table._replace(columns=columns, percent_columns=("contribution", "cumulative"))


def _build_group_table(state: ModelState, valid: np.ndarray) -> DisplayTable:
    """Return a row for each of the first groups."""
    assert state.groups is not None
    shown = range(min(len(valid), LIMITS.max_rows))
    with device_context(state.output_array):
        row_counts = np.broadcast_to(map_arrays(state.statistics.n_samples, to_host), valid.shape)
        kept_counts = np.broadcast_to(map_arrays(state.selected.counts, to_host), valid.shape)
        rates = to_host(state.spectrum.rates[: len(shown), ...])[:, :GROUP_COMPONENT_COUNT]
    columns = {
        "rows": [f"{round(row_counts[index].item(), 2):,.10g}" for index in shown],
        "kept": [str(kept_counts[index]) if valid[index] else "invalid" for index in shown],
    }
    for name, column in zip(get_component_names(rates.shape[1]), rates.T, strict=True):
        columns[name] = [f"{column[index]:.2%}" if valid[index] else "" for index in shown]
    labels = [state.groups.format_key(index) for index in shown]
    return DisplayTable(title="", label_header="group", row_labels=labels, columns=columns)
