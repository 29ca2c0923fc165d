import pytest

import xpca
from tests.analysis.cases import R_RESULTS, STATES_DATA
from tests.libraries import assert_close
from tests.references import TOLERANCE


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_fractions_match_factominer(lib, dtype):
    x = lib.asarray(STATES_DATA, dtype)
    actual = xpca.quality(xpca.fit(x, 3), x)
    for name in "variable_cos2", "variable_contributions", "row_cos2", "row_contributions":
        expected = R_RESULTS[name]
        values = getattr(actual, name)[: len(expected), :]
        assert_close(values, expected, max(TOLERANCE[dtype], 1e-7), like=x)


def test_row_statistics_are_none_without_rows():
    actual = xpca.quality(xpca.fit(STATES_DATA, 3))
    assert actual.row_cos2 is None
    assert actual.row_contributions is None
