"""Copying results to the host while both the host and the card do other work."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dsink.devices.base import Array

FIRST_PAUSE_SECONDS = 5e-5
MAX_PAUSE_SECONDS = 5e-3


class Download:
    """A copy that is queued behind the current stream's work. Only page-locked memory can be filled that way."""

    def __init__(self, cupy: Any, arrays: Sequence[Array], inputs: object) -> None:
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

    def wait(self, meanwhile: Callable[[], None] = lambda: None) -> list[np.ndarray]:
        """The arrays on the host. CUDA's own wait would keep a core busy, and could not be interrupted."""
        pause = FIRST_PAUSE_SECONDS
        while not self._copied.done:
            meanwhile()
            time.sleep(pause)
            pause = min(2 * pause, MAX_PAUSE_SECONDS)
        return self._copies
