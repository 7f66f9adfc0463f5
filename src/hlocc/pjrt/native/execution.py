"""PJRT_LoadedExecutable_Execute. On one device, only a failure or a callback enters Python."""

from hlocc.native import libc
from hlocc.native.language import WORD, Words, address_of, call, call_int, compare_and_swap, stack
from hlocc.pjrt import protocol
from hlocc.pjrt.native import buffers, events, python
from hlocc.pjrt.native.errors import new_error
from hlocc.pjrt.native.records import STATE, Buffer, Device, Executable, Failure, Loaded
from hlocc.program.thunks import FIRST_PARAMETER


def loadedexecutable_execute(args: protocol.LoadedExecutable_Execute) -> int:
    executable = Executable(args.executable)
    if executable.is_deleted:
        return _invalid(address_of(b"the executable has been deleted"))
    if args.device_count != executable.device_count:
        return _invalid(address_of(b"the executable was compiled for another number of devices"))
    error = run(args, 0) if args.device_count == 1 else python.serve(python.EXECUTE, args.address)
    if error != python.INTERRUPTED:
        return error
    # An error would reach the user before the KeyboardInterrupt that is on its way, so the outputs carry it.
    for position in range(args.device_count):
        _publish(args, position, Words(0))
    return 0


def loadedexecutable_delete(args: protocol.LoadedExecutable_Delete) -> None:
    Executable(args.executable).is_deleted = 1


def loadedexecutable_isdeleted(args: protocol.LoadedExecutable_IsDeleted) -> None:
    args.is_deleted = Executable(args.executable).is_deleted


def run(args: protocol.LoadedExecutable_Execute, position: int) -> int:
    """Runs the part of one device."""
    loaded = Loaded(Executable(args.executable).loaded[position])
    count, arguments = loaded.parameter_count, Words(Words(args.arguments)[position])
    if args.argument_count != count:
        return _invalid(address_of(b"the executable takes another number of arguments"))
    words = loaded.plan.first_result + loaded.plan.result_count
    bases = Words(libc.calloc(words + count, WORD))
    held, error = Words(address_of(bases[words])), 0
    for index in range(count):
        buffer = Buffer(arguments[index])
        if buffer.device.address != loaded.device.address or buffer.size != loaded.parameter_sizes[index]:
            error = _invalid(address_of(b"an argument has the wrong size, or is on the wrong device"))
        error = error or buffers.hold(buffer)
        if error:
            break
        held[index], bases[FIRST_PARAMETER + index] = buffer.address, buffer.data
    if not error:
        _donate(loaded, protocol.ExecuteOptions(args.options), bases, held)
        error = _execute(args, position, bases)
    for index in range(count):
        if held[index]:
            buffers.let_go(Buffer(held[index]))
    libc.free(bases.address)
    return error


def _invalid(message: int) -> int:
    return new_error(protocol.INVALID_ARGUMENT, message)


def _donate(loaded: Loaded, options: protocol.ExecuteOptions, bases: Words, held: Words) -> None:
    """Hands a donated argument's memory to its result.

    A donor that something else holds too, such as a NumPy view, is copied and stays valid.
    """
    plan = loaded.plan
    for result in range(plan.result_count):
        index = plan.donors[result] - FIRST_PARAMETER
        buffer = Buffer(held[index] if index >= 0 else 0)
        for kept in range(options.kept_count if buffer else 0):
            if Words(options.kept_arguments)[kept] == index:
                buffer = Buffer(0)
        if buffer and buffer.holds == 2 and compare_and_swap(buffer.is_deleted, 0, 1):
            if compare_and_swap(buffer.holds, 2, 0):
                bases[plan.first_result + result], held[index] = buffer.data, 0
                buffers.disown(buffer)
            else:
                buffers.let_go(buffer)


def _execute(args: protocol.LoadedExecutable_Execute, position: int, bases: Words) -> int:
    loaded = Loaded(Executable(args.executable).loaded[position])
    plan, device = loaded.plan, loaded.device
    results = Words(address_of(bases[plan.first_result]))
    status = call(STATE.execute, plan, bases)
    if device.is_emulated:
        status = status or call_int(device.machine.gpu.synchronize_stream, device.machine.gpu.stream)
    if not status:
        _publish(args, position, results)
        return 0
    for index in range(plan.result_count):
        buffers.release(device, results[index], plan.result_sizes[index])
    failure = Failure(stack(Failure.SIZE))
    failure.executable, failure.position, failure.status = args.executable, position, status
    return python.serve(python.EXPLAIN, failure.address)


def _publish(args: protocol.LoadedExecutable_Execute, position: int, results: Words) -> None:
    loaded = Loaded(Executable(args.executable).loaded[position])
    device, outputs = loaded.device, Words(Words(args.outputs)[position])
    ticket = events.take_ticket(device)
    for index in range(loaded.plan.result_count):
        like, data = Buffer(loaded.results[index]), results[index] if results else 0
        buffer = buffers.new_buffer(device, like.type, like.rank, like.address + Buffer.SIZE, like.size, data)
        buffer.memory, buffer.ticket = like.memory, ticket
        outputs[index] = buffer.address
    if args.events:
        Words(args.events)[position] = events.new_event(device if results else Device(0), ticket)


def withdraw(args: protocol.LoadedExecutable_Execute, position: int) -> None:
    """Takes back the outputs of one device's run, since another's failed."""
    outputs = Words(Words(args.outputs)[position])
    for index in range(Loaded(Executable(args.executable).loaded[position]).plan.result_count):
        buffers.let_go(Buffer(outputs[index]))
        buffers.disown(Buffer(outputs[index]))
    if args.events and Words(args.events)[position] != STATE.ready:
        libc.free(Words(args.events)[position])
