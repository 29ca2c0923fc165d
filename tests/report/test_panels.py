import numpy as np
import pandas as pd
import pytest

import xpca
from tests.libraries import assert_close
from tests.references import compute_reference
from tests.report.cases import IRIS, IRIS_FRAME, make_panel
from xpca._analysis.common.panel import encode_labels, rank_within_groups

VARIABLES = list("abcd")


def add_reference_columns(frame):
    composite = compute_reference(frame[VARIABLES].to_numpy()).composite(2)
    frame = frame.assign(composite=composite)
    return frame.assign(rank=frame.groupby("year").composite.rank(ascending=False))


def test_ranks_within_groups_match_pandas_with_ties_and_missing_values(rng):
    scores = rng.choice([-1.0, 0.0, 0.5, 2.0, np.nan], 200)
    codes = rng.integers(-1, 5, 200)
    grouped = pd.Series(scores).groupby(np.where(codes < 0, np.nan, codes))
    expected = grouped.rank(method="min", ascending=False).fillna(0)
    assert rank_within_groups(scores, codes).tolist() == expected.tolist()


def test_labels_are_sorted_naturally():
    keys = encode_labels(["Q10", "", "Q9", "0.5", "0.25"], "period")
    assert (keys.names, keys.codes.tolist()) == (["0.25", "0.5", "Q9", "Q10"], [3, -1, 2, 1, 0])


def test_unbalanced_panel_is_ranked_within_each_period(rng):
    frame = make_panel(rng).drop(index=[1, 10]).sample(frac=1, random_state=0, ignore_index=True)
    analysis, expected = xpca.analyze(frame, 2, rank_by="year"), add_reference_columns(frame)
    assert analysis.ranking.tolist() == expected["rank"].tolist()
    for name, column in ("panel_scores", "composite"), ("panel_ranks", "rank"):
        table = expected.pivot(index="province", columns="year", values=column)
        np.testing.assert_allclose(analysis.table(name), table)
    assert "nan" not in repr(analysis)


def test_every_label_column_reaches_every_output(rng, tmp_path):
    frame = make_panel(rng).assign(region=list("NS") * 12)
    frame.to_csv(tmp_path / "panel.csv", index=False)
    analysis = xpca.analyze(tmp_path / "panel.csv")
    analysis.save(tmp_path / "scores.csv")
    names = ["province", "year", "region"]
    assert pd.read_csv(tmp_path / "scores.csv")[names].equals(frame[names])
    assert analysis.table("ranking").index.names == names
    assert list(analysis.to_dict()["label_columns"]) == names
    assert analysis.labels[1] == "省0 2019"
    assert "`rank_by='year'`" in " ".join(analysis.cautions)

    from_file, from_frame = analysis.to_dict(), xpca.analyze(frame).to_dict()
    for key in "labels", "label_columns", "features", "ranking", "cautions":
        assert from_frame[key] == from_file[key]


def test_row_with_a_missing_period_has_no_rank(rng):
    frame = make_panel(rng).astype({"year": float})
    frame.loc[5, "year"] = np.nan
    analysis = xpca.analyze(frame, rank_by="year", columns=["a", "b"])
    assert np.flatnonzero(analysis.ranking == 0).tolist() == [5]
    assert list(analysis.table("panel_ranks")) == ["2018", "2019", "2020", "2021"]


def test_entity_is_found_beside_a_unique_id(rng):
    frame = make_panel(rng)
    frame.insert(0, "id", [f"r{index}" for index in range(len(frame))])
    analysis = xpca.analyze(frame, rank_by="year")
    assert analysis.labels[0] == "r0"
    assert analysis.table("panel_ranks").shape == (6, 4)


def test_rank_intervals_are_within_each_period(rng):
    analysis = xpca.analyze(make_panel(rng, 8), 2, rank_by="year", intervals=True)
    ranks = analysis.bootstrap.ranks
    assert ranks.estimate.tolist() == analysis.ranking.tolist()
    assert ranks.high.max() == 8


def test_group_means_match_pandas():
    analysis = xpca.analyze(IRIS, 2, group="species")
    scores = compute_reference(IRIS_FRAME.iloc[:, :4].to_numpy()).scores[:, :2]
    expected = pd.DataFrame(scores).groupby(IRIS_FRAME.species).mean()
    actual = analysis.table("groups")
    assert list(actual.index) == list(expected.index)
    assert analysis.table("ranking").index[1] == ("2", "setosa")
    assert actual["count"].tolist() == [50] * 3
    assert_close(actual[["PC1", "PC2"]].to_numpy(), expected.to_numpy())


def test_numeric_group_column_is_not_a_variable(rng):
    frame = make_panel(rng)[VARIABLES].assign(dose=[10, 2, 5] * 8)
    analysis = xpca.analyze(frame, group="dose")
    assert analysis.features == VARIABLES
    assert analysis.to_dict()["groups"]["names"] == ["2", "5", "10"]


def test_column_name_is_rejected_for_an_array(rng):
    with pytest.raises(ValueError, match="Pass one value for each row"):
        xpca.analyze(rng.standard_normal((9, 3)), rank_by="year")
