"""Runs a program's commands, on the CPU or on a GPU."""

from hlocc.native import libc
from hlocc.native.language import WORD, Words, address_of, call, call_int, load8, load32, stack
from hlocc.program.thunks import CONSTANTS, SCRATCH
from hlocc.runtime import driver as d
from hlocc.runtime.executor import graphs, last_error, memory, stamps, threads
from hlocc.runtime.executor import records as r

COMMANDS_PER_CLOCK_READ = 16
NANOSECONDS_PER_SIGNAL_CHECK = 50_000_000
COPY_TASK_BYTES = 128 << 10


def execute(plan: r.Plan, bases: Words) -> int:
    """Runs the program, or on a GPU queues it. Returns a status.

    The caller fills in the parameters' addresses. A result whose address is 0 gets memory from the device's
    allocator, which the caller later releases. To donate a parameter, give its result the same address.
    """
    gpu = plan.machine.gpu
    return _run(plan, bases, gpu.stream if gpu else 0, 0, address_of(_with_memory))


def queue(plan: r.Plan, bases: Words, stream: int, is_capturing: int) -> int:
    """`execute` for a caller with memory and a stream of its own, who has filled in all of `bases`.

    While the caller captures that stream, kernels are launched one by one, and so become part of its graph.
    """
    return _run(plan, bases, stream, is_capturing, address_of(_perform_all))


def _run(plan: r.Plan, bases: Words, stream: int, is_capturing: int, work: int) -> int:
    machine, gpu = plan.machine, plan.machine.gpu
    run = r.Run(stack(r.Run.SIZE))
    run.plan, run.bases, run.stream, run.is_capturing = plan, bases, stream, is_capturing
    run.countdown, run.next_signal_check = COMMANDS_PER_CLOCK_READ, 0
    locks = gpu and gpu.owner != libc.pthread_self()  # a host callback may run another program
    if locks:
        libc.pthread_mutex_lock(gpu.mutex)
        gpu.owner = libc.pthread_self()
    status = _activate(gpu) or call(work, run)
    if locks:
        gpu.owner = 0
        libc.pthread_mutex_unlock(gpu.mutex)
    if status:
        last_error.clear(gpu)
    if status == r.PYTHON_ERROR:
        call(machine.raise_held, run)
    return status


def _activate(gpu: r.Gpu) -> int:
    """Follows any Python code too, which may have made another GPU current."""
    return call_int(gpu.activate, gpu.context) if gpu else 0


def _with_memory(run: r.Run) -> int:
    plan, bases, allocator = run.plan, run.bases, run.plan.machine.allocator
    results, given = Words(address_of(bases[plan.first_result])), Words(stack(WORD * plan.result_count))
    libc.memcpy(given.address, results.address, WORD * plan.result_count)
    bases[CONSTANTS] = plan.constants
    bases[SCRATCH] = 0
    if plan.recent_blocks:
        _reclaim_blocks(plan, bases)
    if plan.temp_bytes and not bases[SCRATCH]:
        bases[SCRATCH] = memory.allocate(allocator, plan.temp_bytes)
    status = r.OUT_OF_MEMORY if plan.temp_bytes and not bases[SCRATCH] else 0
    for index in range(plan.result_count):
        if status:
            break
        size, donor = plan.result_sizes[index], plan.donors[index]
        results[index] = results[index] or memory.allocate(allocator, size)
        if not results[index]:
            status = r.OUT_OF_MEMORY
        elif donor and size and bases[donor] != results[index]:
            status = _copy(run, bases[donor], results[index], size)
    if plan.recent_blocks and not status:
        _remember_blocks(plan, bases)
    status = status or _perform_all(run)
    if bases[SCRATCH]:
        memory.release(allocator, bases[SCRATCH], plan.temp_bytes)
    for index in range(plan.result_count if status else 0):
        if results[index] != given[index]:
            memory.release(allocator, results[index], plan.result_sizes[index])
            results[index] = 0
    return status


def forget_blocks(plan: r.Plan) -> None:
    """Gives up the claims of a plan that will not run again."""
    for index in range(2 * plan.result_count + 2 if plan.recent_blocks else 0):
        memory.forget(plan.machine.allocator, plan.recent_blocks[index])


def _recent(plan: r.Plan, index: int) -> Words:
    return Words(address_of(plan.recent_blocks[2 * index]))


def _reclaim_blocks(plan: r.Plan, bases: Words) -> None:
    """Comes before any new allocation, which might take one of them."""
    allocator, first = plan.machine.allocator, plan.first_result
    if plan.temp_bytes:
        bases[SCRATCH] = memory.reclaim(allocator, _recent(plan, plan.result_count), plan.temp_bytes)
    for index in range(plan.result_count):
        if not bases[first + index]:
            bases[first + index] = memory.reclaim(allocator, _recent(plan, index), plan.result_sizes[index])


def _remember_blocks(plan: r.Plan, bases: Words) -> None:
    memory.remember(plan.machine.allocator, _recent(plan, plan.result_count), bases[SCRATCH])
    for index in range(plan.result_count):
        memory.remember(plan.machine.allocator, _recent(plan, index), bases[plan.first_result + index])


def _perform_all(run: r.Run) -> int:
    return _perform(run, run.plan.code.address, address_of(run.plan.code[run.plan.length]))


def _perform(run: r.Run, begin: int, end: int) -> int:
    status = _check_signals(run) if begin == end else 0
    while begin < end and not status:
        command = r.Command(begin)
        begin += WORD * command.length
        status = _perform_one(run, command, begin) or _check_signals(run)
    return status


def _perform_one(run: r.Run, command: r.Command, end: int) -> int:
    kind, at, status = command.kind, command.address, 0
    if kind == r.TASKS or kind == r.LAUNCH or kind == r.COOPERATIVE_LAUNCH or kind == r.CALL:
        return _invoke(run, r.Invoke(at))
    if kind == r.COPY:
        ends = Words(at + r.Copy.SIZE)
        return _copy(run, run.bases[ends[0]] + ends[1], run.bases[ends[2]] + ends[3], r.Copy(at).size)
    if kind == r.GRAPH:
        return graphs.replay(run, r.Graph(at), address_of(_perform))
    if kind == r.BRANCH:
        return graphs.branch(run, r.Branch(at))
    if kind == r.STAMP:
        return stamps.stamp(run, r.Stamp(at))
    if kind == r.REPEAT:
        for _ in range(r.Repeat(at).times):
            status = _perform(run, at + r.Repeat.SIZE, end)
            if status:
                break
        return status
    return _choose(run, r.Choice(at), end)


def _invoke(run: r.Run, command: r.Invoke) -> int:
    machine, count = run.plan.machine, command.count
    operands, values = Words(command.address + r.Invoke.SIZE), Words(stack(2 * WORD * count))
    map_count = 0
    for index in range(count):
        allocation = operands[2 * index]
        values[index] = operands[2 * index + 1] + (0 if allocation < 0 else run.bases[allocation])
        map_count += 1 if allocation == r.TENSOR_MAP else 0
    function = run.plan.functions[command.function]
    if command.kind == r.TASKS:
        threads.run_tasks(machine.pool, function, values.address, command.grid_x)
        run.countdown -= command.grid_x  # a large kernel is worth a look at the clock
        return 0
    if command.kind == r.CALL:
        return call(machine.call_object, run, function, values, count) or _activate(machine.gpu)
    encoded = stack(d.CUDA_TENSOR_MAP_BYTES * (map_count + 1))
    encoded += -encoded & d.CUDA_TENSOR_MAP_BYTES - 1  # aligned to its size
    for index in range(count):
        values[count + index] = address_of(values[index])
        if operands[2 * index] == r.TENSOR_MAP:
            status = _encode(run, r.TensorMap(address_of(operands[2 * count + values[index]])), encoded)
            if status:
                return status
            values[count + index] = encoded
            encoded += d.CUDA_TENSOR_MAP_BYTES
    x, y, z, parameters = command.grid_x, command.grid_y, command.grid_z, address_of(values[count])
    gpu, block, lds_bytes, stream = machine.gpu, command.block, command.lds_bytes, run.stream
    if command.kind == r.COOPERATIVE_LAUNCH:
        return call_int(
            gpu.launch_cooperatively, function, x, y, z, block, 1, 1, lds_bytes, stream, parameters
        )
    return call_int(gpu.launch, function, x, y, z, block, 1, 1, lds_bytes, stream, parameters, 0)


def _encode(run: r.Run, record: r.TensorMap, destination: int) -> int:
    dims, array_bytes = record.address + r.TensorMap.SIZE, WORD * record.rank
    return call_int(
        run.plan.machine.gpu.encode_tensor_map,
        destination,
        record.element,
        record.rank,
        run.bases[record.allocation] + record.offset,
        dims,
        dims + array_bytes,
        dims + 2 * array_bytes,
        dims + 3 * array_bytes,
        0,  # no interleaving
        record.swizzle,
        d.CUDA_TENSOR_MAP_L2_PROMOTION_128_BYTES,
        0,  # zeros past the edges
    )


def _copy(run: r.Run, source: int, destination: int, size: int) -> int:
    machine = run.plan.machine
    if machine.gpu:
        return call_int(machine.gpu.copy_on_device, destination, source, size, run.stream)
    job = Words(stack(3 * WORD))
    job[0], job[1], job[2] = source, destination, size
    threads.run_tasks(machine.pool, address_of(_copy_tasks), job.address, (size - 1) // COPY_TASK_BYTES + 1)
    return 0


def _copy_tasks(job: Words, begin: int, end: int, _threads: int) -> None:
    start = begin * COPY_TASK_BYTES
    libc.memcpy(job[1] + start, job[0] + start, min(end * COPY_TASK_BYTES, job[2]) - start)


def _choose(run: r.Run, command: r.Choice, end: int) -> int:
    gpu, body, status = run.plan.machine.gpu, command.address + r.Choice.SIZE, 0
    while not status:
        place = run.bases[command.allocation] + command.offset
        if gpu:
            status = call_int(gpu.copy_to_host, gpu.pinned, place, command.size, run.stream)
            status = status or call_int(gpu.synchronize_stream, run.stream)
            place = gpu.pinned
            run.countdown = 0  # the wait may have been long
        if status or (command.kind == r.WHILE and not load8(place)):
            break
        if command.kind == r.SWITCH:
            index = (0 if load8(place) else 1) if command.size == 1 else load32(place)
            for _ in range(command.count - 1 if index < 0 else min(index, command.count - 1)):
                body += WORD * r.Command(body).length
            return _perform(run, body, body + WORD * r.Command(body).length)
        status = _perform(run, body, end)
    return status


def _check_signals(run: r.Run) -> int:
    """Lets Ctrl-C through now and then. A short run never takes the GIL."""
    run.countdown -= 1
    if run.countdown > 0 or run.is_capturing or not run.plan.machine.check_signals:
        return 0
    run.countdown = COMMANDS_PER_CLOCK_READ
    now, due = threads.nanoseconds(), run.next_signal_check
    if now < due:
        return 0
    run.next_signal_check = now + NANOSECONDS_PER_SIGNAL_CHECK
    return (call(run.plan.machine.check_signals, run) or _activate(run.plan.machine.gpu)) if due else 0
