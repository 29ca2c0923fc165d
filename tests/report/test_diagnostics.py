import re

import numpy as np
import pandas as pd

import xpca
from tests.analysis.cases import make_factor_data
from tests.references import STATES, compute_reference
from tests.report.cases import IRIS, STATES_FRAME, STATES_VALUES

FLIP = ["Illiteracy", "Murder"]


def test_negative_weight_suggests_flip(rng):
    frame = pd.DataFrame(make_factor_data(rng, 80, 1, 5) * [1, 1, 1, -1, 1], columns=list("abcde"))
    (caution,) = xpca.analyze(frame, 1).cautions
    assert re.match("Negative weight for 'd':.* `flip`", caution)
    assert xpca.analyze(frame, 1, flip=["d"]).cautions == []
    assert "'a', although it is in `flip`" in xpca.analyze(frame, 1, flip=["a", "d"]).cautions[0]


def test_unstable_sign_gives_the_rank_shift_and_the_option():
    analysis = xpca.analyze(STATES, flip=FLIP)
    expected = compute_reference(STATES_VALUES * [1, -1, 1, -1, 1, 1, 1])
    opposite = expected.composite(4) - 2 * expected.rates[2] * expected.scores[:, 2]
    shift = np.abs(np.argsort(np.argsort(-opposite)) + 1 - analysis.ranking).max()
    (caution,) = analysis.cautions
    assert re.match(rf"The sign of PC3 .* up to {shift}\..*`reverse_components=\[3\]`", caution)
    assert "sign" not in " ".join(xpca.analyze(STATES, flip=FLIP, reverse_components=3).cautions)


def test_unstable_sign_is_not_reported_if_no_rank_depends_on_it(rng):
    values = np.arange(10.0)[:, None] + 0.01 * rng.standard_normal((10, 2))
    assert xpca.analyze(values, 2).cautions == []
    assert "The sign of PC2" in xpca.analyze(STATES_VALUES[:, [0, 4]], 2).cautions[-1]


def test_tied_eigenvalues_and_uncorrelated_variables():
    text = " ".join(xpca.analyze(np.array(list(np.ndindex(2, 2, 2))), 2).cautions)
    assert "PC2 and PC3 have nearly equal eigenvalues (1 and 1)" in text
    assert "`n_components=3`" in text
    assert "Bartlett's test finds no significant correlation" in text


def test_indicators_in_rows_suggest_transpose(tmp_path):
    path = tmp_path / "yearbook.csv"
    STATES_FRAME.set_index("State")[:12].T.to_csv(path)
    assert "`transpose=True`" in xpca.analyze(path).cautions[0]
    for data in xpca.Sheet(path, transpose=True), STATES, IRIS:
        assert "transpose" not in " ".join(xpca.analyze(data).cautions)
