"""Every exact search gives the full matrix's answer, and no band of it solves a pair twice."""

from collections import Counter

import numpy as np
import pytest
from scipy import sparse

import dsink
from dsink.search import bounds, knn
from dsink.solvers.evaluator import Evaluator

pytestmark = [pytest.mark.usefixtures("active_client"), pytest.mark.filterwarnings("ignore::dsink.DsinkWarning")]
LINE = np.abs(np.subtract.outer(np.arange(12.0), np.arange(12.0)))


def assert_same_answer(found, matrix, itself, median):
    """Each list holds right values, in order, and no pair that it leaves out is nearer than the accuracy allows."""
    matrix = np.where(np.eye(*matrix.shape, dtype=bool) & itself, np.nan, matrix)
    slack = 2e-3 * np.abs(matrix) + 2e-4 * median
    radius = np.inf if found.radius is None else found.radius
    for row, (indices, distances) in enumerate(zip(found.indices, found.distances, strict=True)):
        indices, distances = indices[indices >= 0], distances[indices >= 0]
        assert [*zip(distances, indices, strict=True)] == sorted({*zip(distances, indices, strict=True)})
        assert len({*indices}) == len(indices) and (distances <= np.float32(radius)).all()
        assert (np.abs(distances - matrix[row, indices]) <= slack[row, indices]).all()
        limit = distances[-1] if len(indices) == found.k else radius
        left_out = np.setdiff1d(np.arange(matrix.shape[1]), indices)
        assert not (matrix[row, left_out] + slack[row, left_out] < limit).any()
        if found.value in ("divergence", "emd") and matrix[row, left_out].min(initial=1) == 0:  # Ties go by index.
            assert len(indices) == found.k and limit <= 0


def collection(kind, rng, digits):
    """Some rows, with duplicates among them, and their cost."""
    count = int(rng.integers(30, 60))
    copies = np.where(rng.random(count) < 0.3, rng.integers(count, size=count), np.arange(count))
    if kind == "clouds":
        clouds = [rng.normal(rng.normal(0, 2, 2), 1, (rng.integers(1, 12), 2)) for _ in range(count)]
        return [clouds[at] for at in copies], "sqeuclidean"
    if kind == "words":
        words = sparse.random_array((count, 2100), density=0.003, rng=rng) + sparse.eye_array(count, 2100)
        return words.tocsr()[copies], dsink.Points(rng.random((2100, 2)))
    if kind == "points of a line":  # Nearly every value is tied with others.
        return np.eye(12)[rng.integers(12, size=count)], LINE
    if kind == "asymmetric":
        return (rng.random((count, 12)) ** 4)[copies], LINE + 2 * np.triu(LINE)
    return digits[rng.permutation(500)[:count]][copies], dsink.Grid((8, 8))


def given(rows, part=slice(None)):
    return dsink.Clouds(rows[part]) if isinstance(rows, list) else rows[part]


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    """Small collections then have several groups and rounds, and use every bound."""
    monkeypatch.setattr(bounds, "MAX_GROUP_ROWS", 32)
    monkeypatch.setattr(bounds, "MAX_BOUND_SHARE", np.inf)
    monkeypatch.setattr(bounds, "MIN_EXACT_BOUND_ENTRIES", 100)
    monkeypatch.setattr(knn, "MIN_SHORTLIST", 2)


@pytest.fixture
def solved(monkeypatch):
    """How often each band has solved each pair, whichever way round. One that its iterations rule out has no value."""
    counts = Counter()
    solve = Evaluator.solve

    def counted(self, x, y, pairs, *others):
        found = solve(self, x, y, pairs, *others)
        rows = np.column_stack([x.positions[pairs.source], y.positions[pairs.target]])
        counts.update((x.positions[0], frozenset(pair)) for pair in rows[found.values != np.inf].tolist())
        return found

    monkeypatch.setattr(Evaluator, "solve", counted)
    return counts


CASES = [
    *(("digits", value) for value in ("divergence", "objective", "sinkhorn", "emd")),
    *(("words", value) for value in ("divergence", "emd")),
    *(("clouds", value) for value in ("divergence", "sinkhorn")),
    *(("asymmetric", value) for value in ("divergence", "sinkhorn")),
    ("points of a line", "divergence"),
]


@pytest.mark.parametrize(("seed", "case"), [*enumerate(CASES)], ids=str)
def test_a_search_and_its_extension_give_the_matrixs_answer(seed, case, digits, solved, monkeypatch, tmp_path):
    rng = np.random.default_rng(seed)
    rows, cost = collection(case[0], rng, digits)
    if case[0] == "words":
        monkeypatch.setattr(bounds, "MAX_GROUP_ROWS", 1000)
    result = dsink.pairwise(given(rows), cost=cost, value=case[1], tile=32)
    matrix, median = result.to_numpy(), result._store.manifest.median
    job = {"cost": cost, "value": case[1], "reg": result.reg, "tile": int(rng.integers(7, 17))}
    radius = float(np.quantile(matrix, rng.uniform(0.05, 0.3)))
    ways = [{"k": int(rng.integers(1, 4))}, {"radius": radius}, {"k": 3, "radius": radius}]
    for number, wanted in enumerate(ways):
        assert_same_answer(result.neighbors(**wanted), matrix, True, 0)
        solved.clear()
        first = int(rng.integers(10, 29)) if number == seed % 3 else len(matrix)
        found = dsink.neighbors(given(rows, slice(first)), **job, **wanted, out=tmp_path / str(number))
        if first < len(matrix):
            found = dsink.extend(found.path, given(rows, slice(first, None)))
        assert_same_answer(found, matrix, True, median)
        assert found.pairs_solved == solved.total() and max(solved.values()) <= 1 + (case[0] == "asymmetric")


@pytest.mark.parametrize("kind", ["digits", "words", "clouds"])
def test_a_search_in_another_collection_gives_the_matrixs_answer(kind, digits, store):
    rows, cost = collection(kind, np.random.default_rng(0), digits)
    result = dsink.pairwise(given(rows, slice(20)), given(rows), cost=cost, value="divergence")
    matrix = result.to_numpy()
    job = {"cost": cost, "reg": result.reg, "k": 3, "radius": float(np.median(matrix)), "tile": 8}
    before = dsink.neighbors(given(rows, slice(11)), given(rows), **job, out=store).distances
    found = dsink.extend(store, given(rows, slice(11, 20)))
    assert_same_answer(found, matrix, False, result._store.manifest.median)
    np.testing.assert_array_equal(found.distances[:11], before)


@pytest.mark.parametrize(("metric", "lam"), [("euclidean", 9), ("sqeuclidean", 300)])
def test_a_search_of_many_rounds_is_exact_and_the_same_with_any_workers(digits, metric, lam, monkeypatch):
    monkeypatch.setattr(bounds, "MAX_GROUP_ROWS", 1000)
    monkeypatch.setattr(knn, "MAX_COLUMNS", 100)
    job = {"cost": dsink.Grid((8, 8), metric), "lam": lam, "value": "divergence"}
    result = dsink.pairwise(digits[:250], **job)
    one, three = (dsink.neighbors(digits[:250], **job, k=4, tile=32, workers=workers) for workers in (1, 3))
    assert_same_answer(one, result.to_numpy(), True, result._store.manifest.median)
    np.testing.assert_array_equal(one.indices, three.indices)
    np.testing.assert_array_equal(one.distances, three.distances)


def test_a_radius_of_zero_finds_the_duplicates(digits):
    copies = np.random.default_rng(0).integers(20, size=50)
    graph = dsink.neighbors(digits[copies], radius=0, tile=16).to_sparse()
    graph.data[:] = 1
    np.testing.assert_array_equal(graph.toarray(), copies[:, None] == copies)


def test_only_the_candidates_are_ranked_and_a_band_solves_each_once(digits, solved):
    matrix = dsink.pairwise(digits[:40], value="divergence").to_numpy()
    positions = np.random.default_rng(0).integers(-1, 40, (40, 12))
    is_named = (positions[:, :, None] == np.arange(40)).any(axis=1) & ~np.eye(40, dtype=bool)
    graph = sparse.csr_array(is_named, dtype=float)
    graph.data[:] = 0
    for candidates, wanted in ((positions, {"k": 3}), (graph, {}), (positions, {"radius": 0.5})):
        solved.clear()
        found = dsink.neighbors(digits[:40], candidates=candidates, **wanted, tile=9)
        assert_same_answer(found, np.where(is_named, matrix, np.nan), True, 4)
        in_one_band = np.arange(40)[:, None] // 9 == np.arange(40) // 9
        mutual = np.triu(is_named & is_named.T & in_one_band).sum()
        assert found.pairs_solved == len(solved) == solved.total() == is_named.sum() - mutual


def test_bounds_that_do_not_pay_are_given_up(digits, solved, monkeypatch):
    widths = []
    first = bounds.Bounds.first
    monkeypatch.setattr(knn, "MIN_SHORTLIST", 512)
    monkeypatch.setattr(bounds.Bounds, "first", lambda *given: widths.append(given[3]) or first(*given))
    dsink.neighbors(digits[:8], digits[8:168], k=2, value="sinkhorn", lam=2, tile=8)
    assert len(widths) == 1 and solved.total() == 8 * 160  # There are five groups.
