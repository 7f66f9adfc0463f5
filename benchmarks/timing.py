"""Timing calls that return before the device has finished."""

import time


def _wait(results):
    [result] = results
    result.block_until_ready()


def seconds_per_call(run, args, calls, wait=_wait):
    """Over one batch, which waits only for its last results."""
    start = time.perf_counter()
    for _ in range(calls):
        results = run(*args)
    wait(results)
    return (time.perf_counter() - start) / calls
