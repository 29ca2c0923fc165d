import numpy as np
import pytest

from xpca._backends.cpu.elementwise import map_elementwise


@pytest.mark.parametrize(
    "shape", [(5, 3), (5001, 1), (100_003, 7), (900, 301), (3, 200_001), (3, 701, 45, 4)]
)
def test_blocked_evaluation_equals_direct_evaluation(rng, shape):
    x = rng.integers(0, 9, shape, "int16")
    per_column, per_row = rng.random((*shape[:-2], 1, shape[-1])), rng.random((*shape[:-1], 1))
    for view in x, np.asfortranarray(x), np.repeat(x, 2, axis=-1)[..., ::-2]:
        for operand in per_column, per_row:
            expected = view + operand
            assert np.array_equal(map_elementwise(np.add, view, operand, dtype=float), expected)
            assert np.array_equal(map_elementwise(np.add, view + 0.0, operand), expected)
