"""The last step of every GPU solver of rectangles: the card makes the job's values, and the host reads them back."""

from collections.abc import Callable

import numpy as np

from dsink.devices import Array, Gpu
from dsink.devices.download import Download
from dsink.problem.settings import Dtype
from dsink.solvers.base import CheckCancelled
from dsink.solvers.cuda.launch import kernel_on, row_threads
from dsink.solvers.rectangle import RectangleBatch, RectangleSolution, Started

FINISH = "finish"  # The name of the .cu file.
FINISH_BUILDS: dict[Dtype, str] = {"float32": f"{FINISH}/float32", "float64": f"{FINISH}/float64"}
SHARED_BYTES = 4096
CONSTANTS = {"SHARED_BYTES": SHARED_BYTES}


def finish_rectangle(
    device: Gpu, batch: RectangleBatch, values: Array, n_iter: Array, cancel: Callable[[], None] = lambda: None
) -> Started[RectangleSolution]:
    """Queue the finishing of a rectangle, and its copy to the host, behind the current stream's work.

    `values` is in float64 and in units of reg, with no offset subtracted, and has NaN for a pair that was not solved.
    `n_iter` is in int32. Both are contiguous, row by row, and what lies below a triangle's diagonal is never read.
    `cancel` tells the solver's launches to stop. It is kept until they end, and so are any arrays that it refers to.
    """
    xp = device.xp
    rectangle = batch.rectangle
    height, width = rectangle.shape
    dtype, least, small = batch.finishing
    offsets = device.upload(np.concatenate([batch.source_offset, batch.target_offset], dtype=np.float64))
    finished = xp.empty((height, width), dtype=dtype)
    mirror = xp.empty((width * rectangle.is_mirrored, height), dtype=dtype)
    counts = xp.empty((height, 3), dtype="int64")
    arguments = (
        values, n_iter, offsets, np.int32(width), np.int32(rectangle.is_triangle),
        np.float64(least), np.float64(batch.corner.geometry.reg), np.float64(small),
        finished, mirror, np.int32(rectangle.is_mirrored), counts,
    )  # fmt: skip
    kernel = kernel_on(device, FINISH, "finish_rows", dtype, **CONSTANTS)
    kernel((height,), (row_threads(width),), arguments, shared_mem=SHARED_BYTES)
    copies = Download(xp, [finished, mirror, counts], cancel, arguments)

    def finish(check_cancelled: CheckCancelled) -> RectangleSolution:
        values, mirror, counts = copies.wait(check_cancelled)
        return RectangleSolution(values, mirror if rectangle.is_mirrored else None, *counts.sum(axis=0).tolist())

    return Started(finish, copies.abandon)
