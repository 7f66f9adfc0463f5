"""A caching allocator for host and GPU memory.

A released block may be handed out again at once, because all of a GPU's work is ordered by one stream.
Each size class gives its lowest address first, so that a repeated call gets the addresses that it had
before, whatever order they were released in, and finds its graphs. That fails once the caller keeps a
block, such as each step's loss, since all others of its size then move up. So a program with graphs also
remembers its recent blocks, and takes those first. Small ones are given to nobody else.
"""

from hlocc.native import libc
from hlocc.native.language import (
    WORD,
    Struct,
    Words,
    atomic_add,
    atomic_store,
    call_int,
    compare_and_swap,
    stack,
)
from hlocc.runtime.executor import last_error
from hlocc.runtime.executor.records import Allocator

SMALLEST = 256
STEPS = 8  # size classes to each doubling
CLASSES = 48 * STEPS
LARGEST = 1 << 56
HUGE_PAGE = 2 << 20
CACHE_LINE = 64
MIN_TRIMMING_REQUEST = 1 << 20  # a smaller one is not worth the cache, and the wait for the GPU
MAX_SEARCHED_BLOCKS = 1024
MAX_CLAIMED_BYTES = 256 << 10
CLAIM_SLOTS = 8191  # a prime


class Heap(Struct):
    """The free blocks of one size class, as a binary min-heap."""

    blocks: Words
    count: int
    capacity: int


HEAP_WORDS = CLASSES * len(Heap.FIELDS)


def allocate(allocator: Allocator, size: int) -> int:
    """The address of `size` bytes, or 0."""
    if size >= LARGEST:
        return 0
    block = 0
    if not allocator.is_exact:
        number = _class_of(size)
        size = _class_size(number)
        is_choosy = allocator.claims and size <= MAX_CLAIMED_BYTES
        block = _take_unclaimed(allocator, number) if is_choosy else _take(allocator, number)
    if not block:
        if size >= MIN_TRIMMING_REQUEST and allocator.cached > allocator.cache_limit:
            trim(allocator)
        block = _reserve(allocator, size)
    if not block:
        trim(allocator)
        block = _reserve(allocator, size)
    if block:
        _count_use(allocator, size)
    return block


def remember(allocator: Allocator, recent: Words, block: int) -> None:
    """`recent` holds the last two blocks of one result: a loop that feeds it back alternates between two."""
    if block != recent[0]:
        forget(allocator, recent[1])
        recent[1] = recent[0]
        recent[0] = block
        allocator.claims[block % CLAIM_SLOTS] = block


def forget(allocator: Allocator, block: int) -> None:
    if _is_claimed(allocator, block):
        allocator.claims[block % CLAIM_SLOTS] = 0


def reclaim(allocator: Allocator, recent: Words, size: int) -> int:
    """Allocates one of the blocks that `remember` noted. Returns 0 if neither is free."""
    return _allocate_block(allocator, recent[0], size) or _allocate_block(allocator, recent[1], size)


def _allocate_block(allocator: Allocator, block: int, size: int) -> int:
    number, found = _class_of(size), 0
    heap = _heap(allocator, number)
    _lock(allocator)
    for position in range(min(heap.count, MAX_SEARCHED_BLOCKS)):
        if heap.blocks[position] == block:
            found = _remove(heap, position)
            allocator.cached -= _class_size(number)
            break
    atomic_store(allocator.lock, 0)
    if found:
        _count_use(allocator, _class_size(number))
    return found


def release(allocator: Allocator, block: int, size: int) -> None:
    """`size` is the one that `allocate` was given."""
    if allocator.is_exact:
        atomic_add(allocator.in_use, -size)
        _give_back(allocator, block)
        return
    number = _class_of(size)
    size = _class_size(number)
    atomic_add(allocator.in_use, -size)
    _lock(allocator)
    _push(_heap(allocator, number), block)
    allocator.cached += size
    atomic_store(allocator.lock, 0)


def release_all(allocator: Allocator, pairs: Words, words: int) -> None:
    """`pairs` holds each block's address and size."""
    for index in range(words // 2):
        release(allocator, pairs[2 * index], pairs[2 * index + 1])


def trim(allocator: Allocator) -> None:
    """Returns every cached block to the system."""
    for number in range(CLASSES):
        block = _take(allocator, number)
        while block:
            _give_back(allocator, block)
            block = _take(allocator, number)


def discard(allocator: Allocator) -> None:
    """Frees the allocator's own tables, after a last `trim`."""
    for number in range(CLASSES):
        libc.free(_heap(allocator, number).blocks.address)


def _count_use(allocator: Allocator, size: int) -> None:
    allocator.peak = max(allocator.peak, atomic_add(allocator.in_use, size) + size)
    allocator.allocations += 1
    allocator.largest = max(allocator.largest, size)


def _class_of(size: int) -> int:
    units, doublings = (max(size, 1) - 1) // SMALLEST, 0
    while units >= 2 * STEPS:
        units >>= 1
        doublings += 1
    return doublings * STEPS + units


def _class_size(number: int) -> int:
    doublings = max(number // STEPS - 1, 0)
    return (number - doublings * STEPS + 1) * SMALLEST << doublings


def _heap(allocator: Allocator, number: int) -> Heap:
    return Heap(allocator.heaps.address + number * Heap.SIZE)


def _lock(allocator: Allocator) -> None:
    while not compare_and_swap(allocator.lock, 0, 1):
        libc.sched_yield()


def _take(allocator: Allocator, number: int) -> int:
    heap, block = _heap(allocator, number), 0
    _lock(allocator)
    if heap.count:
        block = _pop(heap)
        allocator.cached -= _class_size(number)
    atomic_store(allocator.lock, 0)
    return block


def _is_claimed(allocator: Allocator, block: int) -> int:
    return allocator.claims[block % CLAIM_SLOTS] == block


def _take_unclaimed(allocator: Allocator, number: int) -> int:
    """The lowest block that no program wants back."""
    heap, best, block = _heap(allocator, number), -1, 0
    _lock(allocator)
    for position in range(heap.count):
        candidate = heap.blocks[position]
        if not _is_claimed(allocator, candidate) and (best < 0 or candidate < heap.blocks[best]):
            best = position
        if best == 0 or (best > 0 and position >= MAX_SEARCHED_BLOCKS):
            break
    if best >= 0:
        block = _remove(heap, best)
        allocator.cached -= _class_size(number)
    atomic_store(allocator.lock, 0)
    return block


def _push(heap: Heap, block: int) -> None:
    if heap.count == heap.capacity:
        grown = libc.realloc(heap.blocks.address, WORD * (2 * heap.capacity + 8))
        if not grown:
            return
        heap.blocks, heap.capacity = Words(grown), 2 * heap.capacity + 8
    hole = heap.count
    heap.count += 1
    while hole and heap.blocks[(hole - 1) // 2] > block:
        heap.blocks[hole] = heap.blocks[(hole - 1) // 2]
        hole = (hole - 1) // 2
    heap.blocks[hole] = block


def _remove(heap: Heap, position: int) -> int:
    """Raises the block to the top, and pops it there."""
    block = heap.blocks[position]
    while position:
        heap.blocks[position] = heap.blocks[(position - 1) // 2]
        position = (position - 1) // 2
    heap.blocks[0] = block
    return _pop(heap)


def _pop(heap: Heap) -> int:
    heap.count -= 1
    blocks = heap.blocks
    lowest, last, hole = blocks[0], blocks[heap.count], 0
    while 2 * hole + 1 < heap.count:
        child = 2 * hole + 1
        if child + 1 < heap.count and blocks[child + 1] < blocks[child]:
            child += 1
        if last <= blocks[child]:
            break
        blocks[hole] = blocks[child]
        hole = child
    blocks[hole] = last
    return lowest


def _reserve(allocator: Allocator, size: int) -> int:
    gpu, result = allocator.gpu, Words(stack(WORD))
    if gpu:  # narrow atomics touch the whole 32-bit word around them
        call_int(gpu.activate, gpu.context)
        if call_int(gpu.allocate, result, (max(size, 1) + 3) & -4):
            last_error.clear(gpu)
            return 0
        return result[0]
    if libc.posix_memalign(result.address, CACHE_LINE if size < 2 * HUGE_PAGE else HUGE_PAGE, size):
        return 0
    if size >= 2 * HUGE_PAGE:
        libc.madvise(result[0], size, libc.MADV_HUGEPAGE)
    return result[0]


def _give_back(allocator: Allocator, block: int) -> None:
    gpu = allocator.gpu
    if gpu:
        call_int(gpu.activate, gpu.context)
        if call_int(gpu.synchronize_stream, gpu.stream) | call_int(gpu.free, block):
            last_error.clear(gpu)
    else:
        libc.free(block)
