"""Matrix products by cuBLAS, called directly.

CuPy's `@` takes its precision from a setting of the whole process, and cannot add to a result. Here each call names its
own precision, so dsink neither obeys that setting nor changes it.
"""

from typing import Any, NamedTuple

import numpy as np

from dsink.devices.base import Array

# cuBLAS may add a sum's terms one after another, which in float32 drifts by more than the stopping rule allows once
# they are thousands. So a longer sum is taken in parts of this many terms.
SUM_TERMS = 512


class _Operand(NamedTuple):
    """A matrix, or a stack of them, as cuBLAS takes it. cuBLAS goes by columns, so it sees each one transposed."""

    pointer: int
    kind: int
    leading: int
    stack_stride: int


def multiply(cupy: Any, left: Array, right: Array, add_to: Array | None = None, coarse: bool = False) -> Array:
    """`Device.multiply`. Either factor may be a transposed view. A `coarse` product may round its factors to TF32."""
    cublas = cupy.cuda.cublas
    runtime = cupy.cuda.runtime
    *stack, inner, width = right.shape
    height = left.shape[-2]
    result = cupy.empty((*stack, height, width), dtype=left.dtype) if add_to is None else add_to
    if left.dtype == np.float64:
        kind, precision, step = runtime.CUDA_R_64F, cublas.CUBLAS_COMPUTE_64F, inner
    elif coarse:
        kind, precision, step = runtime.CUDA_R_32F, cublas.CUBLAS_COMPUTE_32F_FAST_TF32, inner
    else:
        kind, precision, step = runtime.CUDA_R_32F, cublas.CUBLAS_COMPUTE_32F, SUM_TERMS
    zero = np.zeros(1, left.dtype)
    one = np.ones(1, left.dtype)
    for start in range(0, inner, step):
        terms = slice(start, start + step)
        factors = right[..., terms, :], left[..., terms]
        kept = one if start or add_to is not None else zero
        cublas.gemmStridedBatchedEx(
            cupy.cuda.get_cublas_handle(),
            *(cublas.CUBLAS_OP_T if _is_transposed(factor) else cublas.CUBLAS_OP_N for factor in factors),
            width, height, min(step, inner - start),
            one.ctypes.data, *_operand(factors[0], kind), *_operand(factors[1], kind),
            kept.ctypes.data, *_operand(result, kind),
            stack[0] if stack else 1, precision, cublas.CUBLAS_GEMM_DEFAULT,
        )  # fmt: skip
    return result


def _is_transposed(array: Array) -> bool:
    return array.shape[-1] > 1 and array.strides[-1] != array.itemsize


def _operand(array: Array, kind: int) -> _Operand:
    # An axis of length 1 may have any stride, but cuBLAS wants one that is at least as long as the other axis.
    outer, inner = (-1, -2) if _is_transposed(array) else (-2, -1)
    leading = max(array.strides[outer] // array.itemsize, array.shape[inner])
    return _Operand(array.data.ptr, kind, leading, array.strides[0] // array.itemsize if array.ndim == 3 else 0)
