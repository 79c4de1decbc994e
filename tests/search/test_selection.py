"""A search selects what sorting would, on any device, and moves little between the host and a card."""

from dataclasses import replace

import numpy as np
import pytest

from dsink import Grid
from dsink.devices import CPU
from dsink.outcomes import PlacedValues
from dsink.problem.neighborhood import Neighborhood
from dsink.search import backend, bounds, knn, top_k
from dsink.search.backend import SearchBackend
from dsink.search.bounds import Bounds
from dsink.solvers.base import never_cancelled
from tests.emulation.machine import Machine, needs_compiler
from tests.problems import as_rows, make_evaluator, weights


@pytest.mark.parametrize(("width", "count"), [(1, 3), (37, 5), (37, 37), (1500, 1), (1500, 20), (1500, 300)])
def test_the_smallest_entries_are_those_that_a_stable_sort_gives(device, width, count):
    rng = np.random.default_rng(width)
    matrix = rng.standard_normal((6, width)) * 10.0 ** rng.integers(-30, 30, (6, width))
    matrix[1] = rng.choice([-np.inf, -1, -0.0, 0.0, 1, np.nextafter(1, 2), np.inf, np.nan], width)
    matrix[2] = rng.choice([-0.0, 0.0], width)
    matrix[4] = 1 + rng.integers(9, size=width) * 2.0**-52
    rows, limits = np.array([0, 1, 2, 4, 5]), np.array([0.5, np.inf, 1, 1 + 2.0**-50, -np.inf])
    orders = [[j for j in np.argsort(matrix[i], kind="stable") if matrix[i, j] < top] for i, top in zip(rows, limits)]  # noqa: B905
    left = device.upload(matrix.copy())
    for start in (0, count):
        expected = [(i, j) for k, i in enumerate(rows) for j in sorted(orders[k][start : start + count])]
        found = SearchBackend(device).shortlist(left, rows, np.nextafter(limits, -np.inf), count)[:2]
        assert [*zip(*found, strict=True)] == expected


def test_the_k_best_break_ties_by_index_in_whatever_order_they_come(device, monkeypatch):
    monkeypatch.setattr(top_k, "MIN_DEVICE_PAIRS", 0)
    rng = np.random.default_rng(0)
    matrix = rng.choice([0, 1, 2, 3, np.nan], (7, 60), p=[0.03, 0.2, 0.3, 0.3, 0.17])
    matrix[3, 2:] = np.nan
    nearest = top_k.TopK(7, Neighborhood(5), device=device)
    turns = rng.integers(3, size=matrix.shape)
    for turn in range(3):
        query, candidate = np.nonzero(turns == turn)
        values = matrix[query, candidate]
        nearest.add(PlacedValues(query, candidate, values, np.isnan(values).astype(np.uint8), values))
    order = np.argsort(matrix, kind="stable")[:, :5]
    np.testing.assert_array_equal(
        nearest.lists.padded_indices(5), np.where(np.isnan(np.take_along_axis(matrix, order, 1)), -1, order)
    )
    assert len(nearest.failures.rows) == np.isnan(matrix).sum()


def searched(rows, value, device, monkeypatch):
    """The nearest 3 of 20 queries. The host solves the pairs, so all that the device does is bounding and selecting."""
    monkeypatch.setattr(Bounds, "backend", SearchBackend.on(device))
    monkeypatch.setattr(bounds, "MAX_BOUND_SHARE", np.inf)
    search = Bounds(replace(make_evaluator(Grid((8, 8)), value=value), against_itself=True), support=30)
    queries = search.group(0, search.evaluator.prepare(as_rows(weights(rows[:20]))), False)
    candidates = search.group(0, search.evaluator.prepare(as_rows(weights(rows))), True)
    band = knn.BandSearch(search, queries, Neighborhood(3), never_cancelled)
    return lambda: (band.search(candidates), band.nearest)[1]


@needs_compiler
@pytest.mark.parametrize(("is_dense", "bounding_launches"), [(True, 1), (False, 5)])
def test_bounds_stay_on_the_card_and_a_round_is_one_launch_and_one_read(
    digits, is_dense, bounding_launches, monkeypatch
):
    monkeypatch.setattr(backend, "has_dense_bounds", lambda *_: is_dense)
    expected = searched(digits[:600], "divergence", CPU, monkeypatch)()
    machine = Machine()
    improve = searched(digits[:600], "divergence", machine.device(), monkeypatch)
    assert machine.reads == 2 and len(machine.launches) <= 6  # The host waits once for each side's bounds.
    machine.reads = 0
    machine.launches.clear()
    machine.uploads.clear()
    read_bytes = []
    monkeypatch.setattr(
        machine.cupy, "asnumpy", lambda array: read_bytes.append(array.nbytes) or machine.read(array), raising=False
    )
    found = improve()
    np.testing.assert_array_equal(found.lists.indices, expected.lists.indices)
    np.testing.assert_allclose(found.lists.distances, expected.lists.distances, rtol=2e-3)
    rounds = [name for name, *_ in machine.launches].count("take_smallest")
    assert machine.reads - 1 == rounds <= 5 and len(machine.launches) == rounds + bounding_launches
    assert sum(machine.uploads) + sum(read_bytes) < 20 * 600  # That is under a byte for each bound.
