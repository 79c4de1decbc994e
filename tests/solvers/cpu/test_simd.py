import numpy as np
import pytest
from numba import njit

from dsink.solvers.cpu.loops import blocks, simd
from dsink.solvers.cpu.loops.simd import LANES


@njit
def apply(exponents, positives):
    for i in range(0, len(exponents), LANES):
        simd.store(exponents, i, simd.exp(simd.load(exponents, i)))
        simd.store(positives, i, simd.log(simd.load(positives, i)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_exp_and_log_are_accurate_over_the_whole_range(dtype):
    info = np.finfo(dtype)
    exponents = np.r_[np.linspace(np.log(info.tiny) + 2, np.log(info.max) - 2, 4000), np.linspace(-1, 1, 4000)].astype(
        dtype
    )
    positives = np.exp(exponents)
    exps, logs = exponents.copy(), positives.copy()
    apply(exps, logs)
    np.testing.assert_allclose(exps, np.exp(exponents.astype(float)), rtol=2 * info.eps)
    np.testing.assert_allclose(logs, np.log(positives.astype(float)), rtol=3 * info.eps)

    edges = np.resize(np.array([-np.inf, -1e30, np.log(info.tiny), np.nan, 0], dtype), LANES)
    apply(edges, np.ones(LANES, dtype))
    np.testing.assert_array_equal(edges[:5], [0, 0, 0, np.nan, 1])


@njit
def transposed(matrix, starts, out):
    blocks.transpose(matrix, starts, 1, out, 3, LANES + 2)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_square_of_scattered_rows_is_transposed(dtype):
    starts = np.random.default_rng(0).integers(80, size=1 + LANES)
    out = np.zeros(3 + LANES * (LANES + 2), dtype)
    transposed(np.arange(100, dtype=dtype), starts, out)
    expected = np.pad(starts[1:] + np.arange(LANES)[:, None], ((0, 0), (0, 2)))
    np.testing.assert_array_equal(out[3:].reshape(LANES, -1), expected)


@njit
def multiply_both_ways(matrix, starts, states, n, slots, products):
    for j in range(0, len(starts), LANES // len(slots)):
        simd.store(products, j * len(slots), blocks.row_products(matrix, starts, j, states, 0, n, slots))
    blocks.add_rows(matrix, starts, 0, states, n, n, slots, products)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n_slots", [1, 4])
def test_a_block_of_rows_is_multiplied_from_both_sides(dtype, n_slots):
    rng = np.random.default_rng(0)
    n = 3 * LANES
    matrix = rng.integers(9, size=(40, n)).astype(dtype)
    rows = rng.integers(40, size=blocks.added_rows(n_slots))
    states = rng.integers(9, size=(n_slots, 2 * n)).astype(dtype)
    expected_products = matrix[rows] @ states[:, :n].T
    expected_sums = states[:, n:] + expected_products.T @ matrix[rows]
    products = np.zeros(len(rows) * n_slots, dtype)
    multiply_both_ways(matrix.ravel(), rows * n, states, n, tuple(range(n_slots)), products)
    np.testing.assert_array_equal(products, expected_products.ravel())
    np.testing.assert_array_equal(states[:, n:], expected_sums)
