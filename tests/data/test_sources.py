"""Every public function gives the same result for every source and every column selection."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse

import xpca
from tests.libraries import assert_close, make_dask_array, make_dask_frame
from tests.references import compute_reference, make_correlated_data

pytestmark = pytest.mark.filterwarnings("ignore::xpca.XpcaWarning")

NAMES = list("abcde")
MATRIX = make_correlated_data(np.random.default_rng(0), 60, len(NAMES))
TARGET = MATRIX @ np.arange(1.0, 6) + np.random.default_rng(1).standard_normal(60)
GROUPS = np.arange(60) % 2


def make_frame(x):
    return pd.DataFrame(x, columns=NAMES)


def iter_reused_buffer(x, convert=np.asarray):
    buffer = np.empty((20, x.shape[1]))
    for part in np.split(x, 3):
        buffer[...] = part
        yield convert(buffer)
        buffer[...] = np.nan


def write_npy(x, path):
    np.save(path, x)
    return path


def write_csv(x, path):
    make_frame(x).to_csv(path, index=False)
    return path


def write_parquet(x, path):
    make_frame(x).to_parquet(path)
    return path


def make_anndata(x):
    return pytest.importorskip("anndata").AnnData(x, var=pd.DataFrame(index=NAMES))


SOURCES = {
    "array": lambda x, _: x,
    "rows": lambda x, _: x.tolist(),
    "pandas": lambda x, _: make_frame(x),
    "arrow": lambda x, _: pa.table(make_frame(x)),
    "streamed dataframe": lambda x, _: pa.table(make_frame(x)),
    "large array": lambda x, _: x,
    "sparse": lambda x, _: scipy.sparse.csr_array(x),
    "chunks": lambda x, _: np.split(x, 3),
    "large chunks": lambda x, _: np.split(x, 3),
    "dataframe chunks": lambda x, _: [make_frame(x[:20]), make_frame(x[20:])[NAMES[::-1]]],
    "reused buffer": lambda x, _: iter_reused_buffer(x),
    "large reused buffer": lambda x, _: iter_reused_buffer(x),
    "large reused dataframe": lambda x, _: iter_reused_buffer(
        x, lambda buffer: pd.DataFrame(buffer, columns=NAMES, copy=False)
    ),
    "npy": lambda x, directory: write_npy(x, directory / "x.npy"),
    "npy files": lambda x, directory: [
        write_npy(x[:20], directory / "a.npy"),
        write_npy(np.asfortranarray(x[20:]), directory / "b.npy"),
    ],
    "csv": lambda x, directory: write_csv(x, directory / "x.csv"),
    "parquet": lambda x, directory: write_parquet(x, directory / "x.parquet"),
    "dask array": lambda x, _: make_dask_array(x, (30, 5)),
    "dask dataframe": lambda x, _: make_dask_frame(make_frame(x), 2),
    "anndata": lambda x, _: make_anndata(x),
}

# Each function takes the data and the options.
FIT_FUNCTIONS = {
    "fit": lambda data, **options: xpca.fit(data, 2, **options).components,
    "moments": lambda data, **options: xpca.moments(data, **options).mean,
    "covariance": xpca.covariance,
    "correlation": xpca.correlation,
    "adequacy": lambda data, **options: xpca.adequacy(data, **options).kmo,
    "variance_inflation": xpca.variance_inflation,
    "parallel_analysis": lambda data, **options: (
        xpca.parallel_analysis(data, seed=0, **options).eigenvalues
    ),
    "screen_variables": lambda data, **options: (
        xpca.screen_variables(data, **options).model.eigenvalues
    ),
    "bootstrap": lambda data, **options: xpca.bootstrap(
        data, 1, n_resamples=100, seed=0, **options
    ).eigenvalues.low[0],
    "pcr": lambda data, **options: xpca.pcr(data, TARGET, 2, **options).coef,
    "fit_groups": lambda data, **options: xpca.fit_groups(data, GROUPS, 2, **options).components,
    "rolling": lambda data, **options: (
        xpca.rolling(data, 30, 15, n_components=2, **options).components
    ),
    "analyze": lambda data, **options: xpca.analyze(data, 2, **options).scores,
}
# Each function takes a model and the data.
SCORING_FUNCTIONS = {
    "transform": xpca.Model.transform,
    "composite": xpca.Model.composite,
    "ranking": xpca.Model.ranking,
    "outliers": lambda model, data: xpca.outliers(model, data).t2,
    "quality": lambda model, data: xpca.quality(model, data).row_cos2,
    "cluster": lambda model, data: xpca.cluster(model, data, 3).labels,
}
DENSE_ONLY_FUNCTIONS = {"bootstrap", "fit_groups", "rolling"}

EACH_SELECTION = pytest.mark.parametrize(
    "columns", [None, [0, 2, 3], [4, 2, 0, 1, 3]], ids=["all", "subset", "permutation"]
)


@pytest.fixture(params=SOURCES)
def make_source(request, tmp_path, monkeypatch):
    """A factory, since an iterator can be read only once."""
    if request.param.startswith(("large", "streamed")):
        monkeypatch.setattr("xpca._data.streams.chunks.MIN_CHUNK_SIZE", 1)
        monkeypatch.setattr("xpca._data.streams.base.ROWS_PER_COLUMN", 1)
        monkeypatch.setattr("xpca._data.streams.base.MIN_STATISTICS_ROWS", 1)
        monkeypatch.setattr("xpca._data.streams.base.CHUNK_BYTES", 1000)
        monkeypatch.setattr("xpca._data.streams.sliceable.VIEW_SIZE", 100)
        monkeypatch.setattr("xpca._data.streams.dataframe.MIN_STREAMING_SIZE", 1)
    return lambda: SOURCES[request.param](MATRIX, tmp_path)


def collect_result(result):
    if hasattr(result, "compute"):
        result = result.compute()
    if isinstance(result, pa.Table):
        result = result.to_pandas()
    is_chunked = isinstance(result, list) or hasattr(result, "__next__")
    return np.concatenate(list(result)) if is_chunked else np.asarray(result)


@pytest.fixture(scope="module")
def expected_results():
    """Results for a plain array of only the selected columns, by function and selection."""
    return {}


@EACH_SELECTION
def test_fitting_functions_match_a_preselected_array(
    make_source, columns, expected_results, subtests
):
    selected = MATRIX if columns is None else MATRIX[:, columns]
    for name, function in FIT_FUNCTIONS.items():
        with subtests.test(name):
            data = make_source()
            if scipy.sparse.issparse(data) and name in DENSE_ONLY_FUNCTIONS:
                with pytest.raises(TypeError, match="dense"):
                    function(data, columns=columns)
                continue
            if (key := (name, str(columns))) not in expected_results:
                expected_results[key] = function(selected)
            assert_close(
                collect_result(function(data, columns=columns)), expected_results[key], 1e-8
            )


@EACH_SELECTION
@pytest.mark.parametrize("is_fitted_on_source", [False, True])
def test_scoring_functions_match_a_preselected_array(
    make_source, columns, is_fitted_on_source, subtests
):
    selected = MATRIX if columns is None else MATRIX[:, columns]
    model = xpca.fit(make_source() if is_fitted_on_source else MATRIX, 2, columns=columns)
    reference_model = xpca.fit(selected, 2)
    assert_close(model.transform(MATRIX), compute_reference(selected).scores[:, :2])
    for name, function in SCORING_FUNCTIONS.items():
        with subtests.test(name):
            actual = collect_result(function(model, make_source()))
            assert_close(actual, function(reference_model, selected), 1e-8)


def test_reused_buffer_is_copied_in_every_namespace(lib, monkeypatch):
    if lib.name == "jax":
        pytest.skip("JAX arrays are immutable")
    monkeypatch.setattr("xpca._data.streams.chunks.MIN_CHUNK_SIZE", 1)
    monkeypatch.setattr("xpca._data.streams.base.MIN_STATISTICS_ROWS", 1)

    def iter_chunks():
        buffer = lib.xp.zeros_like(lib.asarray(MATRIX[:20]))
        for part in np.split(MATRIX, 3):
            buffer[...] = lib.asarray(part)
            yield buffer

    expected = compute_reference(MATRIX[:40]).eigenvalues
    assert_close(xpca.rolling(iter_chunks(), 40, 20).eigenvalues[0, ...], expected)
