import io
import json
import sys
import zipfile

import numpy as np
import pandas as pd
import pytest

import xpca
from tests.libraries import assert_close, to_numpy
from tests.references import ROOT, STATES, compute_reference, make_correlated_data, run_python
from xpca._model.archive import is_model_file

SAVED_DIRECTORY = ROOT / "tests" / "saved"
ARRAY_ATTRIBUTES = (
    "eigenvalues contribution_rate components loadings correlations communalities "
    "composite_weights mean scale valid n_components"
)


@pytest.fixture
def path(tmp_path, rng):
    xpca.fit(make_correlated_data(rng, 40, 4), 2).save(tmp_path / "model.npz")
    return tmp_path / "model.npz"


def assert_models_equal(actual, expected):
    for name in ARRAY_ATTRIBUTES.split():
        np.testing.assert_array_equal(
            getattr(actual, name), to_numpy(getattr(expected, name)), strict=True
        )
    for name in "feature_names", "n_samples", "plan":
        assert getattr(actual, name) == getattr(expected, name)


def save_and_load(model, path, **options):
    model.save(path, **options)
    return xpca.load(path)


def read_contents(path):
    with np.load(path, allow_pickle=False) as archive:
        arrays = dict(archive)
    return json.loads(arrays.pop("metadata").tobytes()), arrays


def modify_file(path, metadata=(), save=np.savez, **arrays):
    """Replace metadata values and arrays. An array that is None is removed."""
    old_metadata, old_arrays = read_contents(path)
    encoded = np.frombuffer(json.dumps(old_metadata | dict(metadata)).encode(), np.uint8)
    arrays = {name: array for name, array in (old_arrays | arrays).items() if array is not None}
    save(path, metadata=encoded, **arrays)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_model_round_trips_between_namespaces(lib, rng, tmp_path, dtype):
    data = make_correlated_data(rng, 60, 5).astype(dtype)
    x, expected = lib.asarray(data), compute_reference(data[:, [3, 0, 1]] * [1, 1, -1]).scores
    loaded = save_and_load(xpca.fit(x, 2, columns=[3, 0, 1], flip=[1]), str(tmp_path / "model"))
    assert_close(loaded.transform(data), expected[:, :2], 1e-4, like=data)
    assert_close(loaded.select(3).to(lib.xp, lib.device).transform(x), expected, 1e-4, like=x)


@pytest.mark.filterwarnings("ignore::xpca.XpcaWarning")
def test_round_trip_is_exact(rng, path):
    x = make_correlated_data(rng, 3, 2, 40, 4)
    x[0, 1, 5, 2] = np.nan
    x[1, 0, :, 3] = 7
    x[2, 0] *= 1e200
    dataframe = pd.DataFrame(x[0, 0] + 1e12, columns=["a", "收入", "=1", "\n"])
    published = xpca.Moments.from_matrix(np.corrcoef(x[0, 0].T), 40)
    for data, rows in (x, x), (dataframe, x[0, 0] + 1e12), (published, x[0, 0]):
        model = xpca.fit(data, 0.9, sign="max")
        loaded = save_and_load(model, path)
        assert_models_equal(loaded, model)
        assert_models_equal(loaded.select("all"), model.select("all"))
        assert_models_equal(
            xpca.fit(loaded.moments + model.moments), xpca.fit(model.moments + model.moments)
        )
        np.testing.assert_array_equal(loaded.composite(rows), model.composite(rows))


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"missing": "pairwise"},
        {"missing": "mean"},
        {"missing": "drop", "sample_weight": np.linspace(0, 3, 40)},
        *[{"missing": "mean", "method": method} for method in ("gram", "svd", "iterative")],
    ],
)
def test_every_method_and_missing_policy_round_trips(rng, path, options, compact):
    x = make_correlated_data(rng, 40, 4) + 3 * rng.standard_normal((40, 4))
    x[3, 1] = x[9, 2] = np.nan
    model = xpca.fit(x, 2, **options)
    loaded = save_and_load(model, path, compact=compact)
    assert_models_equal(loaded, model)
    np.testing.assert_array_equal(loaded.transform(x), model.transform(x))
    if compact or "method" in options:
        assert loaded.moments is None
    else:
        assert_close(xpca.covariance(loaded.moments), xpca.covariance(model.moments))


def test_compact_file_is_about_the_size_of_the_components(rng, path):
    x = make_correlated_data(rng, 600, 300).astype("float32")
    model = xpca.fit(x, 100, method="covariance")
    loaded = save_and_load(model, path, compact=True)
    assert path.stat().st_size < 1.3 * model.components.nbytes
    assert_close(loaded.transform(x, whiten=True), model.transform(x, whiten=True), 1e-6, like=x)
    np.testing.assert_array_equal(loaded.select(7).components, model.components[:7])
    with pytest.raises(ValueError, match="stores only 100 components"):
        loaded.select(101)


def test_compact_batch_keeps_the_components_that_are_padded(rng, path):
    x = rng.standard_normal((2, 50, 4))
    x[0] += 5 * x[0, :, :1]
    model = xpca.fit(x, 0.7)
    assert model.n_components.tolist() == [1, 3]
    loaded = save_and_load(model, path, compact=True)
    assert_models_equal(loaded, model)
    assert_close(loaded.select(3).components[0], compute_reference(x[0]).components[:3])


@pytest.mark.parametrize("name", ["states-v1.npz", "states-compact-v3.npz"])
def test_sample_file_loads(name):
    """The sample files never change, because every release must read them."""
    model = xpca.load(SAVED_DIRECTORY / name)
    x = np.loadtxt(STATES, delimiter=",", skiprows=1, usecols=range(1, 8))
    expected = compute_reference(x * [1, -1, 1, -1, 1, 1, 1])
    assert (model.n_samples, model.n_components, model.feature_names[3]) == (50, 4, "Murder")
    assert_close(model.eigenvalues, expected.eigenvalues)
    assert_close(model.composite(STATES), expected.composite(4))
    if "compact" not in name:
        assert_close(model.select("all").transform(x), expected.scores)
        assert_close(xpca.covariance(model.moments), np.cov(x.T))
        assert_close(model.moments.max, x.max(axis=0))


def test_uncentered_sample_file_loads():
    model = xpca.load(SAVED_DIRECTORY / "states-uncentered-v3.npz")
    x = np.loadtxt(STATES, delimiter=",", skiprows=1, usecols=range(1, 8))
    _, singular_values, vectors = np.linalg.svd(x, full_matrices=False)
    assert model.n_samples == 50
    assert_close(model.eigenvalues, singular_values**2 / 49)
    assert_close(abs(model.transform(x)), abs(x @ vectors[:2].T))


@pytest.mark.parametrize("options", [{"missing": "em"}, {"missing": "em", "scale": "none"}])
@pytest.mark.parametrize("compact", [False, True])
def test_em_model_round_trips_in_version_3(rng, path, options, compact):
    x = rng.standard_normal((60, 2)) @ rng.standard_normal((2, 6))
    x += 0.1 * rng.standard_normal(x.shape)
    x[3, 1] = x[9, 2] = np.nan
    model = xpca.fit(x, 2, **options)
    loaded = save_and_load(model, path, compact=compact)
    assert read_contents(path)[0]["version"] == 3
    assert_models_equal(loaded, model)
    assert_close(loaded.impute(x), model.impute(x))
    assert_close(loaded.transform(x), model.transform(x))


@pytest.mark.parametrize("sample", sorted(SAVED_DIRECTORY.glob("*.npz")), ids=lambda p: p.name)
def test_saving_a_sample_file_again_writes_the_same_keys_and_values(sample, path):
    xpca.load(sample).save(path, compact="compact" in sample.name)
    np.testing.assert_equal(read_contents(path), read_contents(sample))


@pytest.mark.parametrize(("compact", "expected_version"), [(False, 1), (True, 3)])
def test_documented_formula_gives_the_scores(rng, path, compact, expected_version):
    x = make_correlated_data(rng, 40, 3) * [1, 1e200, 1]
    xpca.fit(x, 2, flip=[2]).save(path, compact=compact)
    metadata, arrays = read_contents(path)
    assert metadata["version"] == expected_version
    z = ((x - arrays["origin"]) / arrays.get("unit", 1) - arrays["offset"]) * arrays["gain"]
    assert_close(z @ arrays["components"].T, compute_reference(x * [1, 1e-200, -1]).scores[:, :2])


@pytest.mark.slow
def test_truncation_or_a_changed_byte_never_loads_a_different_model(path):
    contents, model = path.read_bytes(), xpca.load(path)
    for offset in range(0, len(contents), 7):
        path.write_bytes(contents[:offset])
        with pytest.raises(ValueError, match=r"model\.npz"):
            xpca.load(path)
        corrupted = bytearray(contents)
        corrupted[offset] ^= 0x81
        path.write_bytes(corrupted)
        try:
            loaded = xpca.load(path)
        except ValueError:
            continue
        assert_models_equal(loaded, model)
        assert loaded.moments is not None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metadata": {"version": 4}}, "version 4.*Upgrade"),
        ({"metadata": {"format": "other"}}, "not an xpca model"),
        ({"metadata": {"width": 10**30}}, "width"),
        ({"metadata": {"rows": -1}}, "rows"),
        ({"metadata": {"picked": [0, 1, 2, 9]}}, "picked"),
        ({"metadata": {"header": ["a"]}}, "header"),
        ({"metadata": {"plan": 3}}, "plan"),
        ({"gain": None}, "no array 'gain'"),
        ({"eigenvectors": None}, "no array 'eigenvectors'"),
        ({"gain": np.ones(5)}, "gain"),
        ({"gain": np.full(4, np.nan)}, "gain"),
        ({"gain": np.array([print] * 4)}, "pickle"),
        ({"save": np.savez_compressed}, "recompressed"),
    ],
)
def test_invalid_contents_are_rejected(path, changes, message):
    modify_file(path, **changes)
    with pytest.raises(ValueError, match=rf"model\.npz: .*{message}"):
        xpca.load(path)


def test_oversized_array_header_is_rejected_before_allocation(path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f8", "fortran_order": False, "shape": (10**9, 10**9)}
    )
    modify_file(path, gain=None)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("gain.npy", header.getvalue())
    with pytest.raises(ValueError, match=r"shape \(1000000000, 1000000000\)"):
        xpca.load(path)


def test_other_files_are_not_recognized_as_models(path, tmp_path):
    np.savez(tmp_path / "arrays.npz", a=np.eye(2))
    np.savez(tmp_path / "annotated.npz", metadata=np.arange(3))
    assert is_model_file(path)
    for other in tmp_path / "arrays.npz", tmp_path / "annotated.npz", STATES:
        assert not is_model_file(other)
        with pytest.raises(ValueError, match="not an xpca model"):
            xpca.load(other)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="requires RLIMIT_AS")
def test_fuzzed_files_are_rejected_or_usable(rng):
    result = run_python("-m", "tests.fuzzing", rng.integers(2**32), 300)
    assert min(map(int, result.stdout.split())) > 30
