import struct

import numpy as np
import pytest
import scipy.io
import scipy.sparse

import xpca
from tests.libraries import assert_close
from tests.references import compute_reference, make_correlated_data


@pytest.fixture
def values(rng):
    return make_correlated_data(rng, 40, 5)


def append_object(path):
    """Append a variable of the opaque class, as which MATLAB saves a string or a table."""

    def encode_element(data_type, data):
        return struct.pack("<II", data_type, len(data)) + data + bytes(-len(data) % 8)

    def encode_flags(matlab_class):
        return encode_element(6, struct.pack("<II", matlab_class, 0))

    names = b"".join(encode_element(1, name) for name in (b"s", b"MCOS", b"string"))
    shape = encode_element(5, struct.pack("<ii", 1, 1))
    reference = encode_flags(13) + shape + encode_element(1, b"") + encode_element(6, bytes(4))
    with path.open("ab") as file:
        file.write(encode_element(14, encode_flags(17) + names + encode_element(14, reference)))


def make_cell_array(*items):
    cells = np.empty((1, len(items)), object)
    for index, item in enumerate(items):
        cells[0, index] = item
    return cells


@pytest.mark.parametrize(
    ("name", "wrap"),
    [
        ("x", np.asarray),
        ("x", scipy.sparse.csc_array),
        ("x.train.data", lambda values: {"train": {"data": values, "note": "text"}}),
        ("x{2}", lambda values: make_cell_array("text", values)),
    ],
)
def test_largest_matrix_is_read_and_the_others_are_named(values, tmp_path, name, wrap):
    scipy.io.savemat(path := tmp_path / "x.mat", {"y": values[:, :1], "x": wrap(values), "s": "a"})
    with pytest.warns(xpca.ReadingWarning, match="also hold numbers: 'y'"):
        model = xpca.fit(path, 2, flip=["X2"])
    assert_close(model.eigenvalues, compute_reference(values).eigenvalues)
    assert_close(xpca.fit(xpca.Sheet(path, name)).mean, values.mean(axis=0))


def test_objects_do_not_hide_the_matrix(values, tmp_path):
    scipy.io.savemat(path := tmp_path / "x.mat", {"x": values})
    append_object(path)
    assert_close(xpca.fit(path).mean, values.mean(axis=0))


def test_label_vector_does_not_replace_unreadable_data(values, tmp_path):
    scipy.io.savemat(table := tmp_path / "table.mat", {"y": values[:, :1]})
    append_object(table)
    images = tmp_path / "images.mat"
    scipy.io.savemat(images, {"y": values[:, :1], "x": np.ones((40, 3, 3))})
    for path in table, images:
        with pytest.raises(ValueError, match="no numeric matrix"):
            xpca.fit(path)


def test_ascii_mat_file_is_read_as_text(values, tmp_path):
    np.savetxt(path := tmp_path / "x.mat", values)
    assert_close(xpca.fit(path).mean, values.mean(axis=0))
