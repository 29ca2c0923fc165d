"""Corrupt saved models, and use those that still load: python -m tests.fuzzing SEED COUNT

Runs under a memory limit, and prints the numbers of rejected and accepted files.
"""

import contextlib
import json
import resource
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import psutil

import xpca

MEMORY_HEADROOM_BYTES = 2**30
METADATA_VALUES = [
    *(None, True, -1, 0, 2, 2**62, 10**30, 0.5, 1e308),
    *("", "all", "text", "M8[s]", "V99999999999"),
    *([], {}, [[]], ["a"] * 4, [0, 0, 1, 2], {"a": 1}),
]
ARRAY_MUTATIONS = [
    lambda array: array * 0,
    lambda array: array * -1,
    lambda array: array * 1e308,
    lambda array: array * np.nan,
    lambda array: array.astype("f4"),
    lambda array: array.astype(bool),
    lambda array: array[None],
    lambda array: array.T,
    lambda array: np.atleast_1d(array)[:0],
    lambda array: np.atleast_1d(array)[..., 1:],
]


def choose_item(items, rng):
    return items[rng.integers(len(items))]


def mutate_json(value, rng):
    """Replace one randomly chosen node of a JSON value."""
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.05:
        return choose_item(METADATA_VALUES, rng)
    key = choose_item(list(value) if isinstance(value, dict) else range(len(value)), rng)
    value[key] = mutate_json(value[key], rng)
    return value


def corrupt_file(path, rng):
    with np.load(path) as archive:
        arrays = dict(archive)
    metadata = json.loads(arrays.pop("metadata").tobytes())
    name = rng.choice(list(arrays))
    match rng.choice(["metadata", "delete", "array"], p=[0.4, 0.2, 0.4]):
        case "metadata":
            metadata = mutate_json(metadata, rng)
        case "delete":
            del arrays[name]
        case "array":
            arrays[name] = choose_item(ARRAY_MUTATIONS, rng)(arrays[name])
    np.savez(path, metadata=np.frombuffer(json.dumps(metadata).encode(), np.uint8), **arrays)


def main(seed, count):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((40, 4))
    incomplete = np.where(rng.random(x.shape) < 0.05, np.nan, x)
    models = [
        xpca.fit(x, columns=[3, 0, 1]),
        xpca.fit(incomplete, 2, missing="pairwise", sample_weight=rng.integers(1, 3, 40)),
        xpca.fit(x[:3] * 1e200),
        xpca.fit_groups(x, list("ab") * 20),
        xpca.rolling(x, 20, 10, sign="continuous"),
    ]
    memory_limit = psutil.Process().memory_info().vms + MEMORY_HEADROOM_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (memory_limit, memory_limit))
    warnings.simplefilter("ignore")
    rejected_count = 0
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.npz")
        for _ in range(count):
            choose_item(models, rng).save(path)
            corrupt_file(path, rng)
            try:
                model = xpca.load(path)
            except ValueError:
                rejected_count += 1
                continue
            with contextlib.suppress(ValueError):
                repr(model), model.groups, model.loadings, model.n_samples
                model.select(1).ranking(x)
                model.save(path)
    print(rejected_count, count - rejected_count)


if __name__ == "__main__":
    main(seed=int(sys.argv[1]), count=int(sys.argv[2]))
