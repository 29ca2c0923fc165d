"""Benchmarks. Run them from the repository root, for example ``python -m benchmarks.cpu``.

``XPCA_BENCHMARK_QUICK=1`` uses tiny inputs, to test the scripts. Those timings are meaningless.
"""

import os

# These variables restrict the baselines' BLAS to older instructions. NumPy reads them on import.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)
