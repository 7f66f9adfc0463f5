"""Wall time by phase of a compile."""

import contextlib
import time
from collections.abc import Iterator
from contextvars import ContextVar

_seconds: ContextVar[dict[str, float] | None] = ContextVar("seconds", default=None)


@contextlib.contextmanager
def recording() -> Iterator[dict[str, float]]:
    """Collects the seconds of each phase that runs inside, in order."""
    seconds: dict[str, float] = {}
    token = _seconds.set(seconds)
    try:
        yield seconds
    finally:
        _seconds.reset(token)


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    """Adds the time of the block to the phase `name`. A part of a phase is named as in `passes/cse`."""
    seconds, start = _seconds.get(), time.perf_counter()
    if seconds is not None:
        seconds.setdefault(name, 0.0)
    try:
        yield
    finally:
        if seconds is not None:
            seconds[name] += time.perf_counter() - start
