"""The JSON output keeps every key and value of version 0.3.0."""

import json
from pathlib import Path

import pandas as pd
import pytest

import xpca
from tests.references import STATES

# The output of version 0.3.0 for the analysis in the test below.
RELEASED = json.loads(Path(__file__).with_name("released_0.3.0.json").read_text(encoding="utf-8"))
# Message wording and resampled limits are not part of the format.
KEYS_WITH_UNPINNED_VALUES = {"notes", "cautions", "low", "high", "sign_flips"}


def assert_contains(actual, expected, path):
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{path}.{key}"
            if key in KEYS_WITH_UNPINNED_VALUES:
                assert isinstance(actual[key], list), f"{path}.{key}"
            else:
                assert_contains(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list):
        for index, (item, value) in enumerate(zip(actual, expected, strict=True)):
            assert_contains(item, value, f"{path}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=1e-6), path
    else:
        assert (type(actual), actual) == (type(expected), expected), path


def test_released_keys_and_values_are_unchanged():
    analysis = xpca.analyze(
        pd.read_csv(STATES).head(12),
        2,
        columns=["Illiteracy", "LifeExp", "Murder", "HSGrad"],
        flip=["Murder"],
        target="Income",
        rotation="varimax",
        intervals=True,
        clusters=2,
    )
    assert_contains(json.loads(json.dumps(analysis.to_dict(), allow_nan=False)), RELEASED, "json")


def test_results_that_were_not_requested_are_null():
    actual = xpca.analyze(STATES).to_dict()
    assert [actual[key] for key in ("rotation", "intervals", "clusters", "regression")] == [
        None
    ] * 4
