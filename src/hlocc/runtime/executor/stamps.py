"""Notes when a device passes each STAMP command: by the clock on the CPU, and by an event on a GPU."""

from hlocc.native import libc
from hlocc.native.language import Struct, address_of, atomic_store, call_int, compare_and_swap
from hlocc.runtime.executor import threads
from hlocc.runtime.executor.records import OUT_OF_MEMORY, Run, Stamp

FIRST_CAPACITY = 1024
TIMED_EVENT = 0  # the flags of one


class Log(Struct):
    lock: int
    limit: int  # 0 while nobody is recording
    count: int
    capacity: int
    entries: int


class Entry(Struct):
    plan: int
    step: int
    thread: int
    time: int  # nanoseconds, or an event


def stamp(run: Run, command: Stamp) -> int:
    log = Log(command.log)
    _lock(log)
    status = _append(log, run, command.step) if log.count < log.limit else 0
    atomic_store(log.lock, 0)
    return status


def close(log: Log) -> None:
    """Once this returns, no thread adds an entry."""
    _lock(log)
    log.limit = 0
    atomic_store(log.lock, 0)


def clear(log: Log) -> None:
    libc.free(log.entries)
    log.count, log.capacity, log.entries = 0, 0, 0


def _lock(log: Log) -> None:
    while not compare_and_swap(log.lock, 0, 1):
        libc.sched_yield()


def _append(log: Log, run: Run, step: int) -> int:
    if log.count == log.capacity:
        capacity = max(2 * log.capacity, FIRST_CAPACITY)
        grown = libc.realloc(log.entries, capacity * Entry.SIZE)
        if not grown:
            return OUT_OF_MEMORY
        log.entries, log.capacity = grown, capacity
    entry, gpu, status = Entry(log.entries + log.count * Entry.SIZE), run.plan.machine.gpu, 0
    entry.plan, entry.step, entry.thread = run.plan.address, step, libc.pthread_self()
    if gpu:
        status = call_int(gpu.create_event, address_of(entry.time), TIMED_EVENT)
        status = status or call_int(gpu.record_event, entry.time, run.stream)
    else:
        entry.time = threads.nanoseconds()
    if not status:
        log.count += 1
    return status
