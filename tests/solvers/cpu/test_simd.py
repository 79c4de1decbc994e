import numpy as np
import pytest
from numba import njit

from dsink.solvers.cpu.loops import simd


@njit
def apply(exponents, positives):
    for i in range(0, len(exponents), simd.LANES):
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

    edges = np.array([-np.inf, -1e30, np.log(info.tiny), np.nan, 0, 0, 0, 0], dtype)
    apply(edges, np.ones(8, dtype))
    np.testing.assert_array_equal(edges[:5], [0, 0, 0, np.nan, 1])


@njit
def transposed(array, starts, out):
    simd.transpose(out, 3, 10, array, simd.eight(starts, 0))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_eight_vectors_are_transposed(dtype):
    array, starts, out = np.arange(100, dtype=dtype), np.array([50, 1, 9, 77, 9, 30, 92, 0]), np.zeros(83, dtype)
    transposed(array, starts, out)
    np.testing.assert_array_equal(out[3:].reshape(8, 10), np.pad(starts + np.arange(8)[:, None], ((0, 0), (0, 2))))
