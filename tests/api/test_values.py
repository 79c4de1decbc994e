"""Every value, through tiles, stores, resuming and `verify`."""

import sys

import numpy as np
import pytest

import dsink
from dsink.kinds import open_store
from dsink.storage.files import files_at
from dsink.tiling import Tile

SETTINGS = {
    "emd": {"value": "emd"},
    "independence": {"value": "independence"},
    "alpha": {"alpha": 0.5},
    "alpha 0": {"alpha": 0},
    "unbalanced": {"unbalanced": 4.0},
    "unbalanced divergence": {"unbalanced": 4.0, "value": "divergence", "lam": 20},
}


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_a_store_holds_the_value_and_resumes_to_the_same_bits(digits, store, client, settings):
    result = dsink.pairwise(digits[:9], out=store, tile=4, cluster=client, **settings)
    matrix = result.to_numpy()
    assert (matrix == matrix.T).all()
    assert (result.reg is None) == ("unbalanced" not in settings)
    assert matrix[1, 6] == pytest.approx(dsink.distance(digits[1], digits[6], **settings), rel=2e-3)
    checked = dsink.verify(store, sample=12)
    assert checked.ok
    assert checked.pairs_checked == 11  # the last tile has a single pair

    open_store(files_at(store)).tiles.discard(Tile(0, 1))
    assert not dsink.verify(store, sample=0).ok
    assert (dsink.resume(store, cluster=client).to_numpy() == matrix).all()
    assert (dsink.pairwise(digits[:9], out=store, cluster=client, **settings).to_numpy() == matrix).all()


@pytest.mark.parametrize(
    ("other", "named"),
    [({"alpha": 0.6}, "alpha"), ({}, "reg"), ({"value": "emd"}, "value"), ({"unbalanced": 1}, "unbal")],
)
def test_another_value_is_refused_by_name(digits, store, client, other, named):
    dsink.pairwise(digits[:2], out=store, alpha=0.5, cluster=client)
    with pytest.raises(dsink.InputError, match=named):
        dsink.pairwise(digits[:2], out=store, cluster=client, **other)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"value": "emd", "lam": 9}, "'emd' takes no lam"),
        ({"value": "independence", "alpha": 0}, "takes no alpha"),
        ({"value": "emd", "unbalanced": 1}, "takes no unbalanced"),
        ({"value": "emd", "iterations": 5}, "takes no iterations"),
        ({"reg": 1, "alpha": 0}, "reg and alpha both"),
        ({"alpha": 1, "value": "divergence"}, "only to value 'sinkhorn'"),
        ({"alpha": 1, "unbalanced": 1}, "only to balanced"),
        ({"alpha": 1, "iterations": 5}, "alpha cannot apply"),
        ({"unbalanced": 1, "iterations": 5}, "unbalanced cannot apply"),
        ({"alpha": -1}, "0 or more"),
        ({"alpha": np.inf}, "use value 'emd'"),
        ({"alpha": np.nan}, "finite"),
        ({"unbalanced": True}, "positive, finite number"),
        ({"unbalanced": 0}, "positive, finite number"),
        ({"unbalanced": 1e12}, "9 orders of magnitude"),
    ],
)
def test_bad_settings_are_refused_before_work_starts(digits, store, settings, message):
    with pytest.raises(dsink.InputError, match=message):
        dsink.pairwise(digits[:2], out=store, **settings)
    assert not store.exists()


@pytest.mark.parametrize("factor", [1e25, 1e-40])
def test_a_mass_that_float32_cannot_hold_is_refused(digits, store, factor):
    rows = digits[:2] * np.array([1, factor])[:, None, None]
    with pytest.raises(dsink.InputError, match=r"row 1 of x sums to .* divide every row"):
        dsink.pairwise(rows, unbalanced=1, out=store)
    assert np.isfinite(dsink.distance(*rows, unbalanced=1, value="divergence", dtype="float64"))


def test_the_exact_distance_needs_no_pot(digits, monkeypatch):
    monkeypatch.setitem(sys.modules, "ot", None)
    assert dsink.pairwise(digits[:2], value="emd")[0, 1] > 0
