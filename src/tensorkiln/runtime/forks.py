"""Keeping models usable in a forked child, which has their memory but none of their threads."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

_registry_lock = threading.RLock()
# Each model's lock, and its list of idle workspaces.
_models: weakref.WeakKeyDictionary[object, tuple[AbstractContextManager[Any], list[Any]]]
_models = weakref.WeakKeyDictionary()
_held = ExitStack()


def register(model: object, lock: AbstractContextManager[Any], idle: list[Any]) -> None:
    """A fork waits for `lock`, so the child finds no state half written. It empties `idle`."""
    with _registry_lock:
        _models[model] = lock, idle


def finalize(owner: object, release: Callable[[], object]) -> Callable[[], object]:
    """Like `weakref.finalize`, but a child leaves its parent's threads and processes alone."""
    process = os.getpid()
    return weakref.finalize(owner, lambda: process == os.getpid() and release())


def _before_fork() -> None:
    _registry_lock.acquire()
    for lock, _ in list(_models.values()):
        _held.enter_context(lock)


def _after_fork() -> None:
    _held.close()
    _registry_lock.release()


def _in_child() -> None:
    _after_fork()
    for _, idle in list(_models.values()):
        idle.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
