"""PJRT_Buffer and PJRT_Memory. JAX calls these for every array of every step."""

from hlocc.native import libc
from hlocc.native.language import (
    WORD,
    Words,
    address_of,
    atomic_add,
    atomic_load,
    compare_and_swap,
    load32,
    stack,
)
from hlocc.pjrt import protocol
from hlocc.pjrt.native import events, python
from hlocc.pjrt.native.errors import new_error
from hlocc.pjrt.native.records import MAX_RANK, STATE, Buffer, Device, Memory, UserData
from hlocc.runtime.executor import memory, uploads

FROM_HOST = protocol.NUMBERS["Client_BufferFromHostBuffer"]
TYPE_COUNT = len(protocol.ELEMENT_TYPES)


def new_buffer(device: Device, element_type: int, rank: int, dims: int, size: int, data: int) -> Buffer:
    buffer = Buffer(libc.calloc(1, Buffer.SIZE + WORD * rank))
    buffer.device, buffer.type, buffer.rank, buffer.size, buffer.data = device, element_type, rank, size, data
    buffer.holds, buffer.owners = 1, 2
    libc.memcpy(buffer.address + Buffer.SIZE, dims, WORD * rank)
    return buffer


def hold(buffer: Buffer) -> int:
    """Keeps the data alive until `let_go`. Returns an error if there is none."""
    while True:
        holds = atomic_load(buffer.holds)
        if buffer.is_deleted or not holds:
            return new_error(protocol.INVALID_ARGUMENT, address_of(b"Buffer has been deleted or donated."))
        if not buffer.data:
            return events.interrupted()
        if compare_and_swap(buffer.holds, holds, holds + 1):
            return 0


def let_go(buffer: Buffer) -> None:
    if atomic_add(buffer.holds, -1) == 1:
        release(buffer.device, buffer.data, buffer.size)
        disown(buffer)


def disown(buffer: Buffer) -> None:
    if atomic_add(buffer.owners, -1) == 1:
        libc.free(buffer.address)


def reserve(device: Device, size: int) -> int:
    return memory.allocate(device.machine.allocator, size)


def release(device: Device, data: int, size: int) -> None:
    if not data or python.is_finalizing():
        return
    visit = python.Visit(stack(python.Visit.SIZE))
    if device.is_emulated:  # its driver is Python
        python.enter(visit)
    memory.release(device.machine.allocator, data, size)
    if device.is_emulated:
        python.leave(visit)


def client_bufferfromhostbuffer(args: protocol.Client_BufferFromHostBuffer) -> int:
    """Copies a dense array to a device that has room for it, and leaves other cases to Python."""
    device = Memory(args.memory).device if args.memory else Device(args.device)
    element_type, gpu = load32(address_of(args.type)), device.machine.gpu
    size = STATE.item_sizes[element_type] if element_type < TYPE_COUNT else -1
    is_plain = size >= 0 and not device.is_emulated and args.rank <= MAX_RANK
    for minor in range(args.rank):
        extent = Words(args.dims)[args.rank - 1 - minor]
        if args.stride_count and extent > 1 and Words(args.strides)[args.rank - 1 - minor] != size:
            is_plain = False
        size *= extent
    args.done = STATE.ready
    data = reserve(device, size) if is_plain else 0
    if not data:
        return python.forward(FROM_HOST, args.address)
    if not gpu:
        libc.memcpy(data, args.data, size)
    elif size:
        status = uploads.upload(gpu, data, args.data, size)
        if status:
            release(device, data, size)
            return events.driver_error(device, status)
    buffer = new_buffer(device, element_type, args.rank, args.dims, size, data)
    buffer.memory, buffer.ticket = args.memory, events.take_ticket(device)
    args.buffer = buffer.address
    return 0


def buffer_delete(args: protocol.Buffer_Delete) -> None:
    buffer = Buffer(args.buffer)
    if compare_and_swap(buffer.is_deleted, 0, 1):
        let_go(buffer)


def buffer_destroy(args: protocol.Buffer_Destroy) -> None:
    if args.buffer:
        buffer_delete(args)
        disown(Buffer(args.buffer))


def buffer_isdeleted(args: protocol.Buffer_IsDeleted) -> None:
    args.is_deleted = Buffer(args.buffer).is_deleted


def buffer_elementtype(args: protocol.Buffer_ElementType) -> None:
    args.type = Buffer(args.buffer).type


def buffer_dimensions(args: protocol.Buffer_Dimensions) -> None:
    args.dims, args.rank = args.buffer + Buffer.SIZE, Buffer(args.buffer).rank


def buffer_unpaddeddimensions(args: protocol.Buffer_UnpaddedDimensions) -> None:
    buffer_dimensions(args)


def buffer_dynamicdimensionindices(args: protocol.Buffer_DynamicDimensionIndices) -> None:
    args.indices, args.count = 0, 0


def buffer_ondevicesizeinbytes(args: protocol.Buffer_OnDeviceSizeInBytes) -> None:
    args.size = Buffer(args.buffer).size


def buffer_device(args: protocol.Buffer_Device) -> None:
    args.device = Buffer(args.buffer).device.address


def buffer_memory(args: protocol.Buffer_Memory) -> None:
    args.memory = Buffer(args.buffer).memory or Buffer(args.buffer).device.memory


def buffer_isoncpu(args: protocol.Buffer_IsOnCpu) -> None:
    args.is_on_cpu = not Buffer(args.buffer).device.machine.gpu


def buffer_readyevent(args: protocol.Buffer_ReadyEvent) -> None:
    buffer = Buffer(args.buffer)
    args.event = events.new_event(buffer.device if buffer.data else Device(0), buffer.ticket)


def buffer_unsafepointer(args: protocol.Buffer_UnsafePointer) -> None:
    args.pointer, STATE.exported = Buffer(args.buffer).data, args.buffer


def buffer_opaquedevicememorydatapointer(args: protocol.Buffer_OpaqueDeviceMemoryDataPointer) -> None:
    args.pointer = Buffer(args.buffer).data


def buffer_increaseexternalreferencecount(args: protocol.Buffer_IncreaseExternalReferenceCount) -> int:
    return hold(Buffer(args.buffer))


def buffer_decreaseexternalreferencecount(args: protocol.Buffer_DecreaseExternalReferenceCount) -> None:
    let_go(Buffer(args.buffer))


def buffer_memorylayout(args: protocol.Buffer_MemoryLayout) -> None:
    args.layout = STATE.layouts[Buffer(args.buffer).rank]


def client_getdefaultlayout(args: protocol.Client_GetDefaultLayout) -> int:
    if args.rank > MAX_RANK:
        return new_error(protocol.INVALID_ARGUMENT, address_of(b"an array has too many dimensions"))
    args.layout = STATE.layouts[args.rank]
    return 0


def get_user_data(space: Memory, key: int) -> int:
    entry = UserData(atomic_load(space.user_data))
    while entry and entry.key != key:
        entry = UserData(entry.next)
    return entry.value if entry else 0


def set_user_data(space: Memory, key: int, value: int) -> None:
    """Stores JAX's pointer in a memory.

    A memory lives as long as the process, so the destructor that comes with the value is never due.
    """
    entry = UserData(libc.calloc(1, UserData.SIZE))
    entry.key, entry.value, entry.next = key, value, space.user_data
    while not compare_and_swap(space.user_data, entry.next, entry.address):
        entry.next = space.user_data
