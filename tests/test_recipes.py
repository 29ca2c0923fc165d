"""Check the results of the recipes in the manual against independent references."""

import os
import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import xpca
from tests.libraries import assert_close
from tests.references import ROOT, compute_reference, make_correlated_data, run_python

pytestmark = pytest.mark.slow

INTRODUCTION, *SECTIONS = (ROOT / "docs" / "recipes.md").read_text(encoding="utf-8").split("\n## ")
DISTRIBUTED_MAIN = """
import torch

def run_rank(rank):
    dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
    local_rows = torch.tensor(np.split(np.load("x.npy"), [30])[rank])
    fit_across_ranks(local_rows, 3).save(f"rank{rank}.npz")
    dist.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.spawn(run_rank, nprocs=2)
"""


def get_recipe_code(heading_prefix):
    (section,) = (section for section in SECTIONS if section.startswith(heading_prefix))
    return "\n".join(re.findall("```python\n(.*?)```", INTRODUCTION + section, re.DOTALL))


def run_recipe(heading_prefix):
    variables = {}
    exec(get_recipe_code(heading_prefix), variables)
    return SimpleNamespace(**variables)


def compute_centered_reference(x):
    return compute_reference(x, divisor=1)


def test_embedding_file_and_layer_give_the_scores(torch, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipe = run_recipe("Embeddings")
    expected = compute_centered_reference(recipe.vectors).scores[:, :16]
    reduced = recipe.pq.read_table("reduced.parquet").to_pydict()
    assert reduced["id"] == list(range(1000))
    assert_close(np.array(reduced["embedding"]), expected, 2e-3)
    assert_close(recipe.layer(torch.tensor(recipe.vectors)), expected, 1e-3)
    assert_close(xpca.load("projection.npz").transform(recipe.vectors), expected, 1e-3)


def test_anndata_scores_use_the_masked_genes():
    pytest.importorskip("anndata")
    adata = run_recipe("Single-cell").adata
    expected = compute_centered_reference(adata.X.toarray()[:, ::2]).scores[:, :10]
    assert_close(adata.obsm["X_pca"], expected, 1e-6)


def test_eofs_are_area_weighted_and_nan_over_land():
    pytest.importorskip("xarray")
    recipe = run_recipe("EOFs")
    sst = recipe.sst.values
    is_ocean = ~np.isnan(sst[0])
    weights = np.sqrt(np.cos(np.radians(recipe.sst.lat.values)))[:, None]
    expected = compute_centered_reference((sst * weights)[:, is_ocean])
    assert recipe.eofs.dims == ("mode", "lat", "lon")
    assert np.isnan(recipe.eofs.values[:, ~is_ocean]).all()
    assert_close(recipe.eofs.values[:, is_ocean], expected.components[:3], 1e-6)
    assert_close(recipe.time_series, expected.scores[:, :3], 1e-6)


def test_image_scores_keep_their_positions():
    recipe = run_recipe("Image")
    expected = compute_centered_reference(recipe.image.reshape(-1, 12)).scores
    assert_close(recipe.false_color[1, 2], expected[48 + 2, :3], 1e-8)
    expected = compute_centered_reference(recipe.features[5]).scores
    assert_close(recipe.feature_maps[5, 1, 2], expected[14 + 2, :3], 1e-6)


def test_normals_of_a_sphere_are_radial():
    recipe = run_recipe("Surface normals")
    assert np.abs(np.vecdot(recipe.normals, recipe.points)).min() > 0.99
    assert recipe.surface_variation.max() < 0.01


def test_rolling_and_online_factors_are_exponentially_weighted():
    recipe = run_recipe("Rolling")
    covariance = np.cov(recipe.returns[-250:].T, aweights=0.5 ** (np.arange(250)[::-1] / 60))
    assert_close(recipe.market_share[-1], np.linalg.eigvalsh(covariance)[-1] / covariance.trace())
    ages = np.repeat(np.arange(151)[::-1], [250] + [5] * 150)
    covariance = np.cov(recipe.returns.T, aweights=0.5 ** (ages * 5 / 60))
    expected = np.linalg.eigvalsh(covariance)[::-1] / covariance.trace()
    assert_close(recipe.latest.contribution_rate, expected)


def test_refit_excludes_the_corrupted_rows():
    recipe = run_recipe("A refit")
    assert recipe.flagged[:10].all()
    assert recipe.flagged[10:].mean() < 0.05
    expected = compute_centered_reference(recipe.X[~recipe.flagged])
    assert_close(recipe.model.components, expected.components[:2], 1e-8)


@pytest.mark.skipif(sys.platform != "linux", reason="the loopback interface is named lo")
def test_every_distributed_rank_gets_the_model_of_all_rows(torch, rng, tmp_path):
    x = make_correlated_data(rng, 100, 5)
    np.save(tmp_path / "x.npy", x)
    (tmp_path / "main.py").write_text(get_recipe_code("Merging") + DISTRIBUTED_MAIN)
    environment = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
    run_python("main.py", cwd=tmp_path, env=environment)
    expected = compute_centered_reference(x).scores[:, :3]
    for rank in range(2):
        assert_close(xpca.load(tmp_path / f"rank{rank}.npz").transform(x), expected)
