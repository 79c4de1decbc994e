import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

import dsink
from dsink.estimators import SinkhornNeighbors, SinkhornTransformer
from tests.processes import DIGITS

LABELS = np.load(DIGITS)["labels"]


@pytest.fixture(autouse=True)
def active_client(client):
    with client.as_current():
        yield


def test_transform_of_many_rows_is_the_matrix_to_the_training_rows(digits, monkeypatch):
    monkeypatch.setattr("dsink.estimators.base.MAX_INDEX_SECONDS", 0)
    train, test = digits[:12].copy(), digits[12:17]
    expected = dsink.pairwise(test, train, lam=20).to_numpy()
    fitted = clone(SinkhornTransformer(lam=20)).fit(train)
    train[:] = 1
    for rows in (test, sparse.csr_array(test.reshape(5, -1))):
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(fitted)).transform(rows), expected)


@pytest.mark.parametrize("kind", [SinkhornTransformer, SinkhornNeighbors])
def test_a_few_rows_start_no_job_and_agree_with_one(digits, monkeypatch, kind):
    fitted = pickle.loads(pickle.dumps(kind(lam=20).fit(digits[:12])))
    with monkeypatch.context() as patch:
        patch.setattr("dsink.api.run.running", None)
        quick = fitted.transform(digits[12:15])
    monkeypatch.setattr("dsink.estimators.base.MAX_INDEX_SECONDS", 0)
    by_job = fitted.transform(digits[12:15])
    np.testing.assert_allclose(sparse.csr_array(quick).toarray(), sparse.csr_array(by_job).toarray(), 2e-3, 1e-3)


def test_a_saved_index_stands_for_the_training_rows(store):
    draw = np.random.default_rng(0)
    train = pd.DataFrame(draw.integers(1, 9, (8, 5)), [f"cell{at}" for at in range(8)], [*"abcde"])
    first = SinkhornTransformer(dsink.Features(), value="divergence", lam=20, output="kernel")
    gram = first.fit_transform(train)
    first.index_.save(store)
    second = SinkhornTransformer(output="kernel")
    np.testing.assert_array_equal(second.fit_transform(dsink.Index.open(store)), gram)
    np.testing.assert_array_equal(second.transform(train[[*"edcba"]][:2]), first.transform(train[:2]))
    assert second.reg_ == first.reg_ and [*second.get_feature_names_out()] == [*train.index]
    with pytest.raises(dsink.InputError, match=r"lam is 5 here, and 20\.0 in the index"):
        SinkhornTransformer(lam=5).fit(dsink.Index.open(store))


def test_fit_freezes_the_cost_the_bins_and_reg():
    draw = np.random.default_rng(0)
    train = pd.DataFrame(draw.integers(1, 9, (8, 5)), [f"cell{at}" for at in range(8)], [*"abcde"]).assign(c=0)
    transformer = SinkhornTransformer(dsink.Features(), value="divergence").set_output(transform="pandas")
    own = transformer.fit_transform(train)
    pd.testing.assert_frame_equal(transformer.transform(train[[*"edcba"]][5:]), own[5:], rtol=2e-3, atol=1e-4)
    assert [*own.columns] == [*train.index]
    with pytest.raises(dsink.InputError, match=r'"f".*the training rows has no bin'):
        transformer.transform(train.assign(f=1))


def test_the_kernel_keeps_the_training_bandwidth(digits):
    transformer = SinkhornTransformer(output="kernel", quantile=0.2)
    gram, own = transformer.fit_transform(digits[:20]), dsink.pairwise(digits[:20]).to_numpy()
    t = np.quantile(own[~np.eye(20, dtype=bool)], 0.2)
    assert np.linalg.eigvalsh(gram).min() > 0
    expected = np.exp(-SinkhornTransformer().fit(digits[:20]).transform(digits[20:24]) / t)
    np.testing.assert_allclose(transformer.transform(digits[20:24]), expected, rtol=1e-5)


def test_a_search_over_neighbours(digits):
    chosen = np.flatnonzero(LABELS < 3)[:24]
    model = make_pipeline(SinkhornTransformer(value="divergence"), KNeighborsClassifier(metric="precomputed"))
    search = GridSearchCV(model, {"kneighborsclassifier__n_neighbors": [1, 12]}, cv=2, refit=False, error_score="raise")
    nearest, everyone = search.fit(digits[chosen], LABELS[chosen]).cv_results_["mean_test_score"]
    assert nearest > 0.85 and everyone < 0.5


def test_the_names_in_a_cache_follow_from_the_rows_the_cost_and_the_settings_that_are_given(tmp_path):
    rows = pd.DataFrame([[1, 0, 2], [0, 3, 1]], ["p", "q"], [*"abc"])
    transformer = SinkhornTransformer(dsink.Grid(3), value="divergence", lam=5, cache=tmp_path)
    transformer.fit_transform(rows)
    transformer.transform(rows[:1])
    stores = sorted(path.name for path in tmp_path.iterdir())
    transformer.set_params(workers=1).fit_transform(rows.copy())
    assert len(stores) == 2 and sorted(path.name for path in tmp_path.iterdir()) == stores
    for change in ({"lam": 6}, {"cost": dsink.Grid(3, "sqeuclidean")}):
        transformer.set_params(**change).fit_transform(rows)
    assert len([*tmp_path.iterdir()]) == 4


def test_mistakes_are_refused_before_solving(digits):
    with pytest.raises(NotFittedError):
        SinkhornTransformer().transform(digits[:2])
    for options in ({"output": "gram"}, {"output": "kernel", "quantile": 50}, {"lam": 1, "reg": 1}):
        with pytest.raises(dsink.InputError, match=[*options][-1]):
            SinkhornTransformer(**options).fit(digits)
