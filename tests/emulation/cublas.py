"""The one function of cuBLAS that dsink calls, with the rounding of the least accurate card that it could meet."""

import ctypes
from types import SimpleNamespace

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

# The values are those of cuBLAS's and CUDA's headers.
CONSTANTS = {
    "CUBLAS_OP_N": 0,
    "CUBLAS_OP_T": 1,
    "CUBLAS_COMPUTE_32F": 68,
    "CUBLAS_COMPUTE_64F": 70,
    "CUBLAS_COMPUTE_32F_FAST_TF32": 77,
    "CUBLAS_GEMM_DEFAULT": -1,
}
DATA_TYPES = {"CUDA_R_32F": 0, "CUDA_R_64F": 1}
DTYPES = np.dtype(np.float32), np.dtype(np.float64)


class Pointer(int):
    """An address that remembers its array, so that a read past the array's end is seen."""

    array = None


def pointer_to(array):
    pointer = Pointer(array._data.ctypes.data)
    pointer.array = array
    return SimpleNamespace(ptr=pointer)


def truncated(factor):
    """TF32 keeps 10 bits of a float32's 23. A tensor core drops the others, unless cuBLAS has rounded them first."""
    return (factor.view(np.uint32) >> 13 << 13).view(np.float32)


class Cublas(SimpleNamespace):
    """A test may replace `product`, which multiplies two stacks of matrices, or `to_tf32`."""

    def __init__(self, machine):
        super().__init__(machine=machine, product=np.matmul, to_tf32=truncated, **CONSTANTS)

    def gemmStridedBatchedEx(self, handle, transpose_a, transpose_b, m, n, k, *arguments):
        alpha, a, b, beta, c = arguments[0], arguments[1:5], arguments[5:9], arguments[9], arguments[10:14]
        count, precision, algorithm = arguments[14:]
        assert handle is self.machine.current and algorithm == self.CUBLAS_GEMM_DEFAULT
        assert all(type(size) is int and 0 < size < 2**31 for size in (m, n, k, count))
        a = self._matrices(*a, count, m, k, transpose_a)
        b = self._matrices(*b, count, k, n, transpose_b)
        c = self._matrices(*c, count, m, n, False)
        assert a.dtype == b.dtype == c.dtype and (precision == self.CUBLAS_COMPUTE_64F) == (c.dtype == np.float64)
        alpha, beta = (np.frombuffer(ctypes.string_at(address, c.itemsize), c.dtype) for address in (alpha, beta))
        is_coarse = precision == self.CUBLAS_COMPUTE_32F_FAST_TF32
        self.machine.products.append((is_coarse, count * m * n * k))
        with np.errstate(all="ignore"):
            product = alpha * (self.product(self.to_tf32(a), self.to_tf32(b)) if is_coarse else self.product(a, b))
            product *= np.float32(1 - is_coarse * k * 2**-25)  # Tensor cores round each sum towards zero.
            c[...] = product + beta * c if beta else product

    def _matrices(self, pointer, kind, leading, stride, count, rows, columns, is_transposed):
        data = self.machine.data_of(pointer.array)
        shape = (columns, rows) if is_transposed else (rows, columns)
        assert data.dtype == DTYPES[kind] and leading >= shape[0]
        view = as_strided(data, (count, *shape), data.itemsize * np.array([stride, 1, leading]))
        assert byte_bounds(view)[1] <= byte_bounds(data)[1], "cuBLAS would go past the end of an array"
        return view.swapaxes(1, 2) if is_transposed else view
