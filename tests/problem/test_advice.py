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


def test_a_huge_finite_cost_points_to_inf_and_is_still_solved():
    steps = abs(LINE[:, None] - LINE).astype(float)
    a, b = [2, 1, 1, 0], [0, 1, 1, 2]
    with pytest.warns(dsink.DsinkWarning, match="jumps from 2 to entries of up to 1e.12.* write inf"):
        assert dsink.distance(a, b, cost=np.where(steps > 2, 1e12, steps), value="emd") == pytest.approx(1.5)
    for cost, scale in (np.where(steps > 2, np.inf, steps), 1), (steps * 1e12, 1e12):
        assert dsink.distance(a, b, cost=cost, value="emd") == pytest.approx(1.5 * scale)


def test_unbalanced_transport_cost_is_said_to_be_no_dissimilarity(client):
    rows = np.eye(4)[:2]
    unbalanced = {"cost": dsink.Grid(4), "unbalanced": 1}
    with pytest.warns(dsink.DsinkWarning, match="no dissimilarity"):
        dsink.pairwise(rows, **unbalanced, cluster=client)
    with pytest.warns(dsink.DsinkWarning, match="no dissimilarity"):
        dsink.distance(*rows, **unbalanced)
    assert dsink.distance(*rows, **unbalanced, value="divergence") > 0
    assert dsink.transport_plan(*rows, **unbalanced)[0, 1] > 0
    with pytest.raises(dsink.InputError, match="use value 'divergence'"):
        dsink.distance(*rows, **unbalanced, value="emd")


def test_ids_in_a_frame_of_points_are_named():
    frame = pd.DataFrame({"station": [10, 20, 30, 40], "x": [0.1, 0.9, 0.2, 0.4], "y": [0.1, 0.2, 0.7, 0.5]})
    with pytest.warns(dsink.DsinkWarning, match='"station" of the points'):
        dsink.Points(frame)
    assert dsink.Points(frame.set_index("station")).names == ["10", "20", "30", "40"]
    assert dsink.Points(dsink.read(frame, columns=":")).coordinates.shape == (4, 3)
