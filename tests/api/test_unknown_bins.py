"""`unknown_bins="ignore"`: mass in bins that the cost lacks is dropped, and a row that is left empty is flagged."""

import warnings
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
import zarr
from scipy.spatial.distance import cdist

import dsink
from dsink.cli import main
from tests.problems import assert_promise, true_matrix

pytestmark = pytest.mark.usefixtures("active_client")

VECTORS = pd.DataFrame([[0, 0], [1, 0.5], [0.3, 2], [3, 1]], ["cat", "dog", "eel", "fox"], ["u", "v"])
COST = cdist(VECTORS, VECTORS)
COUNTS = pd.DataFrame(
    [[1, 2, 0, 1, 0], [0, 5, 0, 0, 0], [3, 0, 1, 0, 2], [0, 1, 4, 4, 0], [1, 0, 0, 0, 0], [0, 2, 0, 0, 0]],
    [*"abcdef"],
    ["fox", "yeti", "cat", "dog", "eel"],
)
KNOWN = COUNTS[VECTORS.index].to_numpy()
FILLED = KNOWN.any(axis=1)
OPTIONS = {"cost": dsink.Points(VECTORS), "reg": 0.5, "unknown_bins": "ignore"}


@contextmanager
def recorded_warnings():
    with warnings.catch_warnings(record=True) as found:
        warnings.simplefilter("always")
        messages = []
        yield messages
    messages += [str(warning.message) for warning in found if warning.category is dsink.DsinkWarning]


def test_the_default_refuses_and_names_the_option():
    with pytest.raises(dsink.InputError, match=r'"yeti".*--unknown-bins ignore'):
        dsink.pairwise(COUNTS, cost=dsink.Points(VECTORS))


def test_dropping_mass_warns_once_and_keeps_format_1(store):
    with recorded_warnings() as messages:
        result = dsink.pairwise(COUNTS[FILLED], out=store, **OPTIONS)
    assert messages == ['2 of 4 rows of x have mass in bins that the cost lacks, which is ignored: "yeti"']
    assert_promise(result.to_numpy(), true_matrix(KNOWN[FILLED], COST, 0.5), COST)


@pytest.mark.parametrize(
    "settings",
    [{}, {"value": "divergence"}, {"value": "divergence", "unbalanced": 2}, {"value": "independence", "reg": None}],
)
@pytest.mark.filterwarnings("ignore::dsink.DsinkWarning")
def test_an_empty_row_is_flagged_and_disturbs_no_other(store, settings):
    result = dsink.pairwise(COUNTS, out=store, tile=4, **OPTIONS | settings)
    matrix = result.to_numpy()
    np.testing.assert_array_equal(np.isnan(matrix), ~np.outer(FILLED, FILLED))
    assert_promise(matrix[FILLED][:, FILLED], dsink.pairwise(COUNTS[FILLED], **OPTIONS | settings).to_numpy(), COST)
    assert result.status().failures == {"empty row": 11} and dsink.verify(store).ok
    assert zarr.open_group(store, mode="r").attrs["dsink"]["format"] == 3


@pytest.mark.filterwarnings("ignore::dsink.DsinkWarning")
def test_a_collection_with_no_known_bin_is_all_flagged():
    result = dsink.pairwise(COUNTS[["yeti"]][:2], COUNTS[FILLED], **OPTIONS)
    assert np.isnan(result.to_numpy()).all() and result.status().failures == {"empty row": 8}


@pytest.mark.filterwarnings("ignore::dsink.DsinkWarning")
def test_an_extension_may_bring_the_first_empty_row(store):
    dsink.pairwise(COUNTS[:1], out=store, **OPTIONS)
    matrix = dsink.extend(store, COUNTS[1:], unknown_bins="ignore").to_numpy()
    assert_promise(matrix[FILLED][:, FILLED], true_matrix(KNOWN[FILLED], COST, 0.5), COST)
    assert np.isnan(matrix[~FILLED]).all() and dsink.verify(store).ok


@pytest.mark.parametrize("value", ["divergence", "objective", "sinkhorn"])
@pytest.mark.filterwarnings("ignore::dsink.DsinkWarning")
def test_an_empty_row_has_no_neighbours_and_is_none(value):
    found = dsink.neighbors(COUNTS, k=2, value=value, **OPTIONS)
    true = true_matrix(KNOWN[FILLED], COST, 0.5, value) + np.diag([np.inf] * 4)
    np.testing.assert_array_equal(found.indices[FILLED], np.flatnonzero(FILLED)[true.argsort()[:, :2]])
    assert (found.indices[~FILLED] == -1).all() and np.isnan(found.distances[~FILLED]).all()
    assert {1, 5} <= set(found.failed_pairs()["row"])


def test_bins_that_features_never_measured_are_dropped():
    train = np.array([[1, 0, 2], [3, 0, 1], [1, 0, 1]])
    options = {"cost": dsink.Features(source="y"), "unknown_bins": "ignore"}
    with recorded_warnings() as messages:
        matrix = dsink.pairwise([[1, 7, 2], [0, 7, 0]], train, **options).to_numpy()
        expected = dsink.pairwise(train[:1], train, **options).to_numpy()
    assert sum("2 of 2 rows of x have mass" in message and "1 of 2 rows" in message for message in messages) == 1
    np.testing.assert_allclose(matrix, [expected[0], [np.nan] * 3], rtol=1e-3)


@pytest.mark.filterwarnings("ignore::dsink.DsinkWarning")
def test_one_pair():
    value = dsink.distance(COUNTS.loc["a"], COUNTS.loc["d"], **OPTIONS)
    assert_promise(value, true_matrix(KNOWN[[0]], COST, 0.5, others=KNOWN[[3]])[0, 0], COST)
    for function in (dsink.distance, dsink.transport_plan):
        with pytest.raises(dsink.ConvergenceError, match="empty row"):
            function(COUNTS.loc["a"], COUNTS.loc["b"], **OPTIONS)


def test_the_flag(tmp_path, store):
    COUNTS.to_csv(tmp_path / "counts.csv")
    VECTORS.to_csv(tmp_path / "vectors.csv")
    command = ["run", f"{tmp_path}/counts.csv", "--points", f"{tmp_path}/vectors.csv", "-o", str(store)]
    assert main(command) == 2
    assert main([*command, "--unknown-bins", "ignore"]) == 3
    assert dsink.status(store).failures == {"empty row": 11}
