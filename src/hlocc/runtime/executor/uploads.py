"""Copies from the host to a GPU through a ring of pinned memory.

A driver makes a copy from pageable memory wait for the stream. From the ring the copy is only queued, so the
host prepares the next step while this one runs. It waits only when it is a whole ring ahead of the GPU.
"""

from hlocc.native import libc
from hlocc.native.language import Words, address_of, call_int
from hlocc.runtime import driver as d
from hlocc.runtime.executor import last_error
from hlocc.runtime.executor.records import Gpu, Staging

SLOTS = 32
SLOT_BYTES = 4 << 20
ALIGNMENT = 256


def upload(gpu: Gpu, destination: int, source: int, size: int) -> int:
    """Queues the copy, and returns a status. The source may be reused at once."""
    ring, done = gpu.staging, 0
    libc.pthread_mutex_lock(ring.mutex)
    status = call_int(gpu.activate, gpu.context)
    while done < size and not status:
        part = min(size - done, SLOT_BYTES)
        status = _make_room(gpu, ring, part)
        if not status:
            pinned = ring.slots[ring.current] + ring.used
            libc.memcpy(pinned, source + done, part)
            status = call_int(gpu.copy_to_device, destination + done, pinned, part, gpu.stream)
            ring.used += (part + ALIGNMENT - 1) & -ALIGNMENT
            done += part
    libc.pthread_mutex_unlock(ring.mutex)
    if status:
        last_error.clear(gpu)
    return status


def _make_room(gpu: Gpu, ring: Staging, size: int) -> int:
    """Moves on to the next slot if this one lacks `size` bytes. A slot gets its memory when first reached."""
    if ring.used + size > SLOT_BYTES:
        following = (ring.current + 1) % SLOTS
        status = _record(gpu, Words(address_of(ring.events[ring.current])))
        if not status and ring.events[following]:
            status = call_int(gpu.synchronize_event, ring.events[following])
        if status:
            return status
        ring.current, ring.used = following, 0
    if ring.slots[ring.current]:
        return 0
    return call_int(gpu.allocate_pinned, address_of(ring.slots[ring.current]), SLOT_BYTES, 0)


def _record(gpu: Gpu, event: Words) -> int:
    status = 0 if event[0] else call_int(gpu.create_event, event, d.EVENT_DISABLE_TIMING)
    return status or call_int(gpu.record_event, event[0], gpu.stream)
