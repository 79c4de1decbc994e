"""Streams and events. Kernels run at once, but a queued copy lands only when the host has waited for it."""

import numpy as np

from tests.emulation.signatures import check_name, checked


class Stream:
    def __init__(self, machine):
        check_name("cuda.Stream.done")
        self.machine = machine
        self.is_busy = False  # Whether a real card might still be at work on it.
        self.copies = []
        self.outer = []

    def __enter__(self):
        self.outer.append(self.machine.stream)
        self.machine.stream = self
        return self

    def __exit__(self, *_):
        self.machine.stream = self.outer.pop()

    @property
    def done(self):
        return not self.is_busy

    def copy_later(self, out, data):
        self.is_busy = True
        self.copies.append((out, data))

    def drain(self):
        while self.copies:
            np.copyto(*self.copies.pop())
        self.is_busy = False

    @checked("cuda.Stream.synchronize")
    def synchronize(self):
        self.machine.reads += self.is_busy
        self.drain()


class Event:
    """It is not done when it is first asked."""

    was_asked = False

    @checked("cuda.Event.record")
    def record(self, stream):
        check_name("cuda.Event.done")
        self.stream = stream

    @property
    def done(self):
        if self.was_asked:
            self.stream.synchronize()
            return True
        self.was_asked = True
        return False
