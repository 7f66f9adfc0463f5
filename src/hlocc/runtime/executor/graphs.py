"""Replays a stretch of GPU launches as a graph.

A graph has its addresses built in, so each stretch keeps a few graphs, keyed by the allocations that it uses.
Addresses seen for the first time are launched one by one. Seen again, they are captured, into the graph
that has gone unused the longest. The body of a stretch holds graphs of its parts, so a few addresses that
keep changing cost only the launches that use them.
"""

from hlocc.native import libc
from hlocc.native.language import (
    WORD,
    Struct,
    Words,
    address_of,
    atomic_add,
    atomic_load,
    call,
    call_int,
    compare_and_swap,
    stack,
    static,
)
from hlocc.runtime import driver as d
from hlocc.runtime.executor import last_error
from hlocc.runtime.executor.records import MARKS, PYTHON_ERROR, Branch, Gpu, Graph, Plan, Run

ENTRIES = 8
PAYBACK_REPLAYS = 4  # a graph that is launched less often was not worth its capture
MAX_PATIENCE = 63
CAPTURING = -1


class Gate(Struct):
    """Lets one thread of the process build a HIP graph at a time, and none while a library is being set up.

    Graphs that are built at once can lose kernels. A synchronous call, on any thread and for any GPU, fails
    during a capture, and hipBLASLt then exits the process.
    """

    holders: int  # CAPTURING, or the number of threads that forbid it


GATE = static(Gate)


class Cache(Struct):
    """The entries follow, each with its key after it."""

    entry_bytes: int
    clock: int
    patience: int  # further sightings to wait for before a capture. It grows when captures do not pay
    cannot_capture: int
    cannot_loop: int


class ConditionalNode(Struct):
    """The start of CUgraphNodeParams."""

    kind: int
    reserved: int
    condition: int
    form_and_body_count: int
    bodies: Words
    context: int


class Entry(Struct):
    uses: int
    is_ready: int
    last_use: int
    executable: int


def replay(run: Run, command: Graph, perform: int) -> int:
    """`perform(run, begin, end)` queues the commands between two addresses."""
    plan, gpu = run.plan, run.plan.machine.gpu
    if run.is_capturing or command.number >= plan.graph_count:
        return _perform_body(run, command, perform)
    allocations, key_bytes = Words(command.address + Graph.SIZE), WORD * command.count
    if not plan.graphs[command.number]:
        plan.graphs[command.number] = libc.calloc(1, Cache.SIZE + ENTRIES * (Entry.SIZE + key_bytes))
    cache = Cache(plan.graphs[command.number])
    if not cache or cache.cannot_capture:
        return _perform_body(run, command, perform)
    cache.entry_bytes = Entry.SIZE + key_bytes
    key = Words(stack(key_bytes))
    for index in range(command.count):
        key[index] = run.bases[allocations[index]]
    entry = _find(cache, key.address, key_bytes)
    if not entry.is_ready and entry.uses > cache.patience and _enter_gate(gpu):
        loops = command.is_iteration and gpu.looping.address and not cache.cannot_loop
        status = _capture(run, command, entry, perform, loops)
        if gpu.is_hip:
            atomic_add(GATE.holders, -CAPTURING)
        if status:
            last_error.clear(gpu)
        if status == PYTHON_ERROR:
            return status
        if loops:
            cache.cannot_loop = status
        else:
            cache.cannot_capture = status
    entry.uses += 1
    if entry.is_ready:
        plan.replays += 1
        return call_int(gpu.launch_graph, entry.executable, run.stream)
    status = _perform_body(run, command, perform)
    if status:
        entry.uses = 0
    return status


def branch(run: Run, command: Branch) -> int:
    """A step from before this capture needs no wait, since its own graph is launched earlier."""
    gpu, distances = run.plan.machine.gpu, Words(command.address + Branch.SIZE)
    if run.stream != gpu.capture_stream:
        return 0
    status = call_int(gpu.record_event, gpu.marks[gpu.mark_count % MARKS], run.stream)
    status = status or call_int(
        gpu.set_capture_dependencies, run.stream, 0, 0, d.CUDA_SET_CAPTURE_DEPENDENCIES
    )
    gpu.mark_count += 1
    for index in range(command.count):
        mark = gpu.mark_count - distances[index]
        if mark >= 0 and not status:
            status = call_int(gpu.wait_for_event, run.stream, gpu.marks[mark % MARKS], 0)
    return status


def forbid_captures() -> None:
    """Waits for any capture to end, and lets none begin until `allow_captures`."""
    while True:
        holders = atomic_load(GATE.holders)
        if holders != CAPTURING and compare_and_swap(GATE.holders, holders, holders + 1):
            break
        libc.sched_yield()


def allow_captures() -> None:
    atomic_add(GATE.holders, -1)


def discard(plan: Plan) -> None:
    """Destroys the plan's graphs. None may be running."""
    for number in range(plan.graph_count):
        cache = Cache(plan.graphs[number])
        for index in range(ENTRIES if cache else 0):
            if _entry(cache, index).executable:
                call_int(plan.machine.gpu.destroy_executable_graph, _entry(cache, index).executable)
        libc.free(cache.address)
        plan.graphs[number] = 0


def _enter_gate(gpu: Gpu) -> int:
    """Never waits, since the holder may be waiting for a collective that this thread has yet to queue."""
    return not gpu.is_hip or compare_and_swap(GATE.holders, 0, CAPTURING)


def _entry(cache: Cache, index: int) -> Entry:
    return Entry(cache.address + Cache.SIZE + index * cache.entry_bytes)


def _find(cache: Cache, key: int, key_bytes: int) -> Entry:
    cache.clock += 1
    oldest = _entry(cache, 0)
    for index in range(ENTRIES):
        entry = _entry(cache, index)
        if entry.uses and not libc.memcmp(entry.address + Entry.SIZE, key, key_bytes):
            entry.last_use = cache.clock
            return entry
        if entry.last_use < oldest.last_use:
            oldest = entry
    if oldest.is_ready and oldest.uses <= cache.patience + PAYBACK_REPLAYS:
        cache.patience = min(2 * cache.patience + 1, MAX_PATIENCE)
    oldest.uses, oldest.is_ready, oldest.last_use = 0, 0, cache.clock
    libc.memcpy(oldest.address + Entry.SIZE, key, key_bytes)
    return oldest


def _capture(run: Run, command: Graph, entry: Entry, perform: int, loops: int) -> int:
    """Uses a stream of its own, so that other threads' copies stay out of the graph."""
    gpu, graph, captured = run.plan.machine.gpu, Words(stack(WORD)), stack(WORD)
    arguments = Words(stack(4 * WORD))  # of `Looping.decide`, then their addresses
    graph[0], gpu.mark_count = 0, 0
    if loops:
        status = _begin_loop(gpu, graph, arguments.address)
    else:
        status = call_int(gpu.begin_capture, gpu.capture_stream, d.CAPTURE_MODE_RELAXED)
    if not status:
        stream = run.stream
        run.stream, run.is_capturing = gpu.capture_stream, 1
        status = _perform_body(run, command, perform)
        if loops and not status:
            arguments[1] = run.bases[command.predicate_allocation] + command.predicate_offset
            arguments[2], arguments[3] = address_of(arguments[0]), address_of(arguments[1])
            addresses = address_of(arguments[2])
            status = call_int(gpu.launch, gpu.looping.decide, 1, 1, 1, 1, 1, 1, 0, run.stream, addresses, 0)
        run.stream, run.is_capturing = stream, 0
        ended = call_int(gpu.end_capture, gpu.capture_stream, captured if loops else graph.address)
        status = status or ended or _instantiate(gpu, entry, graph[0], loops, stream)
    if graph[0]:
        call_int(gpu.destroy_graph, graph[0])
    entry.is_ready = not status
    return status


def _begin_loop(gpu: Gpu, graph: Words, condition: int) -> int:
    """Makes a graph of one do-while node, and starts to capture its body."""
    looping, node = gpu.looping, ConditionalNode(stack(d.CUDA_NODE_PARAMETERS_BYTES))
    libc.memset(node.address, 0, d.CUDA_NODE_PARAMETERS_BYTES)
    status = call_int(looping.create_graph, graph, 0) or call_int(
        looping.create_condition, condition, graph[0], gpu.context, 1, d.CUDA_CONDITION_ASSIGN_DEFAULT
    )
    node.kind, node.condition, node.context = d.CUDA_NODE_CONDITIONAL, Words(condition)[0], gpu.context
    node.form_and_body_count = d.CUDA_CONDITIONAL_WHILE | 1 << 32
    return (
        status
        or call_int(looping.add_node, stack(WORD), graph[0], 0, 0, node)
        or call_int(looping.capture_into, gpu.capture_stream, node.bodies[0], 0, 0, 0, d.CAPTURE_MODE_RELAXED)
    )


def _perform_body(run: Run, command: Graph, perform: int) -> int:
    begin = command.address + Graph.SIZE + WORD * command.count
    return call(perform, run, begin, command.address + WORD * command.length)


def _instantiate(gpu: Gpu, entry: Entry, graph: int, loops: int, stream: int) -> int:
    """A looping graph is never updated, since its kernel holds the handle of its own condition."""
    if entry.executable:
        can_update = gpu.update_graph and not loops
        if can_update and not call_int(gpu.update_graph, entry.executable, graph, stack(WORD), stack(WORD)):
            return 0
        call_int(gpu.synchronize_stream, stream)
        call_int(gpu.destroy_executable_graph, entry.executable)
        entry.executable = 0
    return call_int(gpu.instantiate_graph, address_of(entry.executable), graph, 0)
