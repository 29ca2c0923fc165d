from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

import xpca
from tests.analysis.cases import STATES_DATA, make_factor_data
from tests.libraries import assert_close
from tests.references import STATES, compute_reference, make_correlated_data


class ReferenceScreening(NamedTuple):
    kept: list
    dropped: list
    eigenvalues: list


def screen_by_refitting(x, threshold):
    result = ReferenceScreening(kept=list(range(x.shape[1])), dropped=[], eigenvalues=[])
    while True:
        reference = compute_reference(x[:, result.kept])
        if reference.eigenvalues[-1] >= threshold:
            return result
        magnitudes = np.abs(reference.components[-1]).round(9)
        result.dropped.append(result.kept.pop(np.flatnonzero(magnitudes == magnitudes.max())[-1]))
        result.eigenvalues.append(reference.eigenvalues[-1])


@pytest.mark.parametrize("threshold", [0.1, 0.7])
def test_screening_matches_refitting_the_rows(lib, rng, threshold):
    x = make_correlated_data(rng, 120, 7)
    data = lib.asarray(x)
    actual, expected = xpca.screen_variables(data, threshold), screen_by_refitting(x, threshold)
    assert (actual.kept, actual.dropped) == (expected.kept, expected.dropped)
    assert [drop.eigenvalue for drop in actual.drops] == pytest.approx(expected.eigenvalues)
    expected_eigenvalues = compute_reference(x[:, expected.kept]).eigenvalues
    assert_close(actual.model.eigenvalues, expected_eigenvalues, like=data)


def test_partial_eigensolver_matches_refitting_the_rows(rng):
    x = make_factor_data(rng, 300, 10, 7)
    assert xpca.screen_variables(x).dropped == screen_by_refitting(x, 0.7).dropped


def test_names_reasons_and_flips_are_preserved():
    frame, flipped = pd.read_csv(STATES, index_col=0).assign(flat=1), ["Illiteracy", "Murder"]
    actual = xpca.screen_variables(frame, flip=flipped, n_components=1)
    expected = screen_by_refitting(STATES_DATA, 0.7)
    assert actual.kept == list(frame.columns[expected.kept])
    assert actual.dropped == ["flat", *frame.columns[expected.dropped]]
    assert actual.reasons["flat"] == "It is constant."
    assert "of the smallest component" in actual.reasons[actual.dropped[1]]
    model = xpca.fit(frame[actual.kept], 1, flip=[name for name in flipped if name in actual.kept])
    assert_close(actual.model.composite(frame), model.composite(frame))


@pytest.mark.parametrize("solver", ["jacobi", "library"])
def test_first_of_duplicate_columns_is_kept(rng, solver):
    x = rng.standard_normal((500, 3))[:, [0, 1, 0, 2, 1, 0]]
    actual = xpca.screen_variables(x, solver=solver)
    assert actual.kept == [0, 1, 3]
    assert (actual.drops[0].variable, actual.drops[0].partners) == (5, (0, 2))


def test_threshold_is_relative_to_the_mean_eigenvalue(rng):
    x = make_factor_data(rng, 400, 3, 2, 0.05) * 1000
    kept = xpca.screen_variables(x, 0.5, scale="center").kept
    assert [index // 2 for index in kept] == [0, 1, 2]
    kept = xpca.screen_variables(x, columns=[5, 4, 1], scale=[900, 1000, 1100]).kept
    assert sorted(index // 2 for index in kept) == [0, 2]


def test_integer_column_names_index_the_dataframe():
    frame = pd.DataFrame(STATES_DATA, columns=range(2001, 2008))
    expected = STATES_DATA[:, screen_by_refitting(STATES_DATA, 0.7).kept]
    assert np.array_equal(frame[xpca.screen_variables(frame).kept], expected)
