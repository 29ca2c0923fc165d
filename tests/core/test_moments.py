import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import xpca
from tests.libraries import assert_close
from tests.references import compute_reference, make_correlated_data
from xpca._backends import dispatch
from xpca._core.moments.accumulation import compute_moments


def test_fit_of_merged_moments_matches_reference(lib, rng):
    data = make_correlated_data(rng, 2, 60, 4)
    x = lib.asarray(data)
    merged = xpca.moments(lib.asarray(data[:, :1])) + xpca.moments(lib.asarray(data[:, 1:]))
    assert merged.n_samples == 60
    assert_close(merged.mean, data.mean(axis=1), like=x)
    assert_close(merged.min, data.min(axis=1), 0, like=x)
    assert_close(merged.max, data.max(axis=1), 0, like=x)
    expected = [compute_reference(element[:, [3, 0, 1]]).components for element in data]
    assert_close(xpca.fit(merged, "all", columns=[3, 0, 1]).components, expected, like=x)


@given(
    seed=st.integers(0, 2**32 - 1), boundaries=st.sets(st.integers(1, 199), min_size=1, max_size=30)
)
def test_merge_is_independent_of_partition_and_order(seed, boundaries):
    rng = np.random.default_rng(seed)
    x = make_correlated_data(rng, 200, 3) + 2.0**40
    parts = [
        pickle.loads(pickle.dumps(xpca.moments(part))) for part in np.split(x, sorted(boundaries))
    ]
    while len(parts) > 1:
        parts.append(parts.pop(rng.integers(len(parts))) + parts.pop(rng.integers(len(parts))))
    assert_close(xpca.covariance(parts[0]), np.cov((x - 2.0**40).T), 1e-13)


def test_merge_rejects_different_batch_shapes(rng):
    with pytest.raises(ValueError, match="different shapes"):
        xpca.moments(make_correlated_data(rng, 9, 3)) + xpca.moments(
            make_correlated_data(rng, 2, 9, 3)
        )


@pytest.mark.parametrize(
    ("modify_data", "pass_count"),
    [
        (lambda x: x, 1),
        (lambda x: x + 1e4, 1),
        (lambda x: np.sort(x, axis=0), 1),
        (lambda x: np.r_[x[:1] * 1e4, x], 1),
        (lambda x: x * [1, 0, 1], 1),
        (lambda x: x * [1, np.nan, 1], 1),
        (lambda x: x * 1e20, 2),
    ],
)
def test_second_pass_runs_only_for_ill_conditioned_sums(kernels, rng, modify_data, pass_count):
    x, shifts = modify_data(make_correlated_data(rng, 50_000, 3)).astype("float32"), []
    kernel = dispatch.select_kernel(dispatch.ACCUMULATE, x, "auto")
    with np.errstate(all="ignore"):
        compute_moments(lambda shift: shifts.append(shift) or kernel.run(x, shift), len(x))
    assert len(shifts) == pass_count


def test_too_many_columns_are_rejected_before_allocation():
    with pytest.raises(ValueError, match=r"1,000,000 columns.*columns="):
        xpca.moments(np.broadcast_to(1.0, (5, 10**6)))


def test_moments_keep_column_selection(rng):
    x = make_correlated_data(rng, 40, 4)
    subset = xpca.moments(x, columns=[1, 2, 3])
    expected = compute_reference(x[:, [3, 1]] * [1, -1]).scores[:, :1]
    assert_close(
        np.abs(xpca.fit(subset, 1, columns=[3, 1], flip=[1]).transform(x)), np.abs(expected)
    )
    assert_close(xpca.correlation(subset, flip=[1]), np.corrcoef((x[:, 1:] * [-1, 1, 1]).T))
    with pytest.raises(ValueError, match="different columns"):
        subset + xpca.moments(x, columns=[0, 1, 2])


def test_merge_promotes_to_wider_dtype(rng):
    x = make_correlated_data(rng, 80, 4).astype("float32")
    for parts in (x[:30], x[30:].astype(float)), (x[:30].astype(float), x[30:]):
        actual = xpca.fit(sum(map(xpca.moments, parts))).eigenvalues
        assert_close(actual, compute_reference(x).eigenvalues, 1e-6, like=np.zeros(1))


def test_merge_aligns_named_columns_after_pickling(rng):
    dataframe = pd.DataFrame(make_correlated_data(rng, 80, 3) + 1e9, columns=list("abc"))
    parts = xpca.moments(dataframe[:7]), xpca.moments(dataframe[7:][list("cab")])
    merged = sum(pickle.loads(pickle.dumps(parts)))
    assert merged.feature_names == ("a", "b", "c")
    assert_close(
        xpca.fit(merged, 3).components, compute_reference(dataframe.values - 1e9).components
    )


def test_moments_beyond_memory_limit_are_rejected(monkeypatch):
    monkeypatch.setattr("xpca._core.moments.accumulation.get_memory_limit", lambda: 2**30)
    with pytest.raises(ValueError, match=r"6,000 columns.*1\.0 GiB.*columns="):
        xpca.moments(iter([np.broadcast_to(1.0, (5, 6000))]))
