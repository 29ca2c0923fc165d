from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import xpca
from tests.libraries import assert_close
from tests.references import compute_reference, make_correlated_data


def test_repr_shows_eigenvalues_and_rates(lib):
    x = [[1.0, 20], [2, 10], [3, 40], [4, 30], [5, 50]]
    lines = repr(xpca.fit(lib.asarray(x))).splitlines()
    assert lines[0] == "PCA of 5 rows x 2 variables, keeping 1 of 2 components"
    assert lines[2].split() == ["PC1", "1.8000", "90.00%", "90.00%", "*"]
    assert lines[3].split() == ["PC2", "0.2000", "10.00%", "100.00%"]
    assert "batch (2,)" in repr(xpca.fit(lib.asarray([x, x])))


def test_repr_of_groups_shows_the_first_groups_and_marks_invalid_ones(rng):
    x = make_correlated_data(rng, 250, 3)
    x[10, 0] = np.inf
    with pytest.warns(xpca.InvalidMemberWarning):
        lines = repr(xpca.fit_groups(x, np.arange(250) // 10, n_components=2)).splitlines()
    expected_rates = [f"{rate:.2%}" for rate in compute_reference(x[:10]).rates]
    assert lines[0].startswith("PCA of 25 groups, 24 valid")
    assert lines[2].split() == ["0", "10", "2", *expected_rates]
    assert lines[3].split() == ["1", "10", "invalid"]
    assert lines[-1] == "... and 5 more"


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_dataframe_tables_have_labels_and_values(rng, library):
    module, x = pytest.importorskip(library), make_correlated_data(rng, 30, 3)
    model, expected = xpca.fit(pd.DataFrame(x, columns=list("abc")), 2), compute_reference(x)
    eigenvalues, loadings = model.eigenvalue_table(library), model.loading_table(library)
    expected_type = module.Table if library == "pyarrow" else module.DataFrame
    assert type(eigenvalues) is type(loadings) is expected_type
    if library == "pandas":
        eigenvalues, loadings = eigenvalues.reset_index(), loadings.reset_index()
    assert np.asarray(eigenvalues["component"]).tolist() == ["PC1", "PC2", "PC3"]
    assert np.asarray(eigenvalues["kept"]).tolist() == [True, True, False]
    assert_close(np.asarray(eigenvalues["cumulative_rate"]), np.cumsum(expected.rates))
    assert np.asarray(loadings["variable"]).tolist() == ["a", "b", "c"]
    assert_close(np.asarray(loadings["PC2"]), np.corrcoef(x.T, expected.scores[:, 1])[-1, :3])


def test_tables_of_arrays_are_labeled_by_column_index(lib, rng):
    model = xpca.fit(lib.asarray(make_correlated_data(rng, 2, 30, 4)), 2, columns=[3, 1])
    assert list(model[0].loading_table().index) == [3, 1]
    with pytest.raises(ValueError, match=r"model\[i\]"):
        model.eigenvalue_table()
    with pytest.raises(ValueError, match="library must be"):
        model[0].eigenvalue_table("excel")
    assert model._repr_html_() is None


def test_html_has_two_truncated_tables_with_escaped_labels(rng):
    names = ["<script>alert(1)</script>", "R&D $ per $", *map(str, range(48))]
    model = xpca.fit(pd.DataFrame(make_correlated_data(rng, 90, 50), columns=names), 10)
    page = ElementTree.fromstring(model._repr_html_())
    eigenvalues, loadings = (
        [[cell.text for cell in row] for row in table.iter("tr")] for table in page.iter("table")
    )
    assert eigenvalues[1][:2] == ["PC1", f"{model.eigenvalues[0]:.4f}"]
    assert [row[0] for row in loadings[1:3]] == names[:2]
    assert (len(eigenvalues), len(loadings), len(loadings[0])) == (21, 21, 9)
    assert "... and 30 more... and 2 more columns" in "".join(page.itertext())
