"""The recipes that hand a graph to Scanpy, UMAP and HDBSCAN."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

import dsink

PAGE = Path(__file__).parents[2] / "docs" / "neighbors.md"
CHECKS = """
from scipy.spatial.distance import cdist
from umap.umap_ import fuzzy_simplicial_set

groups = np.arange(36) % 3
for labels in (cells.obs["leiden"], clusters):
    assert len({*zip(labels, groups)}) == len({*labels}) == 3
for picture in (cells.obsm["X_umap"], layout):
    assert (groups[cdist(picture, picture).argsort()[:, 1]] == groups).all()
lists = np.c_[np.arange(36), found.indices], np.c_[np.zeros(36), found.distances]
weights = fuzzy_simplicial_set(layout, found.k + 1, None, None, {}, *lists)[0]
assert abs(weights - cells.obsp["connectivities"]).max() < 1e-3
"""


def test_the_recipes_find_three_separate_groups(client, tmp_path):
    rows = np.random.default_rng(0).random((36, 12)) * (np.arange(12) // 4 == np.arange(36)[:, None] % 3)
    rows[3] = rows[0]
    found = dsink.neighbors(rows, k=10, cost=dsink.Grid(12), out=tmp_path / "graph.zarr", cluster=client)
    found.export(tmp_path / "graph.h5ad")
    section = PAGE.read_text("utf-8").split("## Clustering and embedding")[1].split("\n## ")[0]
    code = "".join(re.findall(r"```python\n(.*?)```", section, re.S)) + CHECKS
    uncompiled = os.environ | {"NUMBA_DISABLE_JIT": "1"}  # UMAP takes far longer to compile than to run on so few.
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=uncompiled, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
