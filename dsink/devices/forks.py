"""A forked child has its parent's locks and counts, but only the thread that forked. Windows does not fork."""

import os
from collections.abc import Callable
from typing import Any, TypeAlias

Hook: TypeAlias = Callable[[], Any]

_register = getattr(os, "register_at_fork", lambda **_: None)


def before_fork(prepare: Hook) -> Hook:
    """Call `prepare` whenever this process is about to fork."""
    _register(before=prepare)
    return prepare


def after_fork(reset: Hook) -> Hook:
    """Have every forked child call `reset` first."""
    _register(after_in_child=reset)
    return reset


def hold_over_forks(lock: Any) -> None:
    """Make every fork wait for a lock, so that the child finds it free, and what it guards whole."""
    _register(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
