"""Behavior that all analysis functions share."""

import dataclasses
import pickle
import sys
from functools import partial

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import xpca
from tests.analysis.cases import STATES_DATA
from tests.libraries import assert_close, make_dask_array, to_numpy
from tests.references import STATES, run_python

FRAME = pd.read_csv(STATES, index_col=0).rename(columns={"Area": "<b>面积\x1b"})
DATA_FUNCTIONS = {
    "adequacy": xpca.adequacy,
    "bootstrap": partial(xpca.bootstrap, n_resamples=50),
    "parallel_analysis": partial(xpca.parallel_analysis, n_simulations=50),
    "pcr": partial(xpca.pcr, y=STATES_DATA[:, 0] ** 2, n_components="cv"),
    "screen_variables": xpca.screen_variables,
    "fit_groups": partial(xpca.fit_groups, by=np.arange(50) % 2),
    "rolling": partial(xpca.rolling, window=20),
    "variance_inflation": xpca.variance_inflation,
}
MODEL_FUNCTIONS = {
    "rotate": lambda model, data: xpca.rotate(model, "promax"),
    "outliers": xpca.outliers,
    "quality": xpca.quality,
    "cluster": partial(xpca.cluster, n_clusters=3),
}
TABLE_NAMES = {
    "adequacy": ["variables"],
    "bootstrap": ["eigenvalues", "stability", "loadings", "weights", "ranks"],
    "parallel_analysis": ["eigenvalues"],
    "pcr": ["coefficients", "validation"],
    "screen_variables": ["dropped"],
    "rotate": ["loadings", "variances", "coefficients", "correlations"],
    "outliers": ["rows"],
    "quality": ["variable_cos2", "variable_contributions", "row_cos2", "row_contributions"],
    "cluster": ["clusters", "rows"],
}


def run_analysis(name, data, fitted_data):
    if name in DATA_FUNCTIONS:
        return DATA_FUNCTIONS[name](data)
    return MODEL_FUNCTIONS[name](xpca.fit(fitted_data), data)


@pytest.mark.parametrize("name", [*TABLE_NAMES, "fit_groups", "rolling"])
def test_results_are_frozen_and_picklable(name):
    result = run_analysis(name, FRAME, FRAME)
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.attribute = 1
    assert repr(pickle.loads(pickle.dumps(result))) == repr(result)


@pytest.mark.parametrize("name", TABLE_NAMES)
def test_tables_have_escaped_labels_and_convert_to_dataframes(name):
    result = run_analysis(name, FRAME, FRAME)
    expected_label = {"cluster": "Alaska", "parallel_analysis": "PC7"}.get(name, "面积")
    assert expected_label in repr(result)
    assert "\x1b" not in repr(result)
    assert "<b>面" not in result._repr_html_()
    for table in TABLE_NAMES[name]:
        assert len(result.table(table, "polars")) == len(result.table(table, "pandas")) > 0
    with pytest.raises(ValueError, match=f"one of '{TABLE_NAMES[name][0]}'"):
        result.table("unknown")


@pytest.mark.parametrize("name", DATA_FUNCTIONS)
def test_errors_name_the_invalid_argument(name):
    function = DATA_FUNCTIONS[name]
    with pytest.raises(TypeError, match=f"{name} has no option 'flips'"):
        function(STATES_DATA, flips=[1])
    with pytest.raises(ValueError, match=f"{name} takes one matrix"):
        function(np.stack([STATES_DATA, STATES_DATA]))
    with pytest.raises(ValueError, match="Did you mean 'Murder'"):
        function(FRAME, flip=["murder"])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {"solver": "unknown"}) for name in DATA_FUNCTIONS),
        ("adequacy", {"weight_type": "unknown"}),
        ("bootstrap", {"convention": "unknown"}),
        ("parallel_analysis", {"noise": "unknown"}),
        ("pcr", {"folds": 1}),
        ("pcr", {"seed": -1}),
        ("fit_groups", {"method": "svd"}),
        ("rolling", {"sign": "unknown"}),
        ("screen_variables", {"n_components": 1.5}),
    ],
)
def test_invalid_option_consumes_no_chunk(name, options):
    chunks = iter([STATES_DATA[:9], STATES_DATA[9:]])
    with pytest.raises(ValueError, match=next(iter(options))):
        DATA_FUNCTIONS[name](chunks, **options)
    assert len(list(chunks)) == 2


@pytest.mark.parametrize("name", MODEL_FUNCTIONS)
def test_model_argument_must_be_one_model(name):
    with pytest.raises(TypeError, match=r"must be a model from xpca\.fit"):
        MODEL_FUNCTIONS[name](STATES_DATA, STATES_DATA)
    with pytest.raises(ValueError, match=r"model\[i\]"):
        MODEL_FUNCTIONS[name](xpca.fit(STATES_DATA[None]), STATES_DATA)


@pytest.mark.parametrize("name", DATA_FUNCTIONS)
def test_em_is_refused_with_a_fix(name):
    with pytest.raises(ValueError, match=rf"{name} does not support `missing='em'`.*impute"):
        DATA_FUNCTIONS[name](STATES_DATA, missing="em")


@pytest.mark.parametrize(
    ("name", "attribute"),
    [("outliers", "spe"), ("outliers", "t2"), ("quality", "row_cos2"), ("cluster", "centers")],
)
def test_em_model_evaluates_imputed_rows(lib, name, attribute):
    x = STATES_DATA.copy()
    x[::7, 1] = x[3::9, 4] = np.nan
    data = lib.asarray(x)
    model, function = xpca.fit(data, 2, missing="em"), MODEL_FUNCTIONS[name]
    expected = getattr(function(model, model.impute(data)), attribute)
    assert_close(getattr(function(model, data), attribute), to_numpy(expected), 1e-6)


def test_long_table_is_truncated_only_when_printed(rng):
    x = rng.standard_normal((500, 14))
    result = xpca.quality(xpca.fit(x, 12), x)
    assert "... and 440 more\n... and 2 more columns" in repr(result)
    assert result.table("row_cos2").shape == (500, 12)


@pytest.mark.slow
def test_analysis_functions_are_imported_on_first_use():
    code = "import sys, xpca; print('xpca._analysis.api' in sys.modules, 'pcr' in dir(xpca))"
    is_lazy = sys.version_info >= (3, 15)
    assert run_python("-c", code).stdout.split() == [str(not is_lazy), "True"]


@pytest.mark.parametrize("name", [*DATA_FUNCTIONS, *MODEL_FUNCTIONS])
def test_streams_give_the_same_result_as_an_array(name, tmp_path):
    np.save(tmp_path / "x.npy", STATES_DATA)
    expected = repr(run_analysis(name, STATES_DATA, STATES_DATA))
    chunks = iter([STATES_DATA[:9], STATES_DATA[9:]])
    for data in make_dask_array(STATES_DATA, (20, 7)), chunks, tmp_path / "x.npy":
        assert repr(run_analysis(name, data, STATES_DATA)) == expected


@pytest.mark.parametrize("name", ["bootstrap", "fit_groups", "rolling"])
def test_sparse_rows_are_refused(name):
    with pytest.raises(TypeError, match=f"{name} requires dense rows"):
        DATA_FUNCTIONS[name](scipy.sparse.csr_array(STATES_DATA))


@pytest.mark.parametrize("library", ["polars", "pyarrow"])
def test_period_and_multi_index_labels_convert_to_other_libraries(library):
    for index in pd.period_range("2020", periods=50, freq="M"), [FRAME.index, FRAME.index]:
        result = xpca.outliers(xpca.fit(STATES_DATA), FRAME.set_index(index))
        assert len(result.table(library=library)) == 50
