"""The thread pool for CPU kernels.

A kernel's tasks are split evenly, so that a thread meets the same data in each step of a loop. A thread takes
chunks of its own share, then of the others'. So the caller never waits for a worker that is asleep, late, or
lost in a fork.
"""

from hlocc.native import libc
from hlocc.native.language import (
    WORD,
    Struct,
    Words,
    address_of,
    atomic_add,
    atomic_load,
    atomic_store,
    call,
    compare_and_swap,
    pause,
    stack,
)
from hlocc.runtime.executor.records import Pool

SHARE_BYTES = 128  # keeps each share on a cache line of its own
STACK_BYTES = 8 << 20
SPINS = 512  # between offers of the core to other threads
IDLE_NANOSECONDS = 300_000  # before a worker sleeps


class Share(Struct):
    remaining: int  # tasks. Whoever lowers it owns them, which keeps the job from ending
    pool: Pool
    number: int
    thread: int


def run_tasks(pool: Pool, function: int, arguments: int, tasks: int) -> None:
    if tasks <= 1 or pool.threads == 1 or not compare_and_swap(pool.is_busy, 0, 1):
        if tasks:
            call(function, arguments, 0, tasks, 1)
        return
    if not pool.shares:
        _start(pool)
    participants = min(pool.threads, tasks)
    pool.function, pool.arguments, pool.tasks = function, arguments, tasks
    pool.participants, pool.unfinished = participants, tasks
    for number in range(participants):
        size = tasks * (number + 1) // participants - tasks * number // participants
        atomic_store(_share(pool, number).remaining, size)
    if atomic_load(pool.sleepers):
        _wake(pool)
    _work(pool, 0)
    spins = 0
    while atomic_load(pool.unfinished):
        spins += 1
        _relax(spins)
    atomic_store(pool.is_busy, 0)


def stop(pool: Pool) -> None:
    if pool.shares:
        atomic_store(pool.is_stopping, 1)
        _wake(pool)
        for number in range(1, pool.threads):
            if _share(pool, number).thread:
                libc.pthread_join(_share(pool, number).thread, 0)
        libc.free(pool.shares)
        pool.shares = 0


def nanoseconds() -> int:
    time = Words(stack(2 * WORD))
    libc.clock_gettime(libc.CLOCK_MONOTONIC, time.address)
    return time[0] * 1_000_000_000 + time[1]


def _share(pool: Pool, number: int) -> Share:
    return Share(pool.shares + number * SHARE_BYTES)


def _start(pool: Pool) -> None:
    pool.shares = libc.calloc(pool.threads * SHARE_BYTES + 2 * libc.OPAQUE_BYTES, 1)
    pool.mutex = _share(pool, pool.threads).address
    pool.wakeup = pool.mutex + libc.OPAQUE_BYTES
    attributes = stack(libc.OPAQUE_BYTES)
    libc.pthread_attr_init(attributes)
    libc.pthread_attr_setstacksize(attributes, STACK_BYTES)
    for number in range(1, pool.threads):
        share = _share(pool, number)
        share.pool, share.number = pool, number
        if libc.pthread_create(address_of(share.thread), attributes, address_of(_worker), share.address):
            share.thread = 0
    libc.pthread_attr_destroy(attributes)


def _wake(pool: Pool) -> None:
    libc.pthread_mutex_lock(pool.mutex)
    libc.pthread_mutex_unlock(pool.mutex)
    libc.pthread_cond_broadcast(pool.wakeup)


def _relax(spins: int) -> None:
    if spins % SPINS:
        pause()
    else:
        libc.sched_yield()


def _work(pool: Pool, own: int) -> None:
    count = atomic_load(pool.participants)
    for step in range(count):
        number = (own + step) % count
        share, done = _share(pool, number), 0
        remaining = atomic_load(share.remaining)
        while remaining:
            chunk = (remaining + 2) // 3
            if compare_and_swap(share.remaining, remaining, remaining - chunk):
                begin = pool.tasks * (number + 1) // pool.participants - remaining
                call(pool.function, pool.arguments, begin, begin + chunk, pool.participants)
                done += chunk
            remaining = atomic_load(share.remaining)
        if done and atomic_add(pool.unfinished, -done) == done:
            return


def _worker(share: Share) -> int:
    pool = share.pool
    while not atomic_load(pool.is_stopping):
        spins, deadline = 0, nanoseconds() + IDLE_NANOSECONDS
        while not atomic_load(share.remaining) and (spins % SPINS or nanoseconds() < deadline):
            spins += 1
            _relax(spins)
        if not atomic_load(share.remaining):
            libc.pthread_mutex_lock(pool.mutex)
            atomic_add(pool.sleepers, 1)
            if not atomic_load(share.remaining) and not atomic_load(pool.is_stopping):
                libc.pthread_cond_wait(pool.wakeup, pool.mutex)
            atomic_add(pool.sleepers, -1)
            libc.pthread_mutex_unlock(pool.mutex)
        _work(pool, share.number)
    return 0
