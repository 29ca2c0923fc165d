import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import xpca
from tests.libraries import assert_close, make_dask_array, make_dask_frame, to_numpy
from tests.references import (
    TOLERANCE,
    compute_reference,
    make_correlated_data,
    make_data_with_spectrum,
)
from xpca._core.methods import lanczos

OPERATOR_METHODS = ["gram", "svd", "iterative"]
METHODS = ["covariance", *OPERATOR_METHODS]


def assert_matches_reference(model, x, k, tolerance=1e-7, **options):
    expected = compute_reference(x, **options)
    assert_close(model.eigenvalues[:k], expected.eigenvalues[:k], tolerance)
    assert_close(model.contribution_rate[:k], expected.rates[:k], tolerance)
    assert_close(model.components, expected.components[:k], 10 * tolerance)


@pytest.mark.parametrize("method", OPERATOR_METHODS)
@pytest.mark.parametrize("shape", [(60, 24), (12, 40)])
def test_method_matches_reference_in_every_namespace(lib, rng, method, shape):
    x = make_data_with_spectrum(rng, *shape, 0.5 ** np.arange(11)) + 100
    rows = lib.asarray(x)
    model = xpca.fit(rows, 3, scale="center", method=method)
    assert model.plan.route == method
    assert_matches_reference(model, x, 3, divisor=1)
    assert_close(model.transform(rows), compute_reference(x, 1).scores[:, :3], 1e-6, like=rows)


@pytest.mark.parametrize("method", OPERATOR_METHODS)
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(301, 67), (35, 530)])
def test_method_matches_reference_on_every_kernel(kernels, rng, method, dtype, order, shape):
    x = np.asarray(make_data_with_spectrum(rng, *shape, 0.6 ** np.arange(30)) + 3, dtype, order)
    model = xpca.fit(x, 4, method=method)
    assert model.components.dtype == dtype
    assert_matches_reference(model, x, 4, max(TOLERANCE[dtype], 1e-7))


@pytest.mark.parametrize("method", OPERATOR_METHODS)
@pytest.mark.parametrize("scale", ["zscore", "minmax", "mean"])
def test_options_give_same_result_with_every_method(rng, method, scale):
    x = make_correlated_data(rng, 50, 12)
    x[:, 5] = 4
    options = {"columns": [9, 1, 5, 3, 4, 0], "flip": [1], "sign": "max", "scale": scale}
    with pytest.warns(xpca.ConstantColumnWarning):
        expected, actual = (
            xpca.fit(x, 0.8, method=name, **options) for name in ("covariance", method)
        )
    assert actual.n_components == expected.n_components
    for name in "loadings", "correlations", "composite_weights", "mean", "scale":
        assert_close(getattr(actual, name), getattr(expected, name), 1e-6)
    assert_close(actual.transform(x, whiten=True), expected.transform(x, whiten=True), 1e-6)
    assert actual.moments is None


@pytest.mark.parametrize("method", ["gram", "svd"])
@pytest.mark.parametrize("shape", [(30, 6), (6, 30)])
def test_method_isolates_invalid_batch_element(lib, rng, method, shape):
    x = make_correlated_data(rng, 3, *shape)
    x[1, 2, 3] = np.inf
    with pytest.warns(xpca.InvalidMemberWarning):
        models = xpca.fit(lib.asarray(x), 2, method=method)
    assert to_numpy(models.valid).tolist() == [True, False, True]
    assert np.isnan(to_numpy(models.components)[1]).all()
    assert_matches_reference(models[2], x[2], 2)


@pytest.mark.parametrize("method", OPERATOR_METHODS)
def test_method_locates_nonfinite_value(rng, method):
    x = make_correlated_data(rng, 40, 9)
    x[17, 4] = np.nan
    with pytest.raises(ValueError, match=r"Column 4 .* row 17"):
        xpca.fit(x, 2, method=method)


@pytest.mark.parametrize(
    ("shape", "k", "method"),
    [
        ((3000, 40), 5, "covariance"),
        ((40, 3000), 5, "gram"),
        ((1500, 1500), 3, "iterative"),
        ((20, 20_000), "all", "gram"),
    ],
)
def test_auto_method_depends_on_shape(rng, shape, k, method):
    x = make_data_with_spectrum(rng, *shape, 0.5 ** np.arange(19))
    model = xpca.fit(x, k, scale="center")
    assert model.plan.route == method
    assert_close(model.eigenvalues[:3], 0.5 ** np.arange(3))


@pytest.mark.slow
@pytest.mark.parametrize("remaining_passes", [100, 0])
def test_auto_method_falls_back_when_lanczos_is_slow(rng, monkeypatch, remaining_passes):
    calls = []
    monkeypatch.setattr(
        lanczos, "_estimate_remaining_passes", lambda history: calls.append(1) or remaining_passes
    )
    monkeypatch.setattr(lanczos, "MAX_PASSES", 6)
    x = make_data_with_spectrum(rng, 1000, 800, np.linspace(1, 0.9, 800))
    model = xpca.fit(x, 3, scale="center")
    assert model.plan.route in ("covariance", "gram")
    assert len(calls) == (1 if remaining_passes else 3)
    assert_close(model.eigenvalues[:3], np.linspace(1, 0.9, 800)[:3])


def test_gram_method_orthogonalizes_small_components(rng):
    x = make_data_with_spectrum(rng, 12, 300, np.logspace(0, -11, 11))
    components = xpca.fit(x, "all", scale="center", method="gram").components
    assert_close(components @ components.T, np.eye(11), 1e-12)


@pytest.mark.parametrize(("dtype", "factor"), [("float64", 3e7), ("float32", 1e3)])
def test_dominant_column_preserves_accuracy_of_other_components(rng, dtype, factor):
    x = rng.standard_normal((100, 3000), dtype)
    x[:, 0] *= factor
    assert_matches_reference(xpca.fit(x, 4, scale="center"), x, 4, 1e-4, divisor=1)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.filterwarnings("ignore::xpca.PrecisionWarning")  # some eigenvalues are zero
def test_components_are_orthonormal_with_constant_column(rng, method):
    x = make_data_with_spectrum(rng, 200, 60, 0.5 ** np.arange(60))
    x[:, 1] = 7
    with pytest.warns(xpca.ConstantColumnWarning):
        components = xpca.fit(x, "all", method=method).components
    assert_close(components @ components.T, np.eye(60), np.finfo(float).eps ** 0.5)
    assert not components[:10, 1].any()


def test_stream_too_large_to_materialize_is_rejected(rng, monkeypatch):
    monkeypatch.setattr("xpca._fit.method_selection.MAX_MATERIALIZED_BYTES", 1)
    with pytest.raises(ValueError, match="too large to load"):
        xpca.fit(
            make_dask_frame(pd.DataFrame(make_correlated_data(rng, 8, 30)), 2), 2, method="svd"
        )


class TestIterative:
    SPECTRUM = 1 / np.arange(1.0, 151)

    @pytest.fixture
    def x(self, rng):
        return make_data_with_spectrum(rng, 400, 150, self.SPECTRUM)

    def test_meets_residual_bound_deterministically(self, x):
        model, repeated = (xpca.fit(x, 12, scale="center", method="iterative") for _ in range(2))
        vectors, values = model.components, model.eigenvalues
        residuals = np.linalg.norm(vectors @ np.cov(x.T) - values[:, None] * vectors, axis=1)
        assert (residuals <= 1e-8 * values).all()
        assert np.array_equal(repeated.components, vectors)

    @pytest.mark.filterwarnings("ignore::xpca.PrecisionWarning")  # some eigenvalues are zero
    @given(st.integers(1, 70), st.integers(1, 30), st.floats(0, 14), st.integers(0, 2**32))
    def test_meets_residual_bound_at_any_rank_and_condition_number(self, rank, k, decades, seed):
        spectrum = np.logspace(0, -decades, rank)
        x = make_data_with_spectrum(np.random.default_rng(seed), 80, 200, spectrum)
        model = xpca.fit(x, k, scale="center", method="iterative")
        vectors, values = model.components, model.eigenvalues
        residuals = np.linalg.norm(vectors @ np.cov(x.T) - values[:, None] * vectors, axis=1)
        assert (residuals <= 1e-8 * values + 1e-14).all()
        assert_close(values, np.r_[spectrum, np.zeros(k)][:k], 1e-8)

    @pytest.mark.parametrize("n_components", [0.3, 0.8, 0.999, "kaiser", "all"])
    def test_component_count_grows_to_satisfy_n_components(self, x, n_components):
        rates = self.SPECTRUM / self.SPECTRUM.sum()
        counts = {"kaiser": (rates > 1 / 150).sum(), "all": 150}
        k = counts.get(n_components) or (rates.cumsum() < n_components).sum() + 1
        model = xpca.fit(x, n_components, scale="center", method="iterative")
        assert model.n_components == k
        assert_close(model.contribution_rate, rates[:k], 1e-8)

    def test_accepts_more_components_than_rank(self, rng):
        x = make_data_with_spectrum(rng, 200, 90, [3, 2, 1])
        with pytest.warns(xpca.PrecisionWarning):
            model = xpca.fit(x, 20, scale="center", method="iterative")
        assert_close(model.eigenvalues, [3, 2, 1] + [0] * 17)
        assert_close(model.components @ model.components.T, np.eye(20))

    def test_nonconvergence_raises(self, x, monkeypatch):
        monkeypatch.setattr(lanczos, "MAX_PASSES", 3)
        with pytest.raises(xpca.ConvergenceError, match="in 3 passes"):
            xpca.fit(x, 5, method="iterative")

    @pytest.mark.parametrize("method", ["gram", "iterative"])
    def test_select_rejects_more_components_than_computed(self, x, method):
        model = xpca.fit(x, 6, scale="center", method=method)
        assert_matches_reference(model.select(0.3), x, 3, divisor=1)
        for n_components in 7, 0.9, "kaiser", "all":
            with pytest.raises(ValueError, match="stores only 6"):
                model.select(n_components)


@pytest.mark.parametrize("method", OPERATOR_METHODS)
@pytest.mark.parametrize("shape", [(300, 40), (30, 70)])
@pytest.mark.parametrize(
    "source_type", ["list", "mixed", "x.npy", "x.parquet", "x.csv", "dask", "frame"]
)
def test_method_matches_reference_on_reiterable_sources(
    rng, tmp_path, monkeypatch, method, shape, source_type
):
    monkeypatch.setattr("xpca._data.streams.base.CHUNK_BYTES", 2000)
    monkeypatch.setattr("xpca._data.streams.chunks.MIN_CHUNK_SIZE", 100)
    x = make_data_with_spectrum(rng, *shape, 0.6 ** np.arange(25)) + 7
    frame, path = pd.DataFrame(x).add_prefix("x"), tmp_path / source_type
    data = {
        "list": lambda: np.split(x, [1, 1, 20]),
        "mixed": lambda: [x[:9], scipy.sparse.csr_array(x[9:])],
        "frame": lambda: make_dask_frame(frame, 2),
        "x.npy": lambda: np.save(path, x) or path,
        "x.parquet": lambda: frame.to_parquet(path, row_group_size=64) or path,
        "x.csv": lambda: frame.to_csv(path, index=False) or path,
        "dask": lambda: make_dask_array(x, chunks=(len(x) // 3, 25)),
    }[source_type]()
    assert_matches_reference(xpca.fit(data, 3, method=method), x, 3)


@pytest.mark.parametrize(
    ("make_data", "options", "message"),
    [
        (lambda x: x, {"method": "qr"}, "method must be one of"),
        (lambda x: iter([x]), {"method": "svd"}, "iterator.*list of the chunks"),
        (xpca.moments, {"method": "gram"}, "Moments do not hold"),
        (lambda x: np.stack([x, x]), {"method": "iterative"}, "not a batch"),
        (lambda x: x, {"method": "gram", "missing": "pairwise"}, "missing='mean'"),
        (lambda x: np.tile(x, (600, 1)), {"method": "gram"}, "18,000 rows.*limit"),
        (lambda x: np.tile(x, 4500), {"method": "covariance"}, "18,000 columns.*method='auto'"),
    ],
)
def test_unsupported_combination_is_rejected_with_fix(rng, make_data, options, message):
    with pytest.raises(ValueError, match=message):
        xpca.fit(make_data(make_correlated_data(rng, 30, 4)), 2, **options)


class TestVerySmallEigenvalues:
    SPECTRUM = np.logspace(0, -20, 6)

    @pytest.mark.parametrize("shape", [(5000, 6), (7, 200)])
    @pytest.mark.parametrize("method", ["svd", "auto"])
    def test_svd_method_resolves_them(self, rng, shape, method):
        x = make_data_with_spectrum(rng, *shape, self.SPECTRUM)
        model = xpca.fit(x, 6, scale="center", method=method)
        assert model.plan.route == "svd"
        np.testing.assert_allclose(model.eigenvalues, self.SPECTRUM, rtol=1e-4)
        assert_close(np.cov(model.transform(x, whiten=True).T), np.eye(6), 1e-3)

    def test_auto_method_resolves_them_in_every_namespace(self, lib, rng):
        x = lib.asarray(make_data_with_spectrum(rng, 200, 6, self.SPECTRUM))
        model = xpca.fit(x, "all", scale="center")
        np.testing.assert_allclose(to_numpy(model.eigenvalues), self.SPECTRUM, rtol=1e-4)

    def test_discarded_components_do_not_trigger_svd(self, rng):
        x = make_data_with_spectrum(rng, 200, 6, self.SPECTRUM)
        assert xpca.fit(x, 3, scale="center").plan.route == "covariance"

    def test_iterator_input_gives_precision_warning(self, rng):
        chunks = np.split(make_data_with_spectrum(rng, 200, 6, self.SPECTRUM), 2)
        assert xpca.fit(chunks, 6, scale="center").plan.route == "svd"
        with pytest.warns(xpca.PrecisionWarning, match="svd"):
            xpca.fit(iter(chunks), 6, scale="center")
