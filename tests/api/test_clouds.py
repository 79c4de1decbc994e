"""Jobs on samples that have their own points, against the reference."""

import pickle

import anndata
import numpy as np
import pandas as pd
import pytest
import zarr
from scipy.spatial.distance import cdist
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

import dsink
from dsink import Clouds
from dsink.estimators import SinkhornNeighbors, SinkhornTransformer
from dsink.solvers.evaluator import Evaluator
from dsink.storage.inputs import Inputs
from tests import reference_variants
from tests.problems import assert_promise, on_joined_points, true_cloud_matrix

pytestmark = pytest.mark.usefixtures("active_client")

RNG = np.random.default_rng(0)
POINTS = [RNG.normal(shift, 1, (size, 3)) for shift, size in enumerate([7, 1, 12, 3, 9])]
POINTS[2][0] += 25  # An outlier.
WEIGHTS = [RNG.uniform(0.1, 2, len(points)) for points in POINTS]
WEIGHTS[0][3] = 0
CLOUDS = Clouds(POINTS, weights=WEIGHTS, ids=[*"abcde"])


def pooled_cost(count=None, metric="sqeuclidean"):
    """The cost between all the points with mass of the first `count` samples."""
    pooled = np.concatenate([points[weights > 0] for points, weights in zip(POINTS, WEIGHTS, strict=True)][:count])
    return cdist(pooled, pooled, metric)


@pytest.mark.parametrize(
    ("value", "metric"),
    [("sinkhorn", "sqeuclidean"), ("objective", "euclidean"), ("divergence", "cityblock"), ("sinkhorn", "cosine")],
)
def test_values_keep_the_promise(value, metric):
    result = dsink.pairwise(CLOUDS, cost=metric, value=value, tile=2)
    cost = pooled_cost(metric=metric)
    assert result.reg == pytest.approx(np.median(cost) / 9)
    assert_promise(result.to_numpy(), true_cloud_matrix(POINTS, WEIGHTS, result.reg, value, metric), cost)
    assert [*result.row_ids] == [*"abcde"] and dsink.verify(result.path, sample=3).ok


@pytest.mark.parametrize(
    ("settings", "true"),
    [
        ({"value": "emd"}, lambda a, b, cost, reg: reference_variants.exact(a / a.sum(), b / b.sum(), cost)),
        ({"value": "independence"}, lambda a, b, cost, reg: a @ cost @ b / a.sum() / b.sum()),
        ({"alpha": 0.2}, lambda a, b, cost, reg: reference_variants.bounded(a / a.sum(), b / b.sum(), cost, 0.2)),
        (
            {"value": "divergence", "unbalanced": 20},
            lambda a, b, cost, reg: reference_variants.unbalanced_value(a, b, cost, reg, 20, "divergence"),
        ),
    ],
)
def test_the_other_values_between_two_collections(settings, true):
    result = dsink.pairwise(CLOUDS[:2], CLOUDS[3:], **settings)
    rows, cost = on_joined_points(POINTS, WEIGHTS)
    expected = [[true(a, b, cost, result.reg) for b in rows[3:]] for a in rows[:2]]
    assert_promise(result.to_numpy(), np.array(expected), pooled_cost(2))


def test_the_exact_distance_on_one_feature_matches_quantiles():
    result = dsink.pairwise(Clouds([[0, 1], [5, 3], [2]]), value="emd", cost="euclidean")
    np.testing.assert_allclose(result, [[0, 3.5, 1.5], [3.5, 0, 2], [1.5, 2, 0]])
    assert [*result.status().solvers] == ["exact.line/float64"]


def test_the_median_of_many_points_is_near_that_of_them_all():
    samples = [RNG.normal(shift, 1, (1500, 2)) for shift in range(4)]
    found = SinkhornTransformer().fit(Clouds(samples)).reg_
    pooled = np.concatenate(samples)
    assert 9 * found == pytest.approx(np.median(cdist(pooled[::3], pooled[1::3], "sqeuclidean")), rel=0.05)


def test_one_pair_and_its_plan():
    value = dsink.distance(CLOUDS["a"], CLOUDS["c"], reg=2)
    assert_promise(value, true_cloud_matrix(POINTS, WEIGHTS, 2)[0, 2], pooled_cost(1))
    plan = dsink.transport_plan(CLOUDS["a"], CLOUDS["c"], reg=2)
    np.testing.assert_allclose(plan.sum(axis=1), WEIGHTS[0] / WEIGHTS[0].sum(), atol=1e-8)
    assert (plan * cdist(POINTS[0], POINTS[2], "sqeuclidean")).sum() == pytest.approx(value, rel=1e-3)
    assert dsink.distance(Clouds([[[0, 0]]]), Clouds([[[3, 4]]])) == pytest.approx(25)


def test_an_extension_keeps_the_median_and_matches_features_by_name(store):
    frames = [pd.DataFrame(points, columns=[*"uvw"]) for points in POINTS]
    old = dsink.pairwise(Clouds(frames[:3], weights=WEIGHTS[:3]), value="divergence", tile=2, out=store).to_numpy()
    new = Clouds([frame[[*"wuv"]] for frame in frames[3:]], weights=WEIGHTS[3:])
    result = dsink.extend(store, new)
    assert result.reg == pytest.approx(np.median(pooled_cost(3)) / 9)
    np.testing.assert_array_equal(result[:3, :3], old)
    assert_promise(result.to_numpy(), true_cloud_matrix(POINTS, WEIGHTS, result.reg, "divergence"), pooled_cost(3))
    with pytest.warns(dsink.DsinkWarning, match="not added again"):
        assert dsink.extend(store, new).shape == (5, 5)
    with pytest.raises(dsink.InputError, match='lacks "w"'):
        dsink.extend(store, Clouds([frames[0][[*"uv"]]]))
    with pytest.raises(dsink.InputError, match="read as histograms"):
        dsink.extend(store, [[1, 2, 3]])


@pytest.mark.parametrize("value", ["divergence", "sinkhorn"])
@pytest.mark.parametrize("metric", ["sqeuclidean", "cityblock"])
def test_neighbours_are_those_of_the_matrix(value, metric):
    rng = np.random.default_rng(1)
    clouds = Clouds([rng.normal(rng.normal(0, 2, 2), rng.uniform(0.2, 2), (rng.integers(1, 9), 2)) for _ in range(30)])
    matrix = dsink.pairwise(clouds, value=value, cost=metric).to_numpy()
    np.fill_diagonal(matrix, np.inf)
    found = dsink.neighbors(clouds, k=2, value=value, cost=metric, tile=16)
    np.testing.assert_allclose(found.distances, np.sort(matrix)[:, :2], rtol=3e-3, atol=2e-3)
    np.testing.assert_allclose(found.distances, np.take_along_axis(matrix, found.indices, 1), rtol=3e-3, atol=2e-3)
    is_pruned = (value, metric) != ("divergence", "cityblock")
    assert found.pairs_solved < 30 * 29 / 2 if is_pruned else found.pairs_solved == 30 * 29 / 2 + 16 * 14


def test_a_tile_reads_only_its_samples_and_no_self_term_is_solved_twice(monkeypatch):
    read = []
    solved = []
    rows = Inputs.rows
    prepare = Evaluator.prepare
    monkeypatch.setattr(Inputs, "rows", lambda self, side, which: read.append(which) or rows(self, side, which))

    def counted(self, rows, *others):
        solved.append(0 if self.is_prepared(rows) else len(rows))
        return prepare(self, rows, *others)

    monkeypatch.setattr(Evaluator, "prepare", counted)
    dsink.pairwise(CLOUDS, value="divergence", tile=2)
    assert {which.stop - which.start for which in read} == {1, 2}
    assert sum(solved) == len(CLOUDS)
    dsink.neighbors(CLOUDS, k=1, tile=2)
    assert sum(solved) == 2 * len(CLOUDS)


def test_estimators_split_clouds_into_folds():
    labels = np.arange(8) % 2
    clouds = Clouds([RNG.normal(5 * label, 1, (6, 2)) for label in labels])
    for step in (SinkhornTransformer(), SinkhornNeighbors(n_neighbors=1)):
        model = make_pipeline(step, KNeighborsClassifier(1, metric="precomputed"))
        assert cross_val_score(model, clouds, labels, cv=2, error_score="raise").tolist() == [1, 1]
    fitted = pickle.loads(pickle.dumps(SinkhornTransformer().fit(CLOUDS[:3])))
    assert_promise(fitted.transform(CLOUDS), true_cloud_matrix(POINTS, WEIGHTS, fitted.reg_)[:, :3], pooled_cost(3))


def cells(diagnoses):
    frame = pd.DataFrame(np.concatenate(POINTS[2:]), columns=[*"uvw"])
    sample = np.repeat(range(3), [len(points) for points in POINTS[2:]])
    facts = {"patient": ["007", "=1+1", "é"], "diagnosis": diagnoses, "CD4/CD8": [0.5, None, 2], "ill": [True] * 3}
    frame = frame.join(pd.DataFrame(facts).iloc[sample].reset_index(drop=True))
    return Clouds.from_table(
        frame.assign(kind=[*"BT"] * 12), by="patient", columns="u:w", annotations=[*facts], max_points=10
    )


def test_an_export_has_each_samples_latest_columns(store, tmp_path):
    dsink.pairwise(cells(["flu", "flu", "flu"]), out=store)
    result = dsink.pairwise(cells(["flu", None, "cold"]), out=store)
    result.export(tmp_path / "patients.h5ad")
    patients = anndata.read_h5ad(tmp_path / "patients.h5ad")
    expected = {
        "patient": pd.Categorical(["007", "=1+1", "é"]),
        "diagnosis": pd.Categorical(["flu", None, "cold"]),
        "CD4_CD8": [0.5, np.nan, 2],
        "ill": True,
        "n_points": [10, 3, 9],
    }
    pd.testing.assert_frame_equal(patients.obs, pd.DataFrame(expected, ["007", "=1+1", "é"]), check_categorical=False)
    np.testing.assert_array_equal(patients.obsp["distances"], result)
    np.testing.assert_array_equal(patients.X, result)
    assert '"max_points":10' in zarr.open_array(store / "inputs/x/annotations", mode="r")[:1].item()
    dsink.neighbors(cells(["flu", None, "cold"]), k=1).export(tmp_path / "graph.h5ad")
    pd.testing.assert_frame_equal(anndata.read_h5ad(tmp_path / "graph.h5ad").obs, patients.obs)


@pytest.mark.parametrize("chunk", ["points/c/0/0", "annotations/c/0", "indptr/c/0"])
def test_a_lost_chunk_of_the_samples_is_found_and_restored(store, chunk):
    dsink.pairwise(CLOUDS, out=store)
    (store / "inputs/x" / chunk).unlink()
    with pytest.raises(dsink.DamagedStoreError, match="repeat the original run"):
        dsink.verify(store)
    assert dsink.verify(dsink.pairwise(CLOUDS, out=store).path, sample=1).ok


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Clouds({"a": [[1, 2]], "b": np.empty((0, 2))}), r'sample 1 \("b"\) has no points'),
        (lambda: Clouds({"a": [[1, 2], [3, np.nan]]}), r'point 1 of sample 0 \("a"\) has nan in feature 1'),
        (lambda: Clouds({"a": [[1, 2]], "b": [[1, 2, 3]]}), r'\("b"\) has 3 features, and sample 0 \("a"\) has 2'),
        (lambda: Clouds({"a": [[1], [2]]}, weights=[[1, -1]]), r'\("a"\) has the weight -1'),
        (lambda: Clouds({"a": [[1], [2]]}, weights=[[0, 0]]), r'\("a"\) sum to zero'),
        (lambda: Clouds(np.ones((4, 2))), "this is one table"),
        (lambda: dsink.pairwise(Clouds({"a": [[1, 2], [0, 0]]}), cost="cosine"), r'\("a"\) of x is all zeros'),
        (lambda: dsink.pairwise(CLOUDS, cost=dsink.Grid(3)), "the name of a metric"),
        (lambda: dsink.pairwise(CLOUDS, Clouds([[[1, 2]]])), "y has 2 features, and x has 3"),
        (lambda: dsink.pairwise([[1, 2]], CLOUDS, cost=dsink.Grid(2)), "y holds clouds"),
        (lambda: dsink.distance(CLOUDS, CLOUDS[0]), "a has 5 samples"),
        (lambda: dsink.pairwise(POINTS), "rectangular.*dsink.Clouds"),
        (lambda: dsink.pairwise([POINTS[0], POINTS[0]]), "cloud of points.*dsink.Clouds"),
        (lambda: dsink.pairwise(np.ones((2, 4, 3)), cost="sqeuclidean"), "only clouds take.*dsink.Clouds"),
    ],
)
def test_bad_input_is_refused_by_name(call, message):
    with pytest.raises(dsink.InputError, match=message):
        call()


@pytest.mark.parametrize("shape", [(83, 3), (8, 2), (3, 100), (200, 10)])
def test_a_stack_that_may_be_clouds_is_refused_until_it_has_a_grid(shape):
    with pytest.raises(dsink.InputError, match=r"dsink.Clouds.*Grid"):
        SinkhornTransformer().fit(np.ones((2, *shape)))
    assert SinkhornTransformer(dsink.Grid(shape)).fit(np.ones((2, *shape))).n_features_in_ == np.prod(shape)


@pytest.mark.parametrize("size", [30, 5000])
def test_a_distance_is_the_same_in_both_directions(size):
    rng = np.random.default_rng(size)
    a = Clouds([rng.normal(0, 1, (20, 2))])
    b = Clouds([rng.normal(3, 9, (size, 2))])
    assert dsink.distance(a, b) == pytest.approx(dsink.distance(b, a), rel=2e-3)


def test_points_in_one_place_are_0_apart_and_give_no_scale_to_others():
    point = Clouds([[[3.0, 7.0]]])
    assert [dsink.distance(point, point, value=value) for value in ("emd", "sinkhorn", "divergence")] == [0, 0, 0]
    with pytest.raises(dsink.InputError, match="no scale"):
        dsink.Index.build(point).query(Clouds([[[4.0, 7.0]]]), k=1)
