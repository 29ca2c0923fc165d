import numpy as np
import pytest

import xpca
from tests.libraries import assert_close, to_numpy
from tests.references import compute_reference, make_correlated_data

STEP_FUNCTIONS = [xpca.fit, xpca.moments, xpca.correlation, xpca.standardize]


@pytest.mark.parametrize("function", STEP_FUNCTIONS)
@pytest.mark.parametrize(("value", "description"), [(np.nan, "NaN"), (-np.inf, "infinite")])
def test_nonfinite_value_error_names_column_and_row(lib, rng, function, value, description):
    data = make_correlated_data(rng, 50, 4)
    data[17, 3] = data[40, 0] = value
    with pytest.raises(
        ValueError, match=rf"Column 3 contains .*{description}.* row 17 .* 2 such.*remove"
    ):
        function(lib.asarray(data))


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("index", [(0, 0), (150_000, 6), (99_999, 3), (slice(None), 2)])
def test_every_kernel_detects_nonfinite_values(kernels, rng, value, index):
    x = rng.standard_normal((150_001, 7), "float32")
    x[:, 3] = 1  # a column that would otherwise be constant
    x[index] = value
    row = 0 if isinstance(index[0], slice) else index[0]
    with pytest.raises(ValueError, match=rf"Column {index[1]} .* row {row} "):
        xpca.fit(x)


def test_error_uses_input_index_of_selected_column(rng):
    x = make_correlated_data(rng, 20, 5)
    x[2, 0] = x[7, 4] = np.nan
    with pytest.raises(ValueError, match=r"Column 4 .* row 7 \(counting from 0\)\."):
        xpca.fit(x, columns=[4, 1])


def corrupt_batch(data):
    """Return a copy with NaN in element 1, a constant element 3 and infinity in element 4."""
    data = data.copy()
    data[1, 7, 2], data[3], data[4, 0, 0] = np.nan, 5.0, np.inf
    return data


def test_invalid_batch_elements_get_nan_and_one_warning(lib, rng):
    data = corrupt_batch(make_correlated_data(rng, 6, 30, 4))
    x = lib.asarray(data)
    with pytest.warns(
        xpca.InvalidMemberWarning, match=r"3 of 6 .*\[1\]: Column 2 .* row 7"
    ) as caught:
        model = xpca.fit(x)
    assert len(caught) == 1
    assert np.flatnonzero(~to_numpy(model.valid)).tolist() == [1, 3, 4]
    for values in model.eigenvalues, model.loadings, model.mean, model.scale, model.transform(x):
        assert np.isnan(to_numpy(values)[[1, 3, 4]]).all()
    assert not to_numpy(model.ranking(x))[[1, 3, 4]].any()
    assert not to_numpy(model.n_components)[[1, 3, 4]].any()
    assert_close(to_numpy(model.eigenvalues)[5], compute_reference(data[5]).eigenvalues)


@pytest.mark.parametrize("function", [xpca.correlation, xpca.standardize])
def test_step_functions_return_nan_for_invalid_batch_elements(lib, rng, function):
    with pytest.warns(xpca.InvalidMemberWarning):
        is_nan = np.isnan(
            to_numpy(function(lib.asarray(corrupt_batch(make_correlated_data(rng, 6, 30, 4)))))
        )
    assert is_nan[[1, 3, 4]].all()
    assert not is_nan[[0, 2, 5]].any()


def test_invalid_batch_elements_leave_others_bitwise_unchanged(kernels, rng):
    data = make_correlated_data(rng, 40, 30, 4)
    with pytest.warns(xpca.InvalidMemberWarning):
        model = xpca.fit(corrupt_batch(data), 2)
    assert np.array_equal(model.components[model.valid], xpca.fit(data, 2).components[model.valid])
