"""How fast a run is finishing pairs."""

import time
from collections import deque

WINDOW_SECONDS = 120.0
MIN_SAMPLES = 16  # These are kept however old they are, because a slow job may finish no tile in a window.


class RateMeter:
    """Counts finished pairs, from the moment that the first task goes out.

    Its clock is `perf_counter`, since `monotonic` can stand still for 16 ms on Windows.
    """

    def __init__(self) -> None:
        self.pairs = 0
        self._began: float | None = None
        self._samples: deque[tuple[float, int]] = deque()  # A time, and the pairs finished by then.

    def start(self) -> None:
        """Start the clock, unless it is running."""
        if self._began is None:
            self._began = time.perf_counter()
            self._samples.append((self._began, 0))

    def overall(self) -> float | None:
        """Pairs a second over the whole run, or None if it has finished none."""
        if self._began is None or not self.pairs:
            return None
        return self.pairs / (time.perf_counter() - self._began)

    def recent(self) -> float | None:
        """Pairs a second of late, so that the time left follows the workers that come and go."""
        if not self.pairs:
            return None
        now = time.perf_counter()
        if self.pairs > self._samples[-1][1]:
            self._samples.append((now, self.pairs))
        while len(self._samples) > MIN_SAMPLES and now - self._samples[1][0] > WINDOW_SECONDS:
            self._samples.popleft()
        then, pairs_then = self._samples[0]
        return (self.pairs - pairs_then) / (now - then)
