"""A trace of mass that cannot move does not hide a row from a search."""

import numpy as np
import pytest

import dsink


@pytest.mark.filterwarnings("ignore::dsink.DsinkWarning")
@pytest.mark.parametrize("value", ["sinkhorn", "objective", "divergence", "emd"])
@pytest.mark.parametrize("bins", [40, 3000])
def test_a_search_agrees_with_the_matrix(value, bins):
    used = np.arange(40) * (bins // 40)
    cost = np.abs(np.arange(bins)[:, None] - np.arange(bins)) / (bins // 40)
    cost[cost > 30] = np.inf
    plain = np.zeros((25, bins))
    plain[np.arange(25), used[:25]] = 1
    traced = np.repeat(plain[:1], 4, axis=0)
    traced[:, used[39]] = [1e-7, 1e-10, 1e-12, 1e-15]
    for x, y in (traced, plain), (plain[:1], np.vstack([plain[1:], traced])):
        options = {"cost": cost, "value": value}
        nearest = np.nanmin(dsink.pairwise(x, y, **options).to_numpy(), axis=1)
        for found in dsink.neighbors(x, y, k=1, **options), dsink.Index.build(y, **options).query(x, k=1):
            np.testing.assert_allclose(found.distances[:, 0], nearest, rtol=1e-3, atol=1e-3)
