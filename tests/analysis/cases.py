"""Data and reference results that the analysis tests share."""

import json
from pathlib import Path

import numpy as np

from tests.references import STATES

R_RESULTS = json.loads(Path(__file__).with_name("from_r.json").read_text(encoding="utf-8"))
STATES_DATA = np.loadtxt(STATES, delimiter=",", skiprows=1, usecols=range(1, 8))
STATES_DATA.flags.writeable = False


def make_factor_data(rng, row_count, factor_count, columns_per_factor, noise=0.5):
    """Return independent factors, each measured by several noisy columns."""
    signal = np.repeat(rng.standard_normal((row_count, factor_count)), columns_per_factor, axis=1)
    return signal + noise * rng.standard_normal(signal.shape)


def make_covariance_factor(rng, eigenvalues):
    """Return F such that ``standard_normal((n, m)) @ F`` has these population eigenvalues."""
    rotation = np.linalg.qr(rng.standard_normal((len(eigenvalues), len(eigenvalues)))).Q
    return np.sqrt(eigenvalues)[:, None] * rotation


def make_survey_weights(rng, row_count):
    """Return integer expansion factors with a design effect of about 1.6."""
    return np.ceil(500 * rng.lognormal(0, 0.7, row_count))


def report_rate(name, outcomes):
    """Return the mean of `outcomes`, and print it for ``pytest -rP``."""
    rate = float(np.mean(outcomes))
    print(f"{name}: {rate:.1%}")
    return rate


def compute_zscores(x):
    return (x - x.mean(axis=0)) / x.std(axis=0, ddof=1)
