"""The public names of this package, which `xpca` imports on first use."""

from xpca._analysis.adequacy import Adequacy, adequacy
from xpca._analysis.bootstrap import Bootstrap, Interval, bootstrap
from xpca._analysis.cluster import Clusters, cluster
from xpca._analysis.fit_groups import fit_groups
from xpca._analysis.outliers import Outliers, outliers
from xpca._analysis.parallel_analysis import ParallelAnalysis, parallel_analysis
from xpca._analysis.pcr import Regression, pcr
from xpca._analysis.quality import Quality, quality
from xpca._analysis.rolling import rolling
from xpca._analysis.rotate import Rotation, rotate
from xpca._analysis.screen_variables import Screening, screen_variables
from xpca._analysis.variance_inflation import variance_inflation

__all__ = [
    "Adequacy",
    "Bootstrap",
    "Clusters",
    "Interval",
    "Outliers",
    "ParallelAnalysis",
    "Quality",
    "Regression",
    "Rotation",
    "Screening",
    "adequacy",
    "bootstrap",
    "cluster",
    "fit_groups",
    "outliers",
    "parallel_analysis",
    "pcr",
    "quality",
    "rolling",
    "rotate",
    "screen_variables",
    "variance_inflation",
]
