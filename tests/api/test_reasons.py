"""Plans and explanations, against POT's plans."""

import shutil
import tracemalloc

import numpy as np
import ot
import pandas as pd
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist

import dsink
from tests.storage.test_format import STORES

RNG = np.random.default_rng(0)
SAMPLES = [RNG.normal(shift, 1, (size, 2)) for shift, size in ((0, 9), (1, 14), (2, 6), (0, 11))]
CLOUDS = dsink.Clouds(
    {name: pd.DataFrame(points, columns=["u", "v"]) for name, points in zip("abcd", SAMPLES, strict=True)}
)


def reference(a, b, cost, reg):
    """The plan, the two potentials and the objective."""
    plan, log = ot.sinkhorn(a, b, cost, reg, "sinkhorn_log", 10**5, 1e-13, log=True)
    f, g = reg * (log["log_u"] - np.log(a)), reg * (log["log_v"] - np.log(b))
    return plan, f, g, a @ f + b @ g


def between(first, second):
    return reference(ot.unif(len(first)), ot.unif(len(second)), cdist(first, second, "sqeuclidean"), 2.0)


@pytest.fixture(scope="module")
def result():
    return dsink.pairwise(CLOUDS, value="divergence", reg=2.0, workers=1)


def test_a_plan_is_pots_by_position_or_by_id(result):
    for i, j in ((0, 1), ("a", "b"), (-4, np.int64(1))):
        plan = result.plan(i, j)
        assert isinstance(plan, sparse.csr_array)
        np.testing.assert_allclose(plan.toarray(), between(*SAMPLES[:2])[0], atol=1e-8)


def test_shares_and_shifts_follow_their_definition(result, monkeypatch):
    monkeypatch.setattr("dsink.solvers.plans.BAND_ENTRIES", 30)
    x, y = SAMPLES[:2]
    (plan, f, g, both), (plan_x, f_x, _, own_x), (plan_y, _, g_y, own_y) = (
        between(*pair) for pair in ((x, y), (x, x), (y, y))
    )
    half = (both - (own_x + own_y) / 2) / 2
    shares = [(excess - excess.mean() + half) / len(excess) for excess in (f - f_x, g - g_y)]
    shifts = len(x) * (plan @ y - plan_x @ x), len(y) * (plan.T @ x - plan_y.T @ y)
    found = result.explain("a", "b")
    assert [*found] == ["sample", "place", "mass", "share", "shift_u", "shift_v", "side"]
    assert found["sample"].tolist() == [*"a" * 9, *"b" * 14] and found["place"].tolist() == [*range(9), *range(14)]
    np.testing.assert_allclose(found["share"], np.concatenate(shares), atol=1e-5)
    np.testing.assert_allclose(found[["shift_u", "shift_v"]], np.vstack(shifts), atol=1e-4)


def test_the_shares_of_two_groups_add_up_to_their_mean_divergence(result, monkeypatch):
    monkeypatch.setattr("dsink.solvers.explanation.PAIRS_AT_ONCE", 2)
    found = result.explain(["a", "d", "b"], np.array([False, True, True, False]))
    mean = result.to_numpy()[np.ix_([0, 3, 1], [1, 2])].mean()
    assert found.groupby("side")["share"].sum().tolist() == pytest.approx([mean / 2] * 2, rel=1e-3)
    singles = [result.explain("a", other).query("side == 'row'")[["share", "shift_u"]].to_numpy() for other in "bc"]
    np.testing.assert_allclose(found.query("sample == 'a'")[["share", "shift_u"]], sum(singles) / [6, 2])
    assert not result.explain(2, 2)[["share", "shift_u", "shift_v"]].any(axis=None)


def test_far_clusters_that_are_alike_get_no_share():
    """Two clusters are the same in both samples, and the third has moved. At this reg they exchange no mass."""
    centres = np.repeat([[0, 0], [12, 0], [0, 12]], 15, axis=0)
    first = centres + RNG.normal(0, 0.3, (45, 2))
    second = first + (centres[:, 1:] > 0) * np.array([1.0, 0])
    found = dsink.pairwise(dsink.Clouds([first, second]), reg=1.0, workers=1).explain(0, 1)[:45]
    np.testing.assert_allclose(found["shift_0"], centres[:, 1] > 0, atol=1e-3)
    assert found["share"].sum() == pytest.approx(1 / 6, rel=1e-3)


def test_places_are_those_that_the_user_gave():
    points = RNG.normal(size=(2, 30, 2))
    weights = np.ones((2, 30)) * (np.arange(30) % 3 > 0)
    for clouds in (dsink.Clouds(points, max_points=8), dsink.Clouds(points, weights=weights, max_points=25)):
        result = dsink.pairwise(clouds, workers=1)
        places = result.explain(0, 1).query("side == 'row'")["place"].to_numpy()
        np.testing.assert_array_equal(points[0][places], clouds.points[0][clouds.weights[0] > 0])
        plan = result.plan(0, 1)
        assert plan.shape == (30, 30) and np.flatnonzero(plan.sum(axis=1)).tolist() == places.tolist()


def test_a_store_that_does_not_know_which_points_it_kept_says_so(store):
    shutil.copytree(STORES / "format-2-clouds.zarr", store)
    with pytest.raises(dsink.InputError, match="repeat its original run"):
        dsink.open(store).explain(0, 1)


def test_bins_go_by_name_and_a_cost_may_have_no_coordinates():
    table = pd.DataFrame([[3, 0, 0, 1], [0, 0, 1, 3], [1, 0, 2, 1]], [*"pqr"], [*"wxyz"])
    result = dsink.pairwise(table, cost=dsink.Features(), value="divergence", workers=1)
    found = result.explain("p", "q")
    assert found["place"].tolist() == [*"wzyz"] and [*found] == ["sample", "place", "mass", "share", "side"]
    assert found["share"].sum() == pytest.approx(result[0, 1], rel=2e-3) and found["share"][0] > 0
    np.testing.assert_allclose(result.plan("p", "q").sum(axis=0), [0, 0, 0.25, 0.75])


def test_two_spots_on_a_large_grid_need_little_memory():
    images = np.zeros((2, 180, 360))
    images[0, 40:45, 2:7] = images[1, 43:48, 355:] = 1
    result = dsink.pairwise(
        images, cost=dsink.Grid((180, 360), "sqeuclidean", periodic=[False, True]), reg=2, workers=1
    )
    result.explain(0, 1)
    tracemalloc.start()
    plan, found = result.plan(0, 1), result.explain(0, 1)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert plan.shape == (64_800, 64_800) and plan.nnz == 625 and peak < 50e6
    np.testing.assert_allclose(found[["shift_0", "shift_1"]], [[3, -7]] * 25 + [[-3, 7]] * 25, atol=1e-3)


@pytest.mark.parametrize("settings", [{"value": "emd"}, {"unbalanced": 2.0}, {"alpha": 0.5}, {"iterations": 3}])
def test_other_problems_have_a_plan_and_no_explanation(settings):
    rows = RNG.random((2, 3, 3)) * (RNG.random((2, 3, 3)) < 0.8)
    result = dsink.pairwise(rows, **settings, workers=1)
    np.testing.assert_allclose(result.plan(0, 1).toarray(), dsink.transport_plan(*rows, **settings))
    with pytest.raises(dsink.InputError, match="value='divergence'"):
        result.explain(0, 1)


@pytest.mark.parametrize("row", ["z", 4, 1.5, [], None, True, [True, False]])
def test_a_row_that_is_not_there_is_refused_by_name(result, row):
    with pytest.raises(dsink.InputError, match=r"^columns "):
        result.explain(0, row)
    with pytest.raises(dsink.InputError, match=r"^i "):
        result.plan(row, 0)


def test_several_columns_name_a_sample_and_describe_it(tmp_path):
    cells = pd.DataFrame(
        {"patient": [*"ppppqqqq"], "visit": [1, 11, 1, 11] * 2, "CD4": RNG.random(8), "CD8": RNG.random(8)}
    )
    cells.to_csv(tmp_path / "cells.csv", index=False)
    for table in (cells, tmp_path / "cells.csv"):
        clouds = dsink.Clouds.from_table(table, by=["patient", "visit"])
        assert clouds.ids == ["p_1", "p_11", "q_1", "q_11"] and clouds.features == ["CD4", "CD8"]
        np.testing.assert_allclose(clouds.points[1], cells.iloc[[1, 3], 2:])
    obs = dsink.pairwise(clouds, workers=1).obs
    assert obs["patient"].tolist() == [*"ppqq"] and obs["n_points"].tolist() == [2] * 4 and [*obs.index] == clouds.ids
    with pytest.raises(dsink.InputError, match='the id "a_b_c"'):
        dsink.Clouds.from_table(cells.assign(patient=["a_b", "a"] * 4, visit=["c", "b_c"] * 4), by=["patient", "visit"])


def test_a_plot_has_its_groups_in_the_clustered_order_and_a_tree(tmp_path):
    labels = [*"xyxyxy"]
    cells = pd.DataFrame({"sample": np.repeat([*"abcdef"], 5), "kind": np.repeat(labels, 5), "CD4": RNG.random(30)})
    cells["CD4"] += 9 * (cells["kind"] == "y")
    result = dsink.pairwise(dsink.Clouds.from_table(cells, by="sample"), workers=1)
    for groups in ("kind", labels, pd.Series(labels, [*"abcdef"]).sort_values()):
        figure = result.plot(tmp_path / "groups.png", clustered=True, groups=groups, overwrite=True)
        strip, tree = figure.axes[0].child_axes
        colours = strip.images[0].get_array()[:, 0]
        assert len(np.unique(colours[:3], axis=0)) == 1 and len(np.unique(colours, axis=0)) == 2
        assert [text.get_text() for text in figure.legends[0].get_texts()] == ["x", "y"]
        assert len(tree.collections[0].get_segments()) == 5
    for groups in ("age", labels[:5]):
        with pytest.raises(dsink.InputError, match="groups"):
            result.plot(groups=groups)


def test_a_query_in_several_batches_has_the_same_bits_on_any_number_of_cores(monkeypatch):
    monkeypatch.setattr("dsink.solvers.evaluator.QUERY_BATCH_COORDINATES", 100)
    query, *texts = np.random.default_rng(1).normal(size=(10, 6, 8))
    chosen = [8, 0, 3, 5, 2, 6, 1]
    found = []
    for cores in (1, 3):
        monkeypatch.setattr("dsink.api.index.NUMBA_NUM_THREADS", cores)
        index = dsink.Index.build(dsink.Clouds(texts), cost="cosine", value="sinkhorn", reg=0.2)
        found.append(index.query(dsink.Clouds([query]), candidates=chosen))
    assert found[0].distances.tobytes() == found[1].distances.tobytes()
    assert sorted(found[0].indices[0]) == sorted(chosen)
    true = [ot.sinkhorn2([], [], cdist(query, texts[at], "cosine"), 0.2) for at in found[0].indices[0]]
    np.testing.assert_allclose(found[0].distances[0], true, rtol=1e-3)


def test_a_query_ranks_only_its_candidates_and_takes_a_padded_batch():
    texts = RNG.normal(size=(12, 6, 8))
    is_token = np.arange(6) < RNG.integers(2, 7, (12, 1))
    padded = dsink.Clouds(texts * is_token[:, :, None], weights=is_token)
    index = dsink.Index.build(padded[2:], cost="cosine")
    true = index.distances(dsink.Clouds([text[mask] for text, mask in zip(texts[:2], is_token, strict=False)]))
    found = index.query(padded[:2], candidates=[[7, 1, 4], [3, -1, 9]])
    assert found.pairs_solved == 5 and found.indices[1, 2] == -1
    np.testing.assert_allclose(found.distances[0], np.sort(true[0, [7, 1, 4]]), rtol=2e-3)
    assert index.query(padded[1], k=1, candidates=[3, 9]).indices.item() == [3, 9][true[1, [3, 9]].argmin()]
    with pytest.raises(dsink.InputError, match="row 0 of candidates has 10"):
        index.query(padded[0], candidates=[10])
    with pytest.raises(dsink.InputError, match="is all zeros"):
        index.query(dsink.Clouds([np.zeros((2, 8))]), k=1)
