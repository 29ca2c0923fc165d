"""``missing="em"`` and `Model.impute`."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import xpca
from tests.libraries import assert_close, make_dask_array, make_dask_frame, to_numpy
from tests.references import compute_reference, make_correlated_data
from xpca._backends import dispatch
from xpca._core.em import iteration, posterior
from xpca._data import observed_blocks


def make_low_rank_data(rng, n=300, m=12, rank=3, noise=0.1):
    """Return a signal with a mean of 10, and the signal plus noise."""
    basis, _ = np.linalg.qr(rng.standard_normal((m, rank)))
    signal = rng.standard_normal((n, rank)) * np.arange(rank + 2, 2, -1) @ basis.T + 10
    return signal, signal + noise * rng.standard_normal(signal.shape)


def remove_values(rng, x, fraction=0.2):
    return np.where(rng.random(x.shape) < fraction, np.nan, x)


def compute_conditional(row, mean, covariance):
    """Return the mean and covariance of a Gaussian row, given its observed values."""
    observed = ~np.isnan(row)
    slopes = np.linalg.solve(covariance[np.ix_(observed, observed)], covariance[observed]).T
    return mean + slopes @ (row - mean)[observed], covariance - slopes @ covariance[observed]


def truncate_covariance(covariance, k):
    """Replace all but the k largest eigenvalues by their mean."""
    values, vectors = np.linalg.eigh(covariance)
    values[:-k] = values[:-k].mean()
    return (vectors * values) @ vectors.T


def fit_reference_em(x, k):
    """Return the mean and expected covariance from textbook EM on the full covariance matrix."""
    mean = np.nanmean(x, axis=0)
    covariance = np.diag(np.nanvar(x, axis=0))
    for _ in range(60):
        model = truncate_covariance(covariance, k)
        rows, covariances = zip(*(compute_conditional(row, mean, model) for row in x), strict=True)
        mean = np.mean(rows, axis=0)
        covariance = np.cov(rows, rowvar=False, ddof=0) + np.mean(covariances, axis=0)
    return mean, covariance * len(x) / (len(x) - 1)


def compute_rms(errors):
    return np.sqrt(np.mean(errors**2))


def assert_same_model(actual, expected, tolerance=1e-7):
    k = expected.n_components
    assert_close(to_numpy(actual.eigenvalues)[:k], expected.eigenvalues[:k], tolerance)
    assert_close(actual.components, expected.components, tolerance)
    assert_close(actual.mean, expected.mean, tolerance)


@pytest.fixture
def x(rng):
    _, complete = make_low_rank_data(rng)
    return remove_values(rng, complete)


@pytest.mark.parametrize("k", [2, 4])
def test_fit_matches_textbook_em(rng, k):
    _, complete = make_low_rank_data(rng, 150, 5, 2, noise=0.7)
    x = remove_values(rng, complete, 0.15)
    mean, covariance = fit_reference_em(x, k)
    model = xpca.fit(x, k, scale="center", missing="em")
    # The prior on the loadings accounts for the difference, of order 1 / n.
    assert_close(xpca.covariance(model.moments), covariance, 2e-3)
    assert_close(model.mean, mean, 1e-4)
    assert_close(model.eigenvalues, np.linalg.eigvalsh(covariance)[::-1], 2e-3)


@pytest.mark.parametrize("method", ["auto", "iterative"])
@pytest.mark.parametrize("pattern", ["random", "block", "depends_on_other_column"])
def test_fit_recovers_complete_data_model(rng, pattern, method):
    signal, complete = make_low_rank_data(rng, 1000, 30)
    x = complete.copy()
    if pattern == "random":
        x = remove_values(rng, x)
    elif pattern == "block":
        x[:500, :12] = np.nan
    else:
        x[x[:, -1] > 10, :12] = np.nan
    model = xpca.fit(x, 3, scale="center", missing="em", method=method)
    expected = compute_reference(complete, divisor=1)
    assert_close(model.eigenvalues[:3], expected.eigenvalues[:3], 5e-3)
    assert_close(model.contribution_rate[:3], expected.rates[:3], 5e-3)
    assert np.linalg.svd(model.components @ expected.components[:3].T).S.min() > 0.9999
    assert_close(model.mean, complete.mean(axis=0), 3e-3)
    assert compute_rms((model.impute(x) - signal)[np.isnan(x)]) < 0.08


@pytest.mark.parametrize("method", ["auto", "iterative"])
@pytest.mark.parametrize("scale", ["zscore", "minmax", "mean", np.geomspace(1e-3, 1e3, 12)])
def test_scale_and_flip_match_complete_data(rng, scale, method):
    _, complete = make_low_rank_data(rng, 600, noise=0.02)
    complete *= np.geomspace(1e-3, 1e3, 12)
    x = remove_values(rng, complete, 0.1)
    x[complete.argmin(axis=0)], x[complete.argmax(axis=0)] = (
        complete[complete.argmin(axis=0)],
        complete[complete.argmax(axis=0)],
    )
    options = {"scale": scale, "flip": [1, 4]}
    actual = xpca.fit(x, 3, missing="em", method=method, **options)
    expected = xpca.fit(complete, 3, **options)
    assert_close(actual.eigenvalues[:3], expected.eigenvalues[:3], 5e-3)
    assert_close(actual.scale / expected.scale, np.ones(12), 0.01)
    assert_close(actual.loadings @ actual.loadings.T, expected.loadings @ expected.loadings.T, 0.02)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_fit_and_impute_work_in_every_namespace(lib, x, dtype):
    data, expected = lib.asarray(x, dtype), xpca.fit(x, 3, missing="em")
    model = xpca.fit(data, 3, missing="em")
    assert_close(model.components, expected.components, 1e-4, like=data)
    assert_close(model.transform(data), expected.transform(x), 1e-4, like=data)
    assert_close(model.impute(data), expected.impute(x), 1e-5, like=data)


def test_host_data_can_be_offloaded_to_gpu(gpu, x):
    model = xpca.fit(x, 3, missing="em", device="cuda")
    assert model.plan.device.startswith("cuda")
    assert_same_model(model, xpca.fit(x, 3, missing="em"))


@pytest.mark.parametrize("max_cached_size", [0, 2**22])
@pytest.mark.parametrize("source_type", ["array", "chunks", "sparse", "parquet", "dask", "frame"])
def test_every_source_gives_same_model(x, tmp_path, monkeypatch, source_type, max_cached_size):
    expected = xpca.fit(x[:, 1:], 3, missing="em")
    monkeypatch.setattr(observed_blocks, "MAX_CACHED_SIZE", max_cached_size)
    monkeypatch.setattr(observed_blocks, "BLOCK_SIZE", 2**12)
    frame, path = pd.DataFrame(x).add_prefix("x"), tmp_path / "x.parquet"
    data = {
        "array": lambda: x,
        "chunks": lambda: np.split(x, [1, 1, 120]),
        "sparse": lambda: scipy.sparse.csr_array(x),
        "parquet": lambda: frame.to_parquet(path, row_group_size=100) or path,
        "dask": lambda: make_dask_array(x, (150, 12)),
        "frame": lambda: make_dask_frame(frame, 2),
    }[source_type]()
    model = xpca.fit(data, 3, missing="em", columns=range(1, 12))
    assert_same_model(model, expected)
    assert np.array_equal(model.ranking(data), expected.ranking(x[:, 1:]))


def test_weights_equal_repeated_rows(rng, x):
    counts = rng.integers(0, 4, len(x))
    expected = xpca.fit(np.repeat(x, counts, axis=0), 3, missing="em")
    x[counts == 0] = 1e300
    assert_same_model(xpca.fit(x, 3, missing="em", sample_weight=counts), expected)


@pytest.mark.parametrize("max_columns", [256, 0])
def test_batch_elements_are_fitted_independently(rng, x, monkeypatch, max_columns):
    monkeypatch.setattr("xpca._fit.em.FULL_SPECTRUM_MAX_COLUMNS", max_columns)
    monkeypatch.setattr("xpca._fit.em.FULL_SPECTRUM_COLUMNS_PER_COMPONENT", 0)
    batch = np.stack([x, x, remove_values(rng, x) * 3])
    batch[1, 4, 2] = np.inf
    with pytest.warns(xpca.InvalidMemberWarning) as caught:
        models = xpca.fit(batch, 3, missing="em")
    assert len(caught) == 1
    assert models.valid.tolist() == [True, False, True]
    for index in 0, 2:
        expected = xpca.fit(batch[index], 3, missing="em")
        assert_same_model(models[index], expected, 1e-3)
        assert_close(models.transform(batch)[index], expected.transform(batch[index]), 1e-3)


@pytest.mark.parametrize("method", ["auto", "iterative"])
def test_uncentered_fit_matches_svd_of_complete_data(rng, method):
    signal, complete = make_low_rank_data(rng, 600, 30)
    x = remove_values(rng, complete)
    model = xpca.fit(x, 4, scale="none", missing="em", method=method)
    expected = np.linalg.svd(complete).S[:4] ** 2 / 599
    np.testing.assert_allclose(model.eigenvalues[:4], expected, rtol=5e-3)
    assert not model.mean.any()
    assert compute_rms((model.impute(x) - signal)[np.isnan(x)]) < 0.08
    assert xpca.fit(x, 0.85, scale="none", missing="em", method=method).n_components == 1


def test_wide_data_needs_no_covariance_matrix(rng):
    _, complete = make_low_rank_data(rng, 40, 2000, noise=0.01)
    model = xpca.fit(remove_values(rng, complete), 3, scale="center", missing="em")
    assert model.plan.route == "iterative"
    assert model.moments is None
    assert_close(model.eigenvalues, compute_reference(complete, 1).eigenvalues[:3], 0.01)


def test_complete_data_gives_ordinary_fit(rng):
    x = make_correlated_data(rng, 50, 4)
    model = xpca.fit(x, 2, missing="em")
    assert_close(model.transform(x), compute_reference(x).scores[:, :2])
    assert np.isfinite(model.transform([[np.nan, *x[0, 1:]]])).all()


@pytest.mark.parametrize("method", ["auto", "iterative"])
def test_empty_and_constant_columns_get_zero_weight(x, method):
    data = np.c_[x, np.full(len(x), np.nan), np.where(np.isnan(x[:, 0]), np.nan, 7)]
    with pytest.warns(xpca.ConstantColumnWarning) as caught:
        model = xpca.fit(data, 3, missing="em", method=method)
    assert len(caught) == 1
    expected = xpca.fit(x, 3, missing="em", method=method)
    assert_close(model.transform(data), expected.transform(x), 1e-6)
    imputed = model.impute(data)
    assert np.isnan(imputed[:, -2]).all()
    assert (imputed[:, -1] == 7).all()


@pytest.mark.parametrize("observed_count", [0, 1, 3, 4])
def test_rows_with_few_values_are_not_overfitted(rng, observed_count):
    signal, x = make_low_rank_data(rng, 800, 20, noise=0.5)
    for row in x[:300]:
        row[rng.permutation(20)[observed_count:]] = np.nan
    model = xpca.fit(x, 3, scale="center", missing="em")
    is_missing = np.isnan(x)
    error_of_mean = compute_rms((signal - 10)[is_missing])
    assert compute_rms((model.impute(x) - signal)[is_missing]) < 1.01 * error_of_mean
    assert_close(model.eigenvalues[:3], compute_reference(x[300:], 1).eigenvalues[:3], 0.1)
    assert model.ranking(x).min() == 1


def test_column_with_few_values_is_not_overfitted(rng):
    signal, x = make_low_rank_data(rng, noise=0.5)
    x[4:, 0] = np.nan
    imputed = xpca.fit(x, 3, missing="em").impute(x)
    assert compute_rms(imputed[:, 0] - signal[:, 0]) < 2 * signal[:, 0].std() + 0.5


def test_many_components_of_few_rows_are_not_overfitted(rng):
    _, complete = make_low_rank_data(rng, 20, 100, noise=0.3)
    x = remove_values(rng, complete)
    model = xpca.fit(x, 15, scale="center", missing="em")
    errors, errors_of_mean = model.impute(x) - complete, np.nanmean(x, axis=0) - complete
    assert compute_rms(errors[np.isnan(x)]) < 0.7 * compute_rms(errors_of_mean[np.isnan(x)])
    assert_close(model.eigenvalues[:3], compute_reference(complete, 1).eigenvalues[:3], 0.1)


def test_noise_free_data_is_completed_exactly(rng):
    signal, _ = make_low_rank_data(rng, m=20)
    x = remove_values(rng, signal + 1e6)
    assert_close(xpca.fit(x, 3, missing="em").impute(x) - 1e6, signal, 1e-4)


@pytest.mark.parametrize("method", ["auto", "iterative"])
@pytest.mark.parametrize("n_components", [0.4, 0.7, 0.95, "kaiser"])
def test_rate_selects_count_of_complete_data(rng, n_components, method):
    _, complete = make_low_rank_data(rng, 600, 30)
    x = remove_values(rng, complete, 0.3)
    model = xpca.fit(x, n_components, scale="center", missing="em", method=method)
    assert model.n_components == xpca.fit(complete, n_components, scale="center").n_components


def test_all_components_can_be_kept(rng):
    x = remove_values(rng, make_correlated_data(rng, 200, 5), 0.1)
    model = xpca.fit(x, "all", missing="em")
    assert model.n_components == 5
    assert_close(model.inverse_transform(model.transform(x)), model.impute(x))


def test_nonconvergence_is_reported(rng, monkeypatch):
    monkeypatch.setattr(iteration, "MAX_PASSES", 3)
    with pytest.warns(xpca.ConvergenceWarning, match="did not converge in 3 passes"):
        xpca.fit(remove_values(rng, rng.standard_normal((100, 10))), 3, missing="em")


def test_equal_incomplete_rows_get_equal_ranks(x):
    row_indices = np.arange(5003) % 7
    model = xpca.fit(x, 3, missing="em")
    for data in x[row_indices], np.split(x[row_indices], [3, 5000]):
        ranks = model.ranking(data)
        assert np.array_equal(ranks, ranks[row_indices])


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("method", ["auto", "iterative"])
def test_saved_model_scores_incomplete_rows(x, tmp_path, method, compact):
    model = xpca.fit(x, 3, missing="em", method=method)
    model.save(tmp_path / "model.npz", compact=compact)
    loaded = xpca.load(tmp_path / "model.npz")
    assert_close(loaded.transform(x), model.transform(x))
    assert_close(loaded.impute(x), model.impute(x))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: xpca.fit(iter([x]), 2, missing="em"), "iterator.*list of the chunks"),
        (lambda x: xpca.fit(x, 2, missing="em", method="svd"), "method='auto'"),
        (lambda x: xpca.fit(np.stack([x, x]), missing="em"), "must be an integer; got 0.85"),
        (
            lambda x: xpca.fit(np.tile(x, (2, 12)), 130, missing="em"),
            "130 components.*limit is 128",
        ),
        (lambda x: xpca.fit(np.r_[x, [[np.inf] * 12]], 2, missing="em"), "infinite.*row 300"),
        (lambda x: xpca.fit(x.T, 5, missing="em"), "determine only 3"),
        (lambda x: xpca.moments(x, missing="em"), "missing='pairwise'"),
        (lambda x: xpca.correlation(x, missing="em"), "model.moments"),
        (lambda x: xpca.fit(xpca.moments(x, missing="mean"), missing="em"), "impute"),
        (lambda x: xpca.fit_groups(x, np.arange(300) % 2, 2, missing="em"), "impute"),
        (lambda x: xpca.rolling(x, 100, n_components=2, missing="em"), "impute"),
    ],
)
def test_unsupported_combination_is_rejected_with_fix(x, call, message):
    with pytest.raises(ValueError, match=message):
        call(x)


def test_gradient_through_fit_is_rejected(torch, x):
    with pytest.raises(ValueError, match="no derivative"):
        xpca.fit(torch.tensor(x, requires_grad=True), 2, missing="em")


def test_gradient_through_transform_matches_finite_differences(torch, x):
    model = xpca.fit(x, 3, missing="em")
    rows, is_missing = torch.tensor(np.nan_to_num(x[:3]), requires_grad=True), np.isnan(x[:3])
    assert torch.autograd.gradcheck(
        lambda rows: model.transform(torch.where(torch.tensor(is_missing), torch.nan, rows)), rows
    )


class TestImpute:
    @pytest.mark.parametrize("k", [1, 3, 5, 6])
    @pytest.mark.parametrize("max_table_size", [0, 2**25])
    def test_result_is_gaussian_conditional_mean(
        self, kernels, rng, monkeypatch, k, max_table_size
    ):
        monkeypatch.setattr(posterior, "MAX_PRODUCT_TABLE_SIZE", max_table_size)
        complete = make_correlated_data(rng, 70, 6)
        x, deviations = remove_values(rng, complete, 0.4), complete.std(axis=0, ddof=1)
        covariance = truncate_covariance(np.corrcoef(complete.T), min(k, 5))
        covariance *= np.outer(deviations, deviations)
        expected = [compute_conditional(row, complete.mean(axis=0), covariance)[0] for row in x]
        actual = xpca.fit(complete, k, flip=[2]).impute(x)
        assert_close(actual, expected)
        assert np.array_equal(actual[~np.isnan(x)], x[~np.isnan(x)])

    def test_input_is_neither_modified_nor_shared(self, x):
        model, original = xpca.fit(x, 3, missing="drop"), x.copy()
        assert not np.shares_memory(imputed := model.impute(x), x)
        assert not np.shares_memory(model.impute(imputed), imputed)
        assert np.array_equal(x, original, equal_nan=True)
        assert model.impute(x[:0]).shape == (0, 12)

    def test_result_has_container_of_input(self, x):
        model = xpca.fit(x, 3, missing="em")
        expected = model.impute(x)
        assert_close(model.impute(scipy.sparse.csr_array(x)).toarray(), expected)
        assert_close(model.impute(make_dask_array(x, (100, 12))).compute(), expected)
        assert_close(np.vstack(list(model.impute(iter(np.split(x, 3))))), expected)

    def test_dataframe_keeps_index_and_variable_names(self, x):
        frame = pd.DataFrame(x, index=np.arange(300)[::-1]).add_prefix("x")
        model = xpca.fit(frame.assign(name="a"), 3, missing="em", columns=list(frame))
        expected = frame.copy()
        expected[:] = xpca.fit(x, 3, missing="em").impute(x)
        pd.testing.assert_frame_equal(model.impute(frame.assign(name="a")), expected)

    def test_permuted_columns_return_in_input_order(self, rng, x):
        actual = xpca.fit(x, 3, missing="em", columns=rng.permutation(12)).impute(x)
        assert_close(actual, xpca.fit(x, 3, missing="em").impute(x), 1e-6)

    def test_batched_model_broadcasts_over_one_matrix(self, rng, x):
        batch = np.stack([make_low_rank_data(rng, rank=rank)[1] for rank in (2, 4)])
        expected = [xpca.fit(element, 0.95).impute(x) for element in batch]
        assert_close(xpca.fit(batch, 0.95).impute(x), expected)


@pytest.mark.parametrize("k", [1, 2, 7])
def test_row_system_kernels_match_numpy(kernels, rng, k):
    factors, right_sides = rng.standard_normal((2, 70, k, 3)), rng.standard_normal((2, k, 70))
    matrices, (rows, columns) = factors @ factors.mT, np.tril_indices(k)
    packed = matrices[..., rows, columns].mT
    kernel = dispatch.select_kernel(dispatch.SOLVE_ROW_SYSTEMS, packed, "auto")
    solutions, inverses = kernel.run(packed, right_sides)
    expected = np.linalg.inv(matrices + np.eye(k))
    assert_close(inverses, expected[..., rows, columns].mT)
    assert_close(solutions, np.einsum("bnij,bjn->bin", expected, right_sides))
