"""Integer columns that float64 cannot resolve are rejected in every source."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse

import xpca
from tests.libraries import assert_close, make_dask_array, make_dask_frame
from tests.references import compute_reference

OFFSET = 17 * 10**17
MESSAGE = r"Column (2|'t') contains integers that float64 cannot"


def make_frame(x, constructor=pd.DataFrame):
    return constructor({"a": x[:, 0] / 1, "constant": x[:, 1], "t": x[:, 2]})


def make_polars_frame(x):
    return make_frame(x, pytest.importorskip("polars").DataFrame)


def mask_first_row(x):
    return np.ma.masked_array(x, np.broadcast_to(np.arange(len(x))[:, None] == 0, x.shape))


SOURCES = {
    "array": lambda x: x,
    "unsigned": lambda x: x.astype(np.uint64),
    "objects": lambda x: x.astype(object),
    "mixed rows": lambda x: [[float(a), *rest] for a, *rest in x.tolist()],
    "sparse": scipy.sparse.csr_array,
    "batch": lambda x: x[None],
    "object batch": lambda x: x[None].astype(object),
    "chunks": lambda x: np.split(x, 5),
    "single rows": lambda x: (row[None] for row in x),
    "pandas": make_frame,
    "polars": make_polars_frame,
    "arrow": lambda x: make_frame(x, pa.table),
    "dataframe chunks": lambda x: [make_frame(part) for part in np.split(x, 5)],
    "dask array": lambda x: make_dask_array(x, (10, 3)),
    "dask dataframe": lambda x: make_dask_frame(make_frame(x), 3),
}


def make_integers(rng, step):
    steps = rng.integers(0, 1000, 50)
    return np.column_stack([rng.integers(0, 9, 50), np.full(50, 2**62 + 1), OFFSET + step * steps])


@pytest.mark.parametrize("source_type", SOURCES)
@pytest.mark.parametrize("columns", [None, [2, 0]])
def test_unresolved_range_is_rejected(rng, source_type, columns):
    x = make_integers(rng, step=1)
    for function in xpca.fit, xpca.correlation:
        with pytest.raises(ValueError, match=MESSAGE):
            function(SOURCES[source_type](x), columns=columns)


@pytest.mark.parametrize("source_type", SOURCES)
def test_resolved_and_constant_ranges_are_accepted(rng, source_type):
    x = make_integers(rng, step=10**6)
    with pytest.warns(xpca.ConstantColumnWarning):
        model = xpca.fit(SOURCES[source_type](x))
    assert model.scale.ravel()[2] == pytest.approx((x[:, 2] - OFFSET).std(ddof=1), rel=1e-6)


def test_unresolved_range_is_rejected_in_every_namespace(lib, rng):
    x = make_integers(rng, step=1)
    for values in x, np.stack([x % 7, x]):
        for function in xpca.fit, xpca.standardize:
            with pytest.raises(ValueError, match=MESSAGE):
                function(lib.asarray(values))


@pytest.mark.parametrize(
    "make_data", [mask_first_row, lambda x: make_frame(x).astype("Int64").shift()]
)
def test_missing_first_value_does_not_hide_the_range(rng, make_data):
    with pytest.raises(ValueError, match=MESSAGE):
        xpca.fit(make_data(make_integers(rng, step=1)), missing="drop")


@pytest.mark.parametrize("missing", ["raise", "drop"])
def test_streamed_dataframe_is_rejected(rng, monkeypatch, missing):
    monkeypatch.setattr("xpca._data.streams.dataframe.MIN_STREAMING_SIZE", 10)
    with pytest.raises(ValueError, match=MESSAGE):
        xpca.fit(make_frame(np.tile(make_integers(rng, step=1), (800, 1))), missing=missing)


def test_materialized_stream_is_rejected(rng):
    chunks = [make_frame(part) for part in np.split(make_integers(rng, step=1), 5)]
    with pytest.raises(ValueError, match=MESSAGE):
        xpca.rolling(chunks, 20)


def test_unselected_column_is_not_checked(rng):
    x = np.column_stack([make_integers(rng, step=1), rng.integers(0, 9, 50)])
    expected = compute_reference(x[:, [3, 0]]).eigenvalues
    for data in x, np.split(x, 2), scipy.sparse.csr_array(x), x.astype(object):
        assert_close(xpca.fit(data, columns=[3, 0]).eigenvalues, expected)


@pytest.mark.parametrize("second_offset", [0, OFFSET + 10**12])
def test_range_is_taken_over_all_chunks(rng, monkeypatch, second_offset):
    monkeypatch.setattr("xpca._data.streams.chunks.MIN_CHUNK_SIZE", 1)
    small = rng.integers(0, 1000, (2, 50, 2))
    chunks = [small[0] + [0, OFFSET], small[1] + [0, second_offset]]
    expected = compute_reference(np.vstack(chunks) - [0, OFFSET]).eigenvalues
    assert_close(xpca.fit(iter(chunks)).eigenvalues, expected, 1e-8)


def test_moments_warn_because_they_may_still_be_merged(rng):
    with pytest.warns(xpca.PrecisionWarning, match=MESSAGE):
        assert xpca.moments(make_integers(rng, step=1)).n_samples == 50
