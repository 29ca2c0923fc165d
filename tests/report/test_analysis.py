import pickle
import re

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.stats import zscore

import xpca
from tests.analysis.cases import R_RESULTS
from tests.libraries import assert_close
from tests.references import STATES, compute_reference
from tests.report.cases import STATES_FRAME, STATES_VALUES
from xpca._core.composite import CONVENTIONS

FLIP = ["Illiteracy", "Murder"]
FLIPPED_VALUES = STATES_VALUES * [1, -1, 1, -1, 1, 1, 1]
FEATURES = list(STATES_FRAME)[1:]


@pytest.mark.parametrize(
    "data", [STATES, STATES_FRAME, STATES_FRAME.set_index("State"), pl.read_csv(STATES)]
)
def test_textbook_workflow_matches_reference(data):
    actual, expected = xpca.analyze(data, flip=FLIP), compute_reference(FLIPPED_VALUES)
    assert actual.labels == list(STATES_FRAME.State)
    assert actual.features == FEATURES
    assert_close(actual.scores, expected.scores[:, :4])
    assert_close(actual.composite, expected.composite(4))
    assert_close(actual.correlation, np.corrcoef(FLIPPED_VALUES.T))
    assert actual.adequacy.kmo == pytest.approx(R_RESULTS["kmo"])
    descriptive = actual.table("descriptive")[["mean", "std. dev.", "minimum", "maximum"]]
    statistics = STATES_FRAME[FEATURES].agg(["mean", "std", "min", "max"])
    assert_close(descriptive.to_numpy(), statistics.to_numpy().T)
    assert repr(pickle.loads(pickle.dumps(actual))) == repr(actual)


def test_array_of_any_namespace_gives_numpy_results(lib):
    actual = xpca.analyze(lib.asarray(STATES_VALUES), 2)
    assert (actual.labels[0], actual.features[0]) == ("1", "0")
    assert_close(actual.scores, compute_reference(STATES_VALUES).scores[:, :2])


def test_leading_year_column_is_the_label_unless_selected():
    frame = STATES_FRAME.assign(State=range(1961, 2011)).rename(columns={"State": "Year"})
    assert xpca.analyze(frame).labels[0] == "1961"
    assert xpca.analyze(frame, label="Frost").labels[0] == "20"
    assert "'Year' holds years" in xpca.analyze(frame, columns=["Year", "Area"]).cautions[-1]


def test_summary_row_of_a_dataframe_is_excluded():
    total = pd.DataFrame([["Total", *STATES_VALUES.sum(axis=0)]], columns=STATES_FRAME.columns)
    actual = xpca.analyze(pd.concat([STATES_FRAME, total], ignore_index=True))
    assert_close(actual.model.eigenvalues, compute_reference(STATES_VALUES).eigenvalues)
    assert any("Total" in note for note in actual.notes)


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_printed_scores_and_weights_reproduce_the_composite(convention):
    analysis = xpca.analyze(STATES, flip=FLIP, rotation="promax", convention=convention)
    standardized = zscore(FLIPPED_VALUES, ddof=1)
    assert_close(analysis.table("standardized").to_numpy(), standardized)
    document = analysis.to_dict()
    for prefix, part in ("", document), ("rotated_", document["rotation"]):
        ranking = analysis.table(f"{prefix}ranking")
        scores, composite = ranking.iloc[:, 2:].to_numpy(), ranking["composite"].to_numpy()
        assert_close(scores @ part["component_weights"], composite)
        assert_close(standardized @ analysis.table(f"{prefix}weights")["weight"].values, composite)
        assert np.allclose(scores.std(axis=0, ddof=1), 1) == convention.startswith("standardized")
        assert_close(np.array(part["scores"]), scores)


@pytest.mark.parametrize("convention", [None, "standardized-rescaled"])
def test_printed_formulas_reproduce_the_scores(convention):
    analysis = xpca.analyze(STATES, flip=FLIP, rotation="promax", convention=convention)
    standardized = zscore(FLIPPED_VALUES, ddof=1)
    values = {f"Z{index + 1}": column for index, column in enumerate(standardized.T)}
    composites = []
    for name, formula in re.findall(r"^(\w+) = (.* [A-Z]+\d+)$", repr(analysis), re.M):
        terms = re.findall(r"(-? ?[\d.]+) (\w+)", formula)
        values[name] = sum(float(factor.replace(" ", "")) * values[key] for factor, key in terms)
        if name == "composite":
            composites.append(values[name])
    rotated = analysis.to_dict()["rotation"]
    assert_close(values["PC3"], analysis.scores[:, 2], 1e-3)
    assert_close(values["RC2"], np.array(rotated["scores"])[:, 1], 1e-3)
    assert_close(composites, [analysis.composite] * 2 + [rotated["composite"]] * 2, 1e-3)


def test_optional_steps_match_the_analysis_functions():
    options = {"rotation": "varimax", "intervals": True, "clusters": 3, "target": "Income"}
    analysis = xpca.analyze(STATES, 3, columns=FEATURES[1:], flip=["Murder"], **options)
    values, actual = STATES_VALUES[:, 1:], analysis.to_dict()
    model = xpca.fit(values, 3, flip=[2])
    assert_close(actual["rotation"]["loadings"], xpca.rotate(model).loadings)
    assert_close(actual["intervals"]["ranks"]["low"], xpca.bootstrap(values, 3, flip=[2]).ranks.low)
    assert_close(actual["clusters"]["labels"], xpca.cluster(model, values, 3).labels + 1)
    assert_close(actual["regression"]["coef"], xpca.pcr(values, STATES_VALUES[:, 0], 3).coef)
    expected_columns = ["rank", "composite", "best rank", "worst rank", "cluster"]
    assert list(analysis.table("ranking"))[:5] == expected_columns
    assert "Report this ranking with the rotated loadings" in repr(analysis)


def test_tables_for_papers():
    analysis = xpca.analyze(STATES, 3, rotation="varimax")
    expected = compute_reference(STATES_VALUES)
    variance = analysis.table("total_variance")
    assert_close(variance["Initial eigenvalues: total"].to_numpy(), expected.eigenvalues)
    assert variance.notna().sum().tolist() == [7] * 3 + [3] * 6
    cumulative = variance["Rotation sums of squares: cumulative %"]
    assert cumulative.iloc[2] == pytest.approx(expected.rates[:3].sum())
    scores = zscore(STATES_VALUES, ddof=1) @ analysis.table("score_coefficients").to_numpy()
    assert_close(scores, zscore(expected.scores[:, :3], ddof=1))
    chi2 = -(49 - 19 / 6) * np.log(expected.eigenvalues).sum()
    statistics = analysis.table("kmo_bartlett", "polars")["value"].to_list()
    assert statistics[:3] == pytest.approx([R_RESULTS["kmo"], chi2, 21])


def test_centered_scale_reports_covariances_and_variable_correlations():
    analysis = xpca.analyze(STATES, 2, scale="center", flip=FLIP)
    assert_close(analysis.table("covariance").iloc[:, 1:].to_numpy(), np.cov(FLIPPED_VALUES.T))
    expected = np.corrcoef(FLIPPED_VALUES.T, analysis.scores.T)[:7, 7:]
    assert_close(analysis.table("variable_correlations").to_numpy(), expected)
    assert "Covariance matrix" not in repr(xpca.analyze(STATES))


def test_uncentered_fit_keeps_the_ordinary_descriptive_statistics():
    analysis = xpca.analyze(STATES, 2, scale="none")
    expected = STATES_FRAME[FEATURES].agg(["count", "mean", "std"]).to_numpy().T
    assert_close(analysis.table("descriptive")[["count", "mean", "std. dev."]].to_numpy(), expected)
    assert_close(analysis.table("standardized").to_numpy(), STATES_VALUES)
    assert "not centered" in analysis.notes[-1]


def test_screening_removes_variables_and_keeps_their_symbols():
    analysis = xpca.analyze(STATES, 2, screen=0.3, flip=FLIP)
    expected = xpca.screen_variables(STATES_FRAME[FEATURES], 0.3)
    assert 2 < len(analysis.features) < len(FEATURES)
    assert analysis.features == expected.kept
    assert list(analysis.table("screening").index) == expected.dropped
    indices = [FEATURES.index(name) for name in expected.kept]
    assert analysis.to_dict()["symbols"] == [f"X{index + 1}" for index in indices]
    assert_close(analysis.composite, compute_reference(FLIPPED_VALUES[:, indices]).composite(2))


def test_reversed_component_is_negated_everywhere():
    default = xpca.analyze(STATES, 3, rotation="varimax")
    actual = xpca.analyze(STATES, 3, rotation="varimax", reverse_components=[2], intervals=True)
    signs = np.array([1, -1, 1])
    for name in "eigenvectors", "loadings", "score_coefficients":
        expected = default.table(name).iloc[:, :3].to_numpy() * signs
        assert_close(actual.table(name).iloc[:, :3].to_numpy(), expected)
    assert_close(actual.composite, default.scores * signs @ default.model.contribution_rate[:3])
    assert_close(actual.bootstrap.ranks.estimate, actual.ranking)
    assert_close(actual.rotation.loadings, default.rotation.loadings, 1e-6)


def test_reversed_rotated_component_changes_only_the_rotated_results():
    default = xpca.analyze(STATES, 3, rotation="promax").to_dict()
    actual = xpca.analyze(STATES, 3, rotation="promax", reverse_components="RC3").to_dict()
    scores = np.array(default["rotation"]["scores"]) * [1, 1, -1]
    assert_close(actual["rotation"]["scores"], scores)
    assert_close(actual["rotation"]["composite"], scores @ default["rotation"]["component_weights"])
    assert actual["composite"] == default["composite"]


@pytest.mark.parametrize(
    ("options", "features", "flipped"),
    [
        ({"exclude": "Area", "flip": "X4"}, FEATURES[:6], ["Murder"]),
        ({"exclude": ["X2"], "flip": ["x4"]}, [FEATURES[0], *FEATURES[2:]], ["Murder"]),
        ({"columns": ["X7", "Frost"], "flip": "X7"}, ["Area", "Frost"], ["Area"]),
        (
            {"columns": "Area\uff0cFrost", "flip": "X2\u3001X1"},
            ["Area", "Frost"],
            ["Frost", "Area"],
        ),
    ],
)
def test_column_lists_accept_symbols_and_full_width_commas(options, features, flipped):
    analysis = xpca.analyze(STATES, **options)
    assert (analysis.features, analysis.flipped) == (features, flipped)


def test_column_names_take_precedence_over_symbols_and_separators():
    frame = STATES_FRAME.rename(columns={"Income": "收入\uff0c元", "Area": "X2"})
    analysis = xpca.analyze(frame, flip="收入\uff0c元\uff0cX2")
    assert analysis.flipped == ["收入\uff0c元", "X2"]


def test_exclude_applies_to_arrays_and_chunks():
    expected = compute_reference(STATES_VALUES[:, [4, 2]]).eigenvalues
    for data in STATES_VALUES, iter([STATES_VALUES[:20], STATES_VALUES[20:]]):
        analysis = xpca.analyze(data, columns=[4, 0, 2], exclude=[0])
        assert analysis.features == ["4", "2"]
        assert_close(analysis.model.eigenvalues, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"flip": "X8"}, "symbols are X1 to X7"),
        ({"exclude": "X1", "flip": "X1"}, "'Income' is not a selected variable"),
        ({"columns": "Area", "exclude": "X1"}, "removes every variable"),
        ({"reverse_components": 0}, "counted from 1"),
        ({"reverse_components": 6}, "`n_components=6`"),
        ({"reverse_components": "RC1"}, "needs `rotation`"),
        ({"plot_components": (1, 1)}, "two different"),
        ({"plot_components": (1, 8)}, "has only 7"),
        ({"screen": 2}, "at most 1"),
        ({"group": "Stat"}, "Did you mean 'State'"),
        ({"lang": "fr"}, "must be one of"),
    ],
)
def test_invalid_argument_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        xpca.analyze(STATES, **options)


def test_singular_matrix_does_not_stop_the_report():
    dependent = STATES_FRAME.assign(twice=2 * STATES_FRAME.Frost)
    assert re.search(r"dependent:\s+'Frost',\s+'twice'", repr(xpca.analyze(dependent)))
    assert "too few variables or complete rows" in repr(xpca.analyze(STATES_FRAME[:5]))


def test_notes_describe_weights_and_imputed_values():
    income = STATES_FRAME.Income.where(STATES_FRAME.index > 2)
    frame = STATES_FRAME.assign(Income=income, n=2)
    notes = xpca.analyze(frame, sample_weight="n", missing="mean").notes
    assert "total weight of 100." in notes[-2]
    assert notes[-1].startswith("Missing values are replaced")
    assert len(xpca.analyze(STATES_FRAME, missing="mean").notes) == 1


def test_twelve_variables_fit_in_one_text_table(rng):
    assert "not shown" not in repr(xpca.analyze(rng.standard_normal((30, 12)), "all"))


def test_report_on_thousands_of_variables_is_short(rng):
    assert len(repr(xpca.analyze(rng.standard_normal((40, 3000)))).splitlines()) < 320


def test_bootstrap_and_clusters_keep_the_row_labels():
    result = xpca.analyze(STATES, intervals=True, clusters=2)
    expected = list(pd.read_csv(STATES)["State"])
    assert list(result.bootstrap.table("ranks").index) == expected
    assert list(result.clusters.table("rows").index) == expected
