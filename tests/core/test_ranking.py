import numpy as np
import pytest

import xpca
from tests.libraries import to_numpy
from tests.references import make_correlated_data
from xpca._backends import dispatch
from xpca._core.ranking import rank_scores


def test_rank_is_count_of_higher_scores_plus_one(lib, rng):
    scores = rng.integers(-3, 4, (2, 3, 25)).astype(float)
    scores[rng.random(scores.shape) < 0.2], scores[1, 1], scores[1, 2] = np.nan, np.nan, 1
    higher_count = (scores[..., None, :] > scores[..., :, None]).sum(axis=-1)
    assert np.array_equal(
        to_numpy(rank_scores(lib.asarray(scores))), np.where(np.isnan(scores), 0, higher_count + 1)
    )


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(("n", "m"), [(37, 11), (1001, 3), (4097, 70), (70_001, 9)])
def test_equal_rows_tie_at_any_index(kernels, rng, dtype, order, n, m):
    row_indices = np.arange(n) % 7
    x = np.asarray(make_correlated_data(rng, 7, m)[row_indices], dtype, order)
    ranks = xpca.fit(x).ranking(x)
    assert np.array_equal(ranks, ranks[row_indices])


def test_equal_rows_tie_in_every_namespace(lib, rng):
    row_indices = np.arange(203) % 7
    x = lib.asarray(make_correlated_data(rng, 7, 19)[row_indices], "float32")
    ranks = to_numpy(xpca.fit(x).ranking(x))
    assert np.array_equal(ranks, ranks[row_indices])


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("container", [list, iter])
def test_equal_rows_tie_across_chunks_of_different_sizes(rng, monkeypatch, container, dtype):
    monkeypatch.setattr(dispatch, "NUMBA_MIN_SIZE", 2**18)
    row_indices = np.arange(30_007) % 7
    x = make_correlated_data(rng, 7, 23)[row_indices].astype(dtype)
    chunks = [x[:3], np.asfortranarray(x[3:7]), x[7:30_000], x[30_000:]]
    ranks = xpca.fit(x[:7], 5).ranking(container(chunks))
    assert np.array_equal(ranks, ranks[row_indices])


@pytest.mark.parametrize("method", ["composite", "ranking"])
@pytest.mark.parametrize(("row_count", "is_portable"), [(100, True), (40_000, False)])
def test_stream_uses_one_kernel_that_suits_its_size(
    rng, monkeypatch, method, row_count, is_portable
):
    x = make_correlated_data(rng, row_count, 8)
    model, kernel_names, run = xpca.fit(x[:100], 3), [], dispatch.Kernel.run
    expected = getattr(model, method)(x)

    def record_kernel(kernel, *arguments):
        kernel_names.append(kernel.name)
        return run(kernel, *arguments)

    monkeypatch.setattr(dispatch.Kernel, "run", record_kernel)
    actual = np.hstack(getattr(model, method)([x[:-3], x[-3:]]))
    np.testing.assert_allclose(actual, expected, atol=1e-12)
    assert len(set(kernel_names)) == 1
    assert (kernel_names[0] == "portable") == is_portable
