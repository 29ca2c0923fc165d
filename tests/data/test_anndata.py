"""AnnData objects in memory and on disk, and advice for unsupported containers."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import xpca
from tests.libraries import assert_close, make_dask_array
from tests.references import compute_reference, make_correlated_data

anndata = pytest.importorskip("anndata")

GENES = [f"gene{index}" for index in range(6)]
FORMATS = {"dense": np.asarray, "csr": scipy.sparse.csr_array, "csc": scipy.sparse.csc_matrix}


@pytest.fixture
def counts(rng):
    return make_correlated_data(rng, 80, 6) * (rng.random((80, 6)) < 0.5)


def make_anndata(matrix, genes=GENES):
    cells = [f"cell{row}" for row in range(80)]
    obs = pd.DataFrame({"weight": 1 + np.arange(80) % 3}, index=cells)
    return anndata.AnnData(matrix, obs=obs, var=pd.DataFrame(index=genes))


@pytest.fixture(params=[(name, mode) for name in FORMATS for mode in (None, "r")], ids=str)
def data(request, counts, tmp_path, monkeypatch):
    monkeypatch.setattr("xpca._data.streams.base.CHUNK_BYTES", 500)
    format_name, mode = request.param
    make_anndata(FORMATS[format_name](counts)).write_h5ad(tmp_path / "x.h5ad")
    loaded = anndata.read_h5ad(tmp_path / "x.h5ad", backed=mode)
    yield loaded
    loaded.file.close()


@pytest.mark.parametrize("method", ["covariance", "svd", "iterative"])
def test_fit_matches_reference(data, counts, method):
    mask = np.arange(6) != 2
    model = xpca.fit(data, 2, columns=mask, method=method)
    expected = compute_reference(counts[:, mask]).scores[:, :2]
    assert model.feature_names == tuple(np.array(GENES)[mask])
    assert_close(model.transform(data), expected, 1e-7)
    assert_close(model.transform(make_anndata(counts[:, ::-1], GENES[::-1])), expected, 1e-7)


def test_weights_come_from_obs(data, counts):
    actual = xpca.covariance(data, columns=["gene4", "gene1"], sample_weight="weight")
    assert_close(actual, np.cov(counts[:, [4, 1]].T, fweights=data.obs["weight"]))


def test_views_lists_and_matrices_are_accepted(data, counts):
    assert_close(xpca.covariance(data[10:50]), np.cov(counts[10:50].T))
    assert_close(xpca.covariance([data, data]), np.cov(np.vstack([counts, counts]).T))
    assert_close(xpca.covariance(data.X), np.cov(counts.T))
    assert_close(xpca.fit(counts, 2).transform(data), compute_reference(counts).scores[:, :2])


def test_chunks_are_matched_by_gene_name(counts):
    first = make_anndata(scipy.sparse.csr_array(counts))
    second = make_anndata(scipy.sparse.csr_array(counts[:, ::-1]), GENES[::-1])
    assert_close(xpca.covariance([first[:30], second[30:]]), np.cov(counts.T))


def test_dask_matrix_stays_lazy(counts):
    data = make_anndata(make_dask_array(counts, (20, 6)))
    scores = xpca.fit(data, 2, columns=GENES[1:]).transform(data)
    assert_close(scores.compute(), compute_reference(counts[:, 1:]).scores[:, :2])


def test_backed_csr_matrix_is_read_in_slices(counts, tmp_path, monkeypatch):
    make_anndata(scipy.sparse.csr_array(counts)).write_h5ad(tmp_path / "x.h5ad")
    data, reports = anndata.read_h5ad(tmp_path / "x.h5ad", backed="r"), []
    monkeypatch.setattr("xpca._data.streams.base.CHUNK_BYTES", 500)
    xpca.moments(data, progress=lambda done, total: reports.append(done))
    data.file.close()
    assert reports == [24, 48, 72, 80]


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
def test_invalid_anndata_is_rejected_with_advice(counts):
    with pytest.raises(ValueError, match=r"X=None.*layers"):
        xpca.fit(make_anndata(None))
    with pytest.raises(ValueError, match="var_names_make_unique"):
        xpca.fit(make_anndata(counts, ["gene"] * 6))
