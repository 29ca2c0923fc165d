import numpy as np
import pytest

from xpca._lib import chunking


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"stop": 10, "count": 3}, [(0, 3), (3, 6), (6, 10)]),
        ({"stop": 2, "count": 5}, [(0, 1), (1, 2)]),
        ({"stop": 10, "size": 4}, [(0, 4), (4, 8), (8, 10)]),
        ({"stop": 10, "size": 4, "start": 5}, [(5, 9), (9, 10)]),
        ({"stop": 10, "count": 2, "start": 6}, [(6, 8), (8, 10)]),
        ({"stop": 0, "count": 3}, []),
    ],
)
def test_split_range_covers_the_range(options, expected):
    assert [(part.start, part.stop) for part in chunking.split_range(**options)] == expected


@pytest.mark.parametrize(
    ("row_count", "options", "expected"),
    [
        (25, {}, [10, 10, 5]),
        (25, {"min_rows": 20}, [20, 5]),
        (23, {"row_multiple": 4}, [8, 8, 4, 3]),
        (25, {"copied_fraction": 0.5}, [20, 5]),
        (0, {}, [0]),
    ],
)
def test_row_blocks_have_bounded_size(monkeypatch, row_count, options, expected):
    monkeypatch.setattr(chunking, "BLOCK_SIZE", 30)
    x = np.arange(row_count * 3).reshape(row_count, 3)
    blocks = list(chunking.iter_row_blocks(x, **options))
    assert [len(block) for block in blocks] == expected
    assert np.array_equal(np.concatenate(blocks), x)
