import numpy as np
import pandas as pd
import pytest

import xpca
from tests.libraries import assert_close
from tests.references import make_correlated_data


@pytest.fixture
def frame(rng):
    return pd.DataFrame(make_correlated_data(rng, 40, 3), columns=list("abc"))


@pytest.mark.parametrize("name", ["licenses_2020.csv", "licences.txt", "readme_scores.tsv"])
def test_data_file_named_like_a_document_is_read(frame, tmp_path, name):
    frame[:15].to_csv(tmp_path / "drivers.csv", index=False)
    frame[15:].to_csv(tmp_path / name, index=False)
    (tmp_path / "LICENSE").write_text("Copyright 2020. Permission is granted, free of charge.")
    assert_close(xpca.covariance(tmp_path), frame.cov())


@pytest.mark.parametrize("name", ["_2020.csv", "key.xlsx", "more.json"])
def test_unread_file_with_numbers_is_named_in_a_warning(frame, tmp_path, name):
    frame.to_csv(tmp_path / "x.csv", index=False)
    frame.to_json(tmp_path / name)
    with pytest.warns(xpca.ReadingWarning, match=name):
        assert xpca.fit(tmp_path).n_samples == 40


@pytest.mark.filterwarnings("ignore:Files that hold numbers")
@pytest.mark.parametrize("target", ["2024", "2024/a.npy", "."], ids=["directory", "file", "cycle"])
def test_file_behind_a_symlink_is_read_once(frame, tmp_path, target):
    (tmp_path / "2024").mkdir()
    np.save(tmp_path / "2024" / "a.npy", frame)
    (tmp_path / "latest").symlink_to(target)
    assert xpca.fit(tmp_path).n_samples == 40
    assert xpca.fit([tmp_path / "2024", tmp_path / "latest"]).n_samples == 40


def test_repeated_path_is_read_again(frame, tmp_path):
    np.save(path := tmp_path / "a.npy", frame)
    assert xpca.fit([path, path]).n_samples == 80


@pytest.mark.parametrize(
    ("table_format", "marker"),
    [
        ("Delta", "_delta_log/0.json"),
        ("Hudi", ".hoodie/hoodie.properties"),
        ("Iceberg", "metadata/v1.metadata.json"),
    ],
)
@pytest.mark.parametrize("directory", [".", "table", "table/data"])
def test_table_with_superseded_files_is_refused(frame, tmp_path, table_format, marker, directory):
    for name in marker, "data/0.parquet":
        (tmp_path / "table" / name).parent.mkdir(parents=True)
        frame.to_parquet(tmp_path / "table" / name)
    with pytest.raises(ValueError, match=f"{table_format} table"):
        xpca.fit(tmp_path / directory)
