import gzip

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import xpca
from tests.libraries import assert_close
from tests.references import STATES, compute_reference, make_correlated_data
from xpca._data.files import delimited, parquet
from xpca._data.streams import base


def write_arrow_stream(frame, path):
    data = pa.Table.from_pandas(frame)
    with pa.ipc.new_stream(path, data.schema) as writer:
        writer.write_table(data, max_chunksize=3)


NAMED_WRITERS = {
    "x.csv": lambda frame, path: frame.to_csv(path, index=False),
    "x.csv.gz": lambda frame, path: frame.to_csv(path),
    "x.parquet": lambda frame, path: frame.to_parquet(path),
    "groups.parquet": lambda frame, path: frame.to_parquet(path, row_group_size=17),
    "x.feather": lambda frame, path: frame.reset_index(drop=True).to_feather(path),
    "x.arrows": write_arrow_stream,
}
UNNAMED_WRITERS = {
    "rows.npy": lambda frame, path: np.save(path, np.ascontiguousarray(frame, ">f8")),
    "columns.npy": lambda frame, path: np.save(path, np.asfortranarray(frame)),
}
WRITERS = NAMED_WRITERS | UNNAMED_WRITERS


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    monkeypatch.setattr(base, "CHUNK_BYTES", 2000)
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 3000)
    monkeypatch.setattr(delimited, "MIN_ARROW_BYTES", 2000)
    monkeypatch.setattr(parquet, "MAX_WHOLE_GROUP_ROWS", 100)


@pytest.fixture
def frame(rng):
    return pd.DataFrame(make_correlated_data(rng, 400, 4), columns=list("abcd"))


@pytest.fixture
def write_frame(tmp_path):
    def write_frame(frame, name, prefix=""):
        WRITERS[name](frame, tmp_path / (prefix + name))
        return tmp_path / (prefix + name)

    return write_frame


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_matches_the_in_memory_result(frame, write_frame, name):
    path, expected, progress = write_frame(frame, name), compute_reference(frame.values), []
    model = xpca.fit(path, 2, progress=lambda done, total: progress.append(done))
    assert model.feature_names == (tuple("abcd") if name in NAMED_WRITERS else None)
    assert (len(progress) > 3, progress[-1], sorted(progress)) == (True, 400, progress)
    assert_close(model.transform(str(path)), expected.scores[:, :2])
    assert_close(model.transform(frame.values), expected.scores[:, :2])
    assert_close(xpca.fit(frame, 2).composite(path), expected.composite(2))
    assert_close(xpca.fit(frame.values, 2).composite(path), expected.composite(2))
    assert np.array_equal(model.ranking(path), model.ranking(frame))
    columns = ["d", "a"] if name in NAMED_WRITERS else [3, 0]
    assert_close(xpca.covariance(path, columns=columns), frame[["d", "a"]].cov())


@pytest.mark.parametrize("name", NAMED_WRITERS)
def test_files_are_matched_by_name(frame, write_frame, name):
    first, second = (
        write_frame(frame[:150], name, "1"),
        write_frame(frame[150:][list("dbca")], name, "2"),
    )
    assert_close(xpca.covariance([write_frame(frame[:0], name, "0"), first, second]), frame.cov())
    with pytest.raises(ValueError, match=rf"3{name}, which starts at row 150 .*lacks: 'e'"):
        xpca.fit(
            [write_frame(frame[:150], "x.parquet"), write_frame(frame.assign(e=1.5), name, "3")]
        )
    with pytest.raises(ValueError, match=rf"4{name}.*lacks columns of .*: 'c'"):
        xpca.fit([first, write_frame(frame.drop(columns="c"), name, "4")])


@pytest.mark.parametrize("name", WRITERS)
def test_invalid_value_is_located_in_its_file(frame, write_frame, name):
    model, frame.iloc[333, 2] = xpca.fit(frame), np.nan
    paths = [write_frame(frame[:150], name, "1"), write_frame(frame[150:], name, "2")]
    location = rf"row 183 of .*2{name}, which is row 333 of all"
    for call in xpca.fit, model.transform:
        with pytest.raises(
            ValueError, match=f"(?s)2{name}: .*'c'.* line 185" if "csv" in name else location
        ):
            call(paths)


def test_directory_is_read_in_natural_order(frame, tmp_path):
    for i in range(12):
        (directory := tmp_path / f"day{i // 6}").mkdir(exist_ok=True)
        frame[35 * i : 35 * (i + 1)].to_parquet(directory / f"part.{i}.parquet")
    for other in "_SUCCESS", ".part.0.parquet.crc", "README.md":
        (tmp_path / other).write_text("other")
    assert_close(
        xpca.fit(tmp_path, 2).transform(tmp_path), compute_reference(frame.values).scores[:, :2]
    )
    frame.to_csv(tmp_path / "scores.csv")
    with pytest.raises(ValueError, match="both CSV and Parquet"):
        xpca.fit(tmp_path)


def test_every_numeric_type_is_read(rng, tmp_path):
    x = np.round(make_correlated_data(rng, 50, 4))
    x[:, 3] = x[:, 3] > np.median(x[:, 3])
    types = pa.float32(), pa.int16(), pa.decimal128(9, 2), pa.bool_()
    columns = [
        pa.array(column).cast(arrow_type) for column, arrow_type in zip(x.T, types, strict=True)
    ]
    pa.table(columns, names=list("abcd")).to_pandas().to_parquet(tmp_path / "x.parquet")
    assert_close(xpca.covariance(tmp_path / "x.parquet"), np.cov(x.T))


def test_dtype_is_that_of_the_widest_file(frame, write_frame):
    float32_path = write_frame(frame.astype("float32"), "x.parquet", "float32_path")
    assert xpca.fit(float32_path).eigenvalues.dtype == np.float32
    combined = np.r_[frame.astype("float32"), frame]
    assert_close(xpca.covariance([float32_path, write_frame(frame, "x.csv")]), np.cov(combined.T))


@pytest.mark.parametrize("name", ["x.csv", "x.parquet", "x.feather"])
@pytest.mark.parametrize("labels", [[f"r{i}" for i in range(400)], range(400)])
def test_label_column_is_excluded_with_a_warning(frame, write_frame, name, labels):
    path = write_frame(pd.concat([pd.DataFrame({"who": labels}), frame], axis=1), name)
    with pytest.warns(xpca.LabelColumnWarning, match="'who'"):
        model = xpca.fit(path, 2)
    assert_close(model.transform(path), compute_reference(frame.values).scores[:, :2])
    assert xpca.fit(path, columns=["b", "a"]).feature_names == ("b", "a")


def test_saved_index_is_not_a_variable(frame, write_frame):
    shuffled = frame.sample(frac=1, random_state=0)
    for name in "x.parquet", "x.arrows", "x.csv.gz":
        assert_close(xpca.covariance(write_frame(shuffled, name)), frame.cov())


@pytest.mark.parametrize("name", ["x.csv", "x.parquet", "x.feather"])
def test_text_columns_are_excluded_with_a_warning(frame, write_frame, name):
    frame = frame.assign(town=[f"t{index}" for index in range(400)], zone="east")
    with pytest.warns(xpca.ReadingWarning) as caught:
        assert xpca.fit(write_frame(frame, name)).feature_names == tuple("abcd")
    assert ["'town'" in str(caught[0].message), "'zone'" in str(caught[1].message)] == [True, True]


def test_line_numbers_count_empty_lines_and_breaks_in_cells(rng, tmp_path):
    rows = [f'"a\nb, {i}",{a},{b}\n\n' for i, (a, b) in enumerate(rng.random((2000, 2)))]
    path = tmp_path / "x.csv"
    path.write_text("name,a,b\n" + "".join(rows))
    assert xpca.moments(path, columns=["a", "b"]).n_samples == 2000
    path.write_text("name,a,b\n" + "".join(rows) + "last,1,x\n")
    with pytest.raises(ValueError, match=r"'b': 'x', first in line 6002 .'last'."):
        xpca.fit(path, columns=["a", "b"])


def test_unlabeled_total_in_a_long_file_is_refused(rng, write_frame):
    frame = pd.DataFrame(rng.random((3000, 3)), columns=list("abc"))
    frame.loc[3000] = frame.sum()
    with pytest.raises(ValueError, match="Line 3002 is the total"):
        xpca.fit(write_frame(frame, "x.csv"))


@pytest.mark.parametrize("name", [name for name in WRITERS if name != "x.csv"])
def test_truncated_file_is_refused(frame, write_frame, name):
    path = write_frame(frame, name)
    path.write_bytes(path.read_bytes()[:-77])
    with pytest.raises(ValueError, match=rf"{name}: .*truncated"):
        xpca.fit(path)


def test_files_that_are_not_tables_are_refused(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([[{}, 1]]))
    np.save(tmp_path / "batch.npy", np.ones((2, 3, 4)))
    np.savez(tmp_path / "model.npz", a=1)
    (tmp_path / "wrong.parquet").write_bytes(STATES.read_bytes())
    (tmp_path / "noise.csv.gz").write_bytes(gzip.compress(b"a,b\n1,2\n")[:10] + b"\xff" * 50)
    with (tmp_path / "two.npy").open("wb") as file:
        np.save(file, np.eye(3))
        np.save(file, np.eye(3))
    for name, message in {
        "objects.npy": "never loaded",
        "batch.npy": "mmap_mode",
        "model.npz": "not supported",
        "wrong.parquet": "not in the Parquet format",
        "noise.csv.gz": "damaged",
        "two.npy": "several arrays",
    }.items():
        with pytest.raises(ValueError, match=f"{name}: .*{message}"):
            xpca.fit(tmp_path / name)
    with pytest.raises(FileNotFoundError, match="nowhere"):
        xpca.fit(tmp_path / "nowhere.csv")


def test_text_files_in_a_directory_can_have_any_suffix(frame, tmp_path):
    for name, rows in ("a.csv", frame[:100]), ("b.csv.1", frame[100:200]), ("c", frame[200:]):
        rows.to_csv(tmp_path / name, index=False)
    assert_close(xpca.covariance(tmp_path), frame.cov())


def test_partition_key_is_named_in_a_warning(frame, tmp_path):
    frame.assign(year=np.arange(400) % 2).to_parquet(tmp_path, partition_cols=["year"])
    with pytest.warns(xpca.LabelColumnWarning, match="'year'"):
        assert_close(xpca.covariance(tmp_path), frame.cov())


def test_empty_row_keeps_unlabeled_scores_aligned(tmp_path):
    (path := tmp_path / "x.csv").write_text("a,b\n5,2\n3,7\n,\n4,1\n9,8\n")
    model = xpca.fit(path, 1, missing="drop")
    assert (model.n_samples, (model.ranking(path) == 0).tolist()) == (4, [0, 0, 1, 0, 0])
