"""Inputs and settings that can be used, but probably do not mean what the user intends."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import wasserstein_distance

import dsink
from dsink.cli import main
from dsink.estimators import SinkhornTransformer

pytestmark = pytest.mark.filterwarnings("error::dsink.DsinkWarning")

SPECTRA = np.array([[4, -0.25, 1, 0.5], [-0.5, 3, -0.125, 2], [1, 0.5, 6, -0.25]])
LINE = np.arange(4)
CLIPPED = [[wasserstein_distance(LINE, LINE, a, b) for b in SPECTRA.clip(0)] for a in SPECTRA.clip(0)]
EXACT = {"cost": dsink.Grid(4), "value": "emd"}


def test_negatives_are_clipped_on_request(store, active_client, tmp_path):
    given = SPECTRA.copy()
    with pytest.raises(dsink.InputError, match="--negatives clip"):
        dsink.pairwise(given, **EXACT)
    dsink.pairwise(given[:2], **EXACT, negatives="clip", out=store)
    np.testing.assert_allclose(dsink.extend(store, given[2:], negatives="clip"), CLIPPED, rtol=1e-6)
    assert dsink.distance(*given[:2], **EXACT, negatives="clip") == pytest.approx(CLIPPED[0][1])
    transformer = SinkhornTransformer(**EXACT, negatives="clip", cache=tmp_path / "cache").fit(given)
    np.testing.assert_allclose(transformer.transform(given[1:]), CLIPPED[1:], rtol=1e-6, atol=1e-7)
    np.testing.assert_array_equal(given, SPECTRA)
    with pytest.raises(dsink.InputError, match="has -inf"):
        dsink.pairwise([[1, 1, 1, -np.inf]], **EXACT, negatives="clip")


@pytest.mark.parametrize("choice", ['columns = "2:5"', "columns = [2, 3, 4, 5]", 'drop-columns = ["gain"]'])
def test_a_job_file_clips_and_chooses_columns(choice, active_client, tmp_path):
    pd.DataFrame(SPECTRA, [*"pqr"], [*"abcd"]).assign(gain=500).to_csv(tmp_path / "x.csv")
    job = f'input = "x.csv"\nout = "out.zarr"\ngrid = 4\nvalue = "emd"\nnegatives = "clip"\n{choice}\n'
    (tmp_path / "job.toml").write_text(job)
    assert main(["run", str(tmp_path / "job.toml")]) == 0
    np.testing.assert_allclose(dsink.open(tmp_path / "out.zarr"), CLIPPED, rtol=1e-6)


def test_a_huge_finite_cost_is_still_solved():
    steps = abs(LINE[:, None] - LINE).astype(float)
    a, b = [2, 1, 1, 0], [0, 1, 1, 2]
    assert dsink.distance(a, b, cost=np.where(steps > 2, 1e12, steps), value="emd") == pytest.approx(1.5)
    for cost, scale in (np.where(steps > 2, np.inf, steps), 1), (steps * 1e12, 1e12):
        assert dsink.distance(a, b, cost=cost, value="emd") == pytest.approx(1.5 * scale)


@pytest.mark.parametrize("no_road", [999, 1e9])
def test_a_median_that_stands_for_no_road_sets_neither_reg_nor_the_accuracy(no_road):
    steps = abs(np.arange(10.0)[:, None] - np.arange(10))
    a, b = [2, 3] * 5, [3, 2] * 5
    with pytest.raises(dsink.InputError, match=r"write inf.*give reg"):
        dsink.distance(a, b, cost=np.where(steps > 2, no_road, steps))
    found, true = (dsink.distance(a, b, cost=np.where(steps > 2, far, steps), reg=0.1) for far in (no_road, np.inf))
    assert found == pytest.approx(true, rel=2e-3)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_cost_that_rounding_made_negative_is_0_and_the_users_array_is_kept(dtype):
    cost = (1 - np.eye(3) * (1 + 2 * np.finfo(dtype).eps)).astype(dtype)
    assert dsink.distance([1, 0, 0], [1, 1, 0], cost=cost, value="emd") == pytest.approx(0.5)
    assert cost[0, 0] < 0


def test_unbalanced_defaults_put_the_nearest_row_nearest(client):
    rows = np.eye(40)[[0, 2, 39]]
    unbalanced = {"cost": dsink.Grid(40), "unbalanced": 0.3}
    result = dsink.pairwise(rows, **unbalanced, cluster=client)
    assert (result.value, result.reg) == ("divergence", pytest.approx(0.1))
    assert result[0, 1] < result[0, 2] and dsink.distance(*rows[:2], **unbalanced) == pytest.approx(result[0, 1], 2e-3)
    asked = dsink.pairwise(rows, **unbalanced, value="sinkhorn", lam=3, cluster=client)
    assert (asked.value, asked.reg) == ("sinkhorn", 4)
    assert dsink.Index.build(rows, cost=dsink.Grid(40), unbalanced=100).reg == pytest.approx(12 / 9)
    with pytest.raises(dsink.InputError, match="use value 'divergence'"):
        dsink.distance(*rows[:2], **unbalanced, value="emd")


def test_ids_in_a_frame_of_points_are_refused():
    frame = pd.DataFrame({"station": [10, 20, 30, 40], "x": [0.1, 0.9, 0.2, 0.4], "y": [0.1, 0.2, 0.7, 0.5]})
    with pytest.raises(dsink.InputError, match=r"station.*columns=\['x', 'y'\]"):
        dsink.Points(frame)
    assert dsink.Points(frame.set_index("station")).names == ["10", "20", "30", "40"]
    assert dsink.Points(dsink.read(frame, columns=":")).coordinates.shape == (4, 3)
