"""Pauses Python's cycle collector, whose scans of a growing graph make a large compile superlinear.

What a compile leaves in cycles is scanned when the pause ends, so no cycle should refer to an instruction: each keeps
all that comes before it. A nested function that calls itself is such a cycle.
"""

import contextlib
import gc
import os
import threading
from collections.abc import Iterator

_lock = threading.RLock()
_pauses: list[object] = []
_was_enabled = False


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Pauses may nest and overlap across threads. The last to end restores the earlier state."""
    global _was_enabled
    pause = object()
    try:
        with _lock:
            if not _pauses:
                _was_enabled = gc.isenabled()
            _pauses.append(pause)
            gc.disable()
        yield
    finally:
        with _lock:
            if pause in _pauses:
                _pauses.remove(pause)
                if _was_enabled and not _pauses:
                    gc.enable()


@contextlib.contextmanager
def making_lasting_objects() -> Iterator[None]:
    """A pause for imports, whose objects then join the oldest generation without being scanned.

    Otherwise their number sets off a full collection, which in a process with torch takes longer than they did.
    """
    with collector_paused():
        yield
        if not gc.get_freeze_count():  # or this would thaw what the user has frozen
            gc.freeze()
            gc.unfreeze()


def _resume_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    if _pauses and _was_enabled:
        gc.enable()
    _pauses.clear()


os.register_at_fork(after_in_child=_resume_in_child)
