"""Datasets for the tests of reports, plots and commands."""

import pandas as pd

from tests.references import ROOT, STATES, make_correlated_data

STATES_FRAME = pd.read_csv(STATES)
STATES_VALUES = STATES_FRAME.iloc[:, 1:].to_numpy(float)
IRIS = ROOT / "examples" / "iris.csv"
IRIS_FRAME = pd.read_csv(IRIS)


def make_panel(rng, entity_count=6, period_count=4):
    """Return a dataframe with the columns province, year and a to d."""
    keys = [[f"省{index}" for index in range(entity_count)], range(2018, 2018 + period_count)]
    index = pd.MultiIndex.from_product(keys, names=["province", "year"])
    values = make_correlated_data(rng, len(index), 4)
    return pd.DataFrame(values, index, list("abcd")).reset_index()
