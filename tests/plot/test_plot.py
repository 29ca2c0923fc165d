import io
import itertools
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy.stats import chi2

import xpca
from tests.libraries import assert_close
from tests.references import STATES, compute_reference, make_correlated_data
from tests.report.cases import IRIS, IRIS_FRAME, STATES_VALUES, make_panel

plot = pytest.importorskip("xpca.plot")
FRAME = pd.read_csv(STATES, index_col=0)
EXPECTED = compute_reference(STATES_VALUES)
LONG_NAMES = [f"Expenditure on research and development, item {index}" for index in range(7)]


def make_axes(size=(7, 5.5)):
    from matplotlib.figure import Figure

    return Figure(size, layout="constrained").subplots()


@pytest.fixture
def ax():
    return make_axes()


def sort_rows(points):
    return np.array(sorted(map(tuple, np.asarray(points))))


def get_texts(artists):
    return [artist.get_text() for artist in artists if artist.get_text()]


def get_text_boxes(ax):
    from matplotlib.text import Text

    ax.figure.draw_without_rendering()
    return [Text.get_window_extent(text) for text in ax.texts if text.get_text()]


def test_scree_shows_eigenvalues(lib, ax):
    assert plot.scree(xpca.fit(lib.asarray(STATES_VALUES)), ax=ax) is ax
    assert_close([bar.get_height() for bar in ax.patches], EXPECTED.eigenvalues)
    assert get_texts(ax.texts) == [f"{value:.2f}" for value in EXPECTED.eigenvalues]
    rates = [float(text) for text in get_texts(ax.child_axes[0].get_xticklabels())]
    assert rates == pytest.approx(100 * EXPECTED.rates.cumsum(), abs=0.05)


def test_loadings_have_a_color_bar_and_mark_flipped_variables(ax):
    plot.loadings(xpca.fit(FRAME, 2, flip=["Frost"]), ax=ax)
    expected = xpca.fit(STATES_VALUES * [1, 1, 1, 1, 1, -1, 1], 2).loadings
    assert_close(np.asarray(ax.collections[0].get_array()), expected)
    assert get_texts(ax.get_yticklabels())[4:6] == ["HSGrad", "Frost (flipped)"]
    assert ax.collections[0].colorbar is not None


def test_circle_shows_correlations_with_a_component_that_is_not_kept(ax):
    plot.circle(xpca.fit(FRAME, 1), components=(0, 2), ax=ax)
    positions = {text.get_text(): text.xy for text in ax.texts}
    expected = np.corrcoef(STATES_VALUES.T, EXPECTED.scores.T)[:7, [7, 9]]
    assert_close([positions[name] for name in FRAME], expected)


def test_oblique_rotation_can_be_plotted(ax):
    rotation = xpca.rotate(xpca.fit(FRAME, 3), "promax")
    scores = rotation.transform(STATES_VALUES)[:, :2]
    plot.circle(rotation, ax=ax)
    positions = {text.get_text(): text.xy for text in ax.texts}
    assert_close(
        [positions[name] for name in FRAME], np.corrcoef(STATES_VALUES.T, scores.T)[:7, 7:]
    )
    ax = plot.biplot(rotation, FRAME, labels=False, ax=make_axes())
    assert_close(sort_rows(ax.collections[0].get_offsets()), sort_rows(scores))
    assert ax.get_xlabel().startswith("RC1")
    assert set(get_texts(ax.texts)) == set(FRAME)


def test_reversed_component_stays_reversed_beside_one_that_is_not_kept(ax):
    model = xpca.analyze(FRAME, 1, reverse_components=1).model
    plot.scores(model, FRAME, labels=False, ax=ax)
    expected = EXPECTED.scores[:, :2] * [-1, 1]
    assert_close(sort_rows(ax.collections[0].get_offsets()), sort_rows(expected))


@pytest.mark.parametrize(("names", "size"), [(list(FRAME), (7, 5.5)), (LONG_NAMES, (9, 4))])
def test_biplot_has_equal_axes_and_labels_that_cover_nothing(names, size):
    frame = FRAME.set_axis(names, axis=1)
    ax = plot.biplot(xpca.fit(frame, 2), frame, ax=make_axes(size))
    boxes = get_text_boxes(ax)
    origin, corner = ax.transData.transform([(0, 0), (1, 1)])
    assert corner[0] - origin[0] == pytest.approx(corner[1] - origin[1], rel=0.01)

    points = ax.collections[0].get_offsets()
    assert_close(sort_rows(points), sort_rows(EXPECTED.scores[:, :2]))
    text = " ".join(" ".join(get_texts(ax.texts)).split())
    assert all(name in text for name in names)
    assert len(boxes) > 25
    assert not any(first.overlaps(second) for first, second in itertools.combinations(boxes, 2))
    assert not any(box.count_contains(ax.transData.transform(points)) for box in boxes)
    assert all(ax.figure.bbox.count_contains(box.get_points()) == 2 for box in boxes)


def test_arrow_labels_avoid_a_dense_cloud(ax, rng):
    values = make_correlated_data(rng, 1500, 10)
    plot.biplot(xpca.fit(values, 2), values, labels=False, ax=ax)
    boxes = get_text_boxes(ax)
    points = ax.transData.transform(ax.collections[0].get_offsets())
    assert len(boxes) == 10
    assert not any(box.count_contains(points) for box in boxes)


def test_scores_by_group_show_names_literally(lib, ax):
    is_cold, values = STATES_VALUES[:, 5] > 100, lib.asarray(STATES_VALUES)
    groups = np.where(is_cold, "_cold $x^$", "warm")
    plot.scores(xpca.fit(values, 2), values, groups, labels=False, ax=ax)
    expected = sort_rows(EXPECTED.scores[is_cold, :2])
    assert_close(sort_rows(ax.collections[0].get_offsets()), expected)
    assert get_texts(ax.get_legend().get_texts()) == ["_cold $x^$", "warm"]
    ax.figure.draw_without_rendering()  # This fails if the name is parsed as mathematics.


@pytest.mark.filterwarnings("ignore::xpca.ReadingWarning")
@pytest.mark.parametrize(("function", "data"), [(plot.scores, IRIS), (plot.biplot, IRIS_FRAME)])
def test_groups_by_name_get_means_and_95_percent_ellipses(ax, function, data):
    values = IRIS_FRAME.iloc[:, :4]
    function(xpca.fit(values, 2), data, groups="species", labels=False, ax=ax)
    scores = compute_reference(values.to_numpy()).scores[100:, :2]
    assert_close(ax.lines[-1].get_xydata()[0], scores.mean(axis=0))
    boundary = ax.patches[-1].get_patch_transform().transform([(1, 0), (0, 1), (0.6, 0.8)])
    offsets = boundary - scores.mean(axis=0)
    distances = np.sum(offsets @ np.linalg.inv(np.cov(scores.T)) * offsets, axis=1)
    assert distances == pytest.approx([chi2.ppf(0.95, 2)] * 3)


def test_ellipses_can_be_turned_off(ax):
    values = IRIS_FRAME.iloc[:, :4]
    plot.scores(xpca.fit(values, 2), values, IRIS_FRAME.species, ellipse=False, labels=False, ax=ax)
    assert not ax.patches


def test_many_groups_are_labeled_at_their_means(ax):
    plot.scores(xpca.fit(FRAME, 2), FRAME, np.arange(50) // 2, labels=False, ax=ax)
    assert ax.get_legend() is None
    assert set(get_texts(ax.texts)) == set(map(str, range(25)))


def test_ranking_shows_composite_scores_in_order(ax):
    plot.ranking(xpca.fit(FRAME, 2), FRAME, ax=ax)
    composite = EXPECTED.composite(2)
    assert_close([bar.get_width() for bar in ax.patches], np.sort(composite)[::-1])
    assert get_texts(ax.get_yticklabels())[0] == f"{FRAME.index[np.argmax(composite)]} (1)"


def test_long_ranking_shows_intervals_at_both_ends(ax, rng):
    bootstrap = xpca.bootstrap(rng.standard_normal((90, 3)), 1, n_resamples=50)
    plot.ranking(bootstrap, ax=ax)
    rows = np.argsort(bootstrap.ranks.estimate)[np.r_[:30, -30:0]]
    limits = np.array(ax.collections[0].get_segments())[..., 0]
    assert_close(limits, np.c_[bootstrap.ranks.low, bootstrap.ranks.high][rows])


@pytest.mark.filterwarnings("ignore::xpca.FontWarning")
def test_panel_shows_scores_and_ranks_by_period(ax, rng):
    frame = make_panel(rng)
    values = frame[list("abcd")]
    plot.panel(xpca.fit(values, 2), frame, "province", "year", ax=ax)
    frame["composite"] = compute_reference(values.to_numpy()).composite(2)
    expected = frame.pivot(index="province", columns="year", values="composite")
    expected = expected.loc[expected.mean(axis=1).sort_values(ascending=False).index]
    assert get_texts(ax.get_yticklabels()) == list(expected.index)
    assert_close(np.asarray(ax.collections[0].get_array()), expected.to_numpy())
    ranks = expected.rank(ascending=False).to_numpy().ravel()
    assert list(map(int, get_texts(ax.texts))) == ranks.tolist()


def test_large_data_is_sampled_but_keeps_its_outermost_rows(ax, rng):
    values = rng.standard_normal((50_000, 2))
    values[123] = 40
    plot.scores(xpca.fit(values, 2), values, ax=ax)
    assert 1900 < len(ax.collections[0].get_offsets()) <= 2000
    assert ax.texts[0].get_text() == "123"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"components": (0, 7)}, "`components` must be two different indices from 0 to 6"),
        ({"components": (1, 1)}, "`components` must be two different"),
        ({"ellipse": 95}, "`ellipse` must be a bool or a level"),
        ({"labels": ["a"]}, "`labels` must have length n_samples=50"),
        ({"groups": "region"}, "`groups`: column 'region' not found"),
    ],
)
def test_invalid_argument_is_named(ax, options, message):
    with pytest.raises(ValueError, match=message):
        plot.scores(xpca.fit(FRAME, 1), FRAME, ax=ax, **options)


def test_chinese_is_drawn_or_a_font_is_requested(ax, monkeypatch):
    from xpca.plot import _text

    model = xpca.fit(FRAME.rename(columns={"Income": "收入"}))
    if _text.find_cjk_fonts():
        with warnings.catch_warnings(action="error", category=UserWarning):  # a missing glyph
            plot.circle(model, ax=ax, lang="zh").figure.savefig(io.BytesIO())
    monkeypatch.setattr(_text, "find_cjk_fonts", list)
    with pytest.warns(xpca.FontWarning, match="Noto Sans CJK"):
        plot.loadings(model, ax=make_axes())
