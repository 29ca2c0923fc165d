"""Fast and accurate principal component analysis on NumPy, CuPy, PyTorch and JAX."""

__lazy_modules__ = ["xpca._analysis.api", "xpca._data.files.sheet_options", "xpca._report.analysis"]

import importlib
from types import ModuleType

from xpca._analysis.api import (
    Adequacy,
    Bootstrap,
    Clusters,
    Interval,
    Outliers,
    ParallelAnalysis,
    Quality,
    Regression,
    Rotation,
    Screening,
    adequacy,
    bootstrap,
    cluster,
    fit_groups,
    outliers,
    parallel_analysis,
    pcr,
    quality,
    rolling,
    rotate,
    screen_variables,
    variance_inflation,
)
from xpca._core.moments.moments import Moments
from xpca._data.files.sheet_options import Sheet
from xpca._fit.eigh import eigh
from xpca._fit.fit import fit
from xpca._fit.steps import correlation, covariance, moments, standardize
from xpca._lib.errors import (
    BackendWarning,
    ConstantColumnWarning,
    ConvergenceError,
    ConvergenceWarning,
    DeviceError,
    FontWarning,
    IndefiniteMatrixWarning,
    InvalidMemberWarning,
    LabelColumnWarning,
    PrecisionWarning,
    ReadingWarning,
    XpcaWarning,
)
from xpca._model.model import Model, load
from xpca._report.analysis import Analysis, analyze

__version__ = "0.4.1"

__all__ = [
    "Adequacy",
    "Analysis",
    "BackendWarning",
    "Bootstrap",
    "Clusters",
    "ConstantColumnWarning",
    "ConvergenceError",
    "ConvergenceWarning",
    "DeviceError",
    "FontWarning",
    "IndefiniteMatrixWarning",
    "Interval",
    "InvalidMemberWarning",
    "LabelColumnWarning",
    "Model",
    "Moments",
    "Outliers",
    "ParallelAnalysis",
    "PrecisionWarning",
    "Quality",
    "ReadingWarning",
    "Regression",
    "Rotation",
    "Screening",
    "Sheet",
    "XpcaWarning",
    "adequacy",
    "analyze",
    "bootstrap",
    "cluster",
    "correlation",
    "covariance",
    "eigh",
    "fit",
    "fit_groups",
    "load",
    "moments",
    "outliers",
    "parallel_analysis",
    "pcr",
    "quality",
    "rolling",
    "rotate",
    "screen_variables",
    "standardize",
    "variance_inflation",
]


def __getattr__(name: str) -> ModuleType:
    """Import `xpca.plot` on first use, since it requires the optional Matplotlib."""
    if name == "plot":
        return importlib.import_module("xpca.plot")
    raise AttributeError(f"module 'xpca' has no attribute {name!r}")
