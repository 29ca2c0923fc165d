"""Drop-in replacements for the decomposition estimators of scikit-learn, which this imports."""

from xpca._lib.errors import import_optional

import_optional("sklearn", extra="sklearn", purpose="xpca.sklearn")

from xpca.sklearn._pca import PCA, IncrementalPCA
from xpca.sklearn._truncated_svd import TruncatedSVD

__all__ = ["PCA", "IncrementalPCA", "TruncatedSVD"]
