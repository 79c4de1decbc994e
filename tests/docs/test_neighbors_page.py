"""The guide to neighbours, with its recipes that hand a graph to Scanpy, UMAP and HDBSCAN."""

import numpy as np
from sklearn import datasets
from sklearn.utils import Bunch

from tests.docs import pages
from tests.processes import python


def check_the_page():
    from scipy.spatial.distance import cdist
    from umap.umap_ import fuzzy_simplicial_set

    groups = np.arange(36) % 3
    rows = np.random.default_rng(0).random((36, 12)) * (np.arange(12) // 4 == groups[:, None])
    rows[3] = rows[0]
    pages.save_digits()
    datasets.load_digits = lambda: Bunch(images=rows.reshape(36, 3, 4).repeat(2, axis=1), data=rows, target=groups)
    names = pages.follow("guides/neighbors.md")
    adata, found, layout = names["adata"], names["found"], names["layout"]

    for labels in (adata.obs["leiden"], names["clusters"]):
        assert len({*zip(labels, groups, strict=True)}) == len({*labels}) == 3
    for picture in (adata.obsm["X_umap"], layout):
        assert (groups[cdist(picture, picture).argsort()[:, 1]] == groups).all()
    lists = np.c_[np.arange(36), found.indices], np.c_[np.zeros(36), found.distances]
    weights = fuzzy_simplicial_set(layout, found.k + 1, None, None, {}, *lists)[0]
    assert abs(weights - adata.obsp["connectivities"]).max() < 1e-3
    np.testing.assert_allclose(names["ranked"].distances, found.distances, rtol=2e-3, atol=1e-3)


def test_the_recipes_find_three_separate_groups(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # UMAP takes far longer to compile than to run on so few rows, so it alone is imported with Numba switched off.
    python(f"""
import sys
sys.path.insert(0, {str(pages.DOCS.parent)!r})
import numba
numba.config.DISABLE_JIT = True
import scanpy, umap
numba.config.DISABLE_JIT = False
from tests.docs.test_neighbors_page import check_the_page
check_the_page()
""")
