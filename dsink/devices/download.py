"""Copying results to the host while both the host and the card do other work."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dsink.devices.base import Array

FIRST_PAUSE_SECONDS = 5e-5
MAX_PAUSE_SECONDS = 5e-3


class Download:
    """A copy that is queued behind the current stream's work. Only page-locked memory can be filled that way.

    `cancel` tells that work to stop.
    """

    def __init__(self, cupy: Any, arrays: Sequence[Array], cancel: Callable[[], None], inputs: object = None) -> None:
        self._cancel = cancel
        self._in_use = arrays, inputs  # The arrays, and the inputs of the work that fills them, must outlive the copy.
        self._copies = []
        for array in arrays:
            memory = cupy.cuda.alloc_pinned_memory(max(array.nbytes, 1))
            copy = np.frombuffer(memory, array.dtype, array.size).reshape(array.shape)
            if array.size:
                array.get(out=copy, blocking=False)
            self._copies.append(copy)
        self._copied = cupy.cuda.Event(disable_timing=True)
        self._copied.record(cupy.cuda.get_current_stream())

    def wait(self, check_cancelled: Callable[[], None]) -> list[np.ndarray]:
        """The arrays on the host. If the wait is interrupted, the work is abandoned."""
        try:
            self._poll(check_cancelled)
        except BaseException:
            self.abandon()
            raise
        return self._copies

    def abandon(self) -> None:
        """Cancel the work, and wait for it to stop."""
        self._cancel()
        self._poll(lambda: None)

    def _poll(self, meanwhile: Callable[[], None]) -> None:
        """CUDA's own wait would keep a core busy, and could not be interrupted."""
        pause = FIRST_PAUSE_SECONDS
        while not self._copied.done:
            meanwhile()
            time.sleep(pause)
            pause = min(2 * pause, MAX_PAUSE_SECONDS)
