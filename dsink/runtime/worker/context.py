"""What a worker's process keeps between the tasks of a run, so that it reads the cost and builds kernels once.

A context's `solve(tiles, check_cancelled)` is a generator. `tiles` says of each tile whether it is a retry. It yields
each tile once, with its contents and the work that each solver did. It may solve several tiles in one launch, and may
have the next launch running when it yields. The task may close it early. What it yields is written by another thread,
so it must not change that afterwards.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple, TypeAlias, assert_never

from dsink.devices import Device
from dsink.devices.forks import after_fork
from dsink.runtime.worker.matrix import MatrixContext
from dsink.runtime.worker.neighbors import NeighborsContext
from dsink.runtime.worker.pairs import PairsContext
from dsink.storage.store import Store

CONTEXTS_KEPT = 8

Context: TypeAlias = MatrixContext | NeighborsContext | PairsContext


class ContextKey(NamedTuple):
    """Two tasks share a context if they belong to one run and solve on one device."""

    url: str
    token: str
    device: Device


_contexts_lock = threading.Lock()
_contexts: OrderedDict[ContextKey, Context] = OrderedDict()  # The least recently used comes first.


@after_fork
def _forget_contexts() -> None:
    global _contexts_lock
    _contexts_lock = threading.Lock()
    _contexts.clear()


def context_for(key: ContextKey, open_store: Callable[[], Store]) -> Context:
    """The context that this process keeps for `key`. The first task to ask opens the store and builds it."""
    with _contexts_lock:
        if key not in _contexts:
            _contexts[key] = _new_context(open_store(), key.device)
            if len(_contexts) > CONTEXTS_KEPT:
                _contexts.popitem(last=False)
        _contexts.move_to_end(key)
        return _contexts[key]


def _new_context(store: Store, device: Device) -> Context:
    match store.manifest.kind:
        case "matrix":
            return MatrixContext(store, device)
        case "neighbors":
            return NeighborsContext(store, device)
        case "pairs":
            return PairsContext(store, device)
        case "index":
            raise AssertionError("an index has no tasks")
        case unknown:
            assert_never(unknown)


def drop_contexts(token: str) -> None:
    """Free what this process kept for the run whose lease has this token."""
    with _contexts_lock:
        for key in [key for key in _contexts if key.token == token]:
            del _contexts[key]
